"""A verified report as one HTML page, for people who will not read JSON."""
