"""The operator's side: builds an enclave, runs it, and turns its events into logs and metrics."""
