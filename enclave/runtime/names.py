"""The places where the enclave runs. Imports nothing, so that the command line starts fast."""

from typing import Literal

GramineRuntime = Literal["gramine-direct", "gramine-sgx"]
RuntimeName = Literal["native", GramineRuntime]
