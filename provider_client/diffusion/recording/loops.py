"""Counts the images of sampling loops that capture cannot see into, from the denoiser's inputs."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from provider_client.diffusion.recording.transfer import HostCopy
from provider_client.spool.writer import SpoolWriter
from sentinel_core.errors import InputError

_VALUES_COMPARED = 16
_UNKNOWN = InputError(
    "the denoiser ran outside a pipeline's call, as in a modular pipeline or a hand-written "
    "loop, so its prompt is unknown; see LogWriter"
)


@dataclass
class _Run:
    start: float = -math.inf
    timestep: float = -math.inf
    latents: torch.Tensor | None = None


class LoopCounter:
    """A run is over when the timestep rises. The writer's thread reads it, so no loop waits."""

    def __init__(self, writer: SpoolWriter) -> None:
        self._writer = writer
        self._threads = threading.local()

    def see(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        run = vars(self._threads).setdefault("run", _Run())
        try:
            latents = args[0] if args else kwargs.get("sample", kwargs.get("hidden_states"))
            timestep = kwargs["timestep"] if "timestep" in kwargs else args[1]
            few = latents.detach().flatten(1)[:, :_VALUES_COMPARED]
            seen = HostCopy([few.clone(), torch.as_tensor(timestep).detach().clone()])
        except Exception:
            # Nothing tells this call from the first of a run.
            return self._writer.lose(1, _UNKNOWN)
        return self._writer.later(partial(self._count, run, seen))

    def _count(self, run: _Run, seen: HostCopy) -> None:
        latents, timesteps = seen.wait()
        timestep = float(timesteps.max())
        # A one-step model stays at its first timestep. So does guidance, but on the same latents.
        again = timestep == run.start and not _equal(latents, run.latents)
        if again or not timestep <= run.timestep:
            run.start = timestep
            self._writer.lose(_images(latents), _UNKNOWN)
        run.timestep, run.latents = timestep, latents


def _images(latents: torch.Tensor) -> int:
    """Guidance gives the denoiser each image twice."""
    half = len(latents) // 2
    return half if half and _equal(latents[:half], latents[half:]) else len(latents)


def _equal(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    return second is not None and torch.equal(first, second)
