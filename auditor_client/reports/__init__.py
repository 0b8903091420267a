"""A verified report as a page or a table."""
