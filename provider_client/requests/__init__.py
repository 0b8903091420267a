"""Answering an auditor's requests."""
