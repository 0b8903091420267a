"""A cheap sign of whether tensors have changed since they were hashed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import torch

from sentinel_diffusion.contents import raw_bytes

_SAMPLES_PER_TENSOR = 4


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """How often torch has seen each one written to. It does not see writes through `.data`."""
    return [0 if each.is_inference() else each._version for each in tensors]


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A few values that are spread over the tensor's memory."""
    return tensor.as_strided(*_spread(tensor.numel()))


def samples(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """The samples of all, which show a write to a whole tensor."""
    return _gathered(tensors, lambda group: torch.cat([sample(each) for each in group]))


def norms(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """Shows a write to a few values too, but reads them all: for adapters, which are small."""
    return _gathered(
        tensors, lambda group: torch.stack(torch._foreach_norm(list(group), 2, torch.float32))
    )


@torch.inference_mode()
def _gathered(
    tensors: Iterable[torch.Tensor], summary: Callable[[Sequence[torch.Tensor]], torch.Tensor]
) -> list[bytes]:
    """One copy from each device, however many tensors there are."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return [bytes(raw_bytes(summary(group))) for group in groups.values()]


@cache
def _spread(values: int) -> tuple[tuple[int], tuple[int]]:
    return (min(values, _SAMPLES_PER_TENSOR),), (values // _SAMPLES_PER_TENSOR or 1,)
