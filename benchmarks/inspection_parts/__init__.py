"""The parts of `benchmarks/inspection.py`."""
