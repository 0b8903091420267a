"""Removes a backdoor whose trigger is in the starting noise. It needs no training data."""

from provider_client.noise_detox.removal import Outcome, remove_trigger

__all__ = ["Outcome", "remove_trigger"]
