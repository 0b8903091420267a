"""Runs a model and its parent on the same inputs, for the detector `parent` to compare."""
