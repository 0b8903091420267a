"""The documents of the checks that need a model's weights."""
