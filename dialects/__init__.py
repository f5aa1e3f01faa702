"""Op definitions and verifiers, and the text of a whole program."""
