"""Finds the shift of the starting noise that is most like a trigger."""
