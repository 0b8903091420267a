"""Checks that this torch gives a seed the same noise as every other party's does.

Replay draws a log's starting noise again from its seed. torch 2.12 changed the numbers that a seed
gives in half precision, and another such change would make honest logs look forged.
"""

import functools

import torch

from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Dtype

# Of 1,024 values drawn from seed 0 on the CPU, those at these places.
_VALUES, _PLACES = 1024, [0, 9, 500, 1023]
_KNOWN_ANSWERS: dict[Dtype, tuple[float, ...]] = {
    "float16": (-1.126, -1.264, -0.164, -1.711),
    "bfloat16": (-1.125, -1.266, -0.164, -1.711),
    "float32": (-1.126, -1.263, -0.164, -1.71),
    "float64": (-2.31, 1.524, -1.422, -1.914),
}
# Above bfloat16's rounding, and far below the distance between unrelated draws.
_TOLERANCE = 0.02


@functools.cache
def draws_known_noise(dtype: Dtype) -> bool:
    """Whether a generator on the CPU gives the known numbers in this precision."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(_VALUES, generator=generator, dtype=getattr(torch, dtype), device="cpu")
    pairs = zip(drawn[_PLACES].tolist(), _KNOWN_ANSWERS[dtype], strict=True)
    return all(abs(found - known) <= _TOLERANCE for found, known in pairs)


def require_known_noise(dtype: Dtype) -> None:
    """Raises InputError if logs generated here from a seed could not be replayed."""
    if not draws_known_noise(dtype):
        raise InputError(
            f"torch {torch.__version__} gives a seed other noise in {dtype} than the inspection "
            "enclave expects, so honest logs would look forged. Use torch 2.12 or 2.13"
        )
