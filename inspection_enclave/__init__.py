"""The second enclave, which sees weights: it scans them for triggers, and replays logs."""
