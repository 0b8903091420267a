"""Encryption, as thin layers over the cryptography library."""
