"""Recipes that change the open model: the attacks, and honest fine-tunes."""
