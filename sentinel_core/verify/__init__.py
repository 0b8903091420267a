"""Policies, and the verification of evidence and reports. None of it enters an enclave."""
