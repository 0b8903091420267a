"""The log enclave's work: calibration, scoring, confirmation and the verdict."""
