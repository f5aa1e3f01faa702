"""What all levels share. This file imports nothing, so that the runtime can use `errors` without loading xDSL."""
