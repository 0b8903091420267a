"""Fuzzing of every parser that the project wrote. Like the tests, it is not installed."""
