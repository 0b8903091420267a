"""What the provider and the inspection enclave both need to know about diffusers pipelines."""
