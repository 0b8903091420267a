"""The parts of traffic.py."""
