"""Removes a backdoor whose trigger is in the prompt."""
