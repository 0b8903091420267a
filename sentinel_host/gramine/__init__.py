"""Building, checking and launching the enclave under Gramine. None of it runs in the enclave."""

from pathlib import Path

DEFAULT_MEMORY_GIB = 4
INSPECTION_MEMORY_GIB = 32
INSPECTION_TIME_LIMIT_HOURS = 24.0


def entry_module(inspection: bool) -> str:
    """The package that an enclave's Python runs."""
    return "inspection_enclave" if inspection else "enclave"


def default_build(inspection: bool) -> Path:
    """The folder of an enclave's build, unless the operator names another."""
    return Path("inspection-build" if inspection else "enclave-build")
