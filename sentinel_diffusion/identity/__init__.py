"""Tells a base from its adapters, and puts the two together again. See docs/guides/models.md."""
