"""Compares a model with the one that it was tuned from. docs/parent.md explains it."""
