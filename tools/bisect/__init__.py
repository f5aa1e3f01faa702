"""Finding the step of a compilation that breaks a result (`search`), and a small program that shows it (`reduce`)."""
