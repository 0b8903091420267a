"""The detector `tiles`, which needs no parent."""
