"""Compares a model with the one that it was tuned from. docs/reference/detection.md explains it."""
