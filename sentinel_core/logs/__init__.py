"""A log, its profile and its prompt."""
