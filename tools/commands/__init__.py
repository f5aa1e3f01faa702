"""One module a command. Each has `main(arguments) -> exit status`, and is imported only when it is asked for."""
