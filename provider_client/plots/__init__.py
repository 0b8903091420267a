"""A private picture of an audit's logs against their baseline."""
