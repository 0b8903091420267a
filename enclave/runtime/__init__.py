"""The enclave as a process: its start, its host, and where it runs."""
