"""Building, checking and launching the enclave under Gramine. None of it runs in the enclave."""

DEFAULT_MEMORY_GIB = 4
INSPECTION_MEMORY_GIB = 32


def entry_module(inspection: bool) -> str:
    return "inspection_enclave" if inspection else "enclave"
