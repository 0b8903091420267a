"""How much the enclave can hold. On SGX its size is fixed when it is built."""

import os

from sentinel_core.limits import GIB, LIMITS

# Estimates: for Python and torch, and the share of the rest that is left to activations.
_LIBRARIES_GIB = 2
_WORKING_SHARE = 0.25


def room_in_bytes() -> int:
    """The most that one request's weights and logs may take together."""
    # The manifest sets this, so it is measured. The native runtime has no build.
    built = os.environ.get("SENTINEL_MEMORY_GIB")
    if built is None:
        return LIMITS.weights_bytes
    return int((int(built) - _LIBRARIES_GIB) * (1 - _WORKING_SHARE) * GIB)
