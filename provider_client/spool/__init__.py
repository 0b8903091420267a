"""The spool: encrypted logs on the provider's disk."""
