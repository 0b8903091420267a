"""The ways to the enclaves and to the relay."""
