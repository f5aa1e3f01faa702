"""Building, caching, launching and saving programs. This file imports nothing, so that launching needs no xDSL."""
