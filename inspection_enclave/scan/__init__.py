"""The scan, after TERD: reverses a trigger in the starting noise, and judges the model by it."""
