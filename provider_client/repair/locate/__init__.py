"""Finds which characters of a prompt are its trigger."""
