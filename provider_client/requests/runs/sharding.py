"""The processes that `torchrun` or `accelerate launch` started, and what passes between them.

The first leads: it gives orders, and gets bytes back. Nothing is pickled, since the network
between hosts is not trusted.
"""

import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

from sentinel_core.errors import SentinelError

# The others wait while the leader submits and confirms. The launcher ends all if one dies.
_PATIENCE = timedelta(days=7)


class ProcessGroup:
    def __init__(self) -> None:
        from torch import distributed

        with _together():
            # Gloo, as only bytes in main memory are sent.
            distributed.init_process_group("gloo", timeout=_PATIENCE)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.leads = self.rank == 0
        self._owed = 0

    def share_out(self, positions: Sequence[int]) -> list[Sequence[int]]:
        """Each process's share, by rank. The others owe one message for each of theirs."""
        shares = [positions[rank :: self.size] for rank in range(self.size)]
        for rank, share in enumerate(shares):
            if rank and share:
                self._owed += len(share)
                _send(array("q", share).tobytes(), rank)
        return shares

    def take_from(self, rank: int) -> bytes:
        data = _receive(rank)
        self._owed -= 1
        return data

    def shares(self) -> Iterator[Sequence[int]]:
        """What the leader asks of this process, until it is dismissed."""
        while order := _receive(0):
            yield array("q", order)

    def hand_in(self, data: bytes) -> None:
        _send(data, 0)

    def part(self) -> None:
        from torch import distributed

        # A process that is still at work would not hear. It ends when the leader does.
        if not self._owed:
            for rank in range(1, self.size) if self.leads else ():
                _send(b"", rank)
            distributed.destroy_process_group()


@contextmanager
def launched_group() -> Iterator[ProcessGroup | None]:
    """None unless a launcher has started this process among others."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield None
        return
    group = ProcessGroup()
    try:
        yield group
    finally:
        # A process that has died since must not cost the leader its answer.
        with suppress(SentinelError):
            group.part()


def _send(data: bytes, rank: int) -> None:
    import torch

    with _together():
        torch.distributed.send(torch.tensor([len(data)]), rank)
        if data:
            torch.distributed.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), rank)


def _receive(rank: int) -> bytes:
    import torch

    size = torch.zeros(1, dtype=torch.int64)
    with _together():
        torch.distributed.recv(size, rank)
        data = torch.empty(int(size), dtype=torch.uint8)
        if len(data):
            torch.distributed.recv(data, rank)
    return data.numpy().tobytes()


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise SentinelError(
            f"another process of this launch has ended or is out of reach ({error}). "
            "What was generated is kept: run the same command again"
        ) from None
