"""Decides what a request's stream holds."""
