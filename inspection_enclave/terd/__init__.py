"""TERD: reverses a trigger in the starting noise from the weights, and judges the model by it."""

from inspection_enclave.terd.scanning import scan

__all__ = ["scan"]
