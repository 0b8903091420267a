"""Brings tensors to the host without making the device, or the thread that drives it, wait."""

from collections.abc import Sequence
from functools import cache

import torch


class HostCopy:
    """The tensors must not be written to any more."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # Other devices cannot be used from the writer's thread, so their tensors are copied now.
        self._tensors = [each if each.is_cuda else each.cpu() for each in tensors]
        self._arrivals = []
        for device in {each.device for each in tensors if each.is_cuda}:
            side = _side_stream(device)
            side.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side):
                self._tensors = [
                    _started(each, side) if each.device == device else each
                    for each in self._tensors
                ]
            self._arrivals.append(side.record_event())

    def wait(self) -> list[torch.Tensor]:
        for arrival in self._arrivals:
            arrival.synchronize()
        return self._tensors


def _started(tensor: torch.Tensor, side: torch.cuda.Stream) -> torch.Tensor:
    # Keeps the allocator from handing the memory out again before the copy has read it.
    tensor.record_stream(side)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
