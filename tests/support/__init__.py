"""Helpers that tests and benchmarks share. Neither imports the other's files."""
