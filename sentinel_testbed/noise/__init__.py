"""Unconditional models, and the attacks that hide a trigger in their starting noise."""
