"""How a model reaches the enclave, and is built there."""
