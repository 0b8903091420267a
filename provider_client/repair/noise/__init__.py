"""Removes a backdoor whose trigger is in the starting noise. It needs no training data."""
