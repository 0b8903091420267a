"""Checks that an audit's logs follow from the weights."""
