"""The command line, and the checking and timing that it shares with the tests and benchmarks."""
