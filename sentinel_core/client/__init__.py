"""What the provider and the auditor share. None of it enters an enclave."""
