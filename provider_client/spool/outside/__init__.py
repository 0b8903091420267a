"""Logs and requests from servers that capture cannot attach to."""
