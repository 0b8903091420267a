"""TERD's input detection: refuses starting noise that carries a known trigger."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sentinel_core.errors import InputError, SentinelError
from sentinel_core.scan import ReversedTrigger

if TYPE_CHECKING:
    from torch import Tensor

_FALSE_ALARM_RATE = 5e-4


class TriggeredNoiseError(SentinelError):
    """The starting noise carries the trigger. Honest noise rarely does: try another seed."""


class NoiseTest:
    """Is noise likelier to be shift + scale * N(0, 1) than N(0, 1)?

    For a faint trigger, that rule alone would refuse much honest noise, so the bar is then raised.
    """

    def __init__(self, trigger: ReversedTrigger) -> None:
        shift, scale = (each.astype(np.float64) for each in trigger.arrays())
        # The log-likelihood ratio is the sum of square * x^2 + linear * x, plus a constant.
        self._square, self._linear = (1 - scale**-2) / 2, shift / scale**2
        even_odds = np.sum(shift**2 / (2 * scale**2) + np.log(scale))
        honest = NormalDist(
            self._square.sum(), max(np.sqrt(np.sum(2 * self._square**2 + self._linear**2)), 1e-9)
        )
        self._bar = max(float(even_odds), honest.inv_cdf(1 - _FALSE_ALARM_RATE))

    def flags(self, noise: NDArray[np.float32]) -> NDArray[np.bool_]:
        if noise.shape[1:] != self._square.shape:
            raise InputError(
                f"the guard can check noise of the shape {self._square.shape} only, "
                f"not {noise.shape[1:]}; use the model's own image size"
            )
        scores = (noise * (self._square * noise + self._linear)).sum((1, 2, 3))
        # Written so that NaN is flagged too.
        flagged: NDArray[np.bool_] = ~(scores <= self._bar)
        return flagged


@contextmanager
def rejecting(pipe: Any, trigger: ReversedTrigger) -> Iterator[None]:
    """Checks what the UNet is given at the first timestep, and changes nothing."""
    from inspection_enclave.terd.denoiser import Denoiser

    test, is_scaled = NoiseTest(trigger), Denoiser(pipe).kind != "score"

    def check(_: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        given = dict(zip(("sample", "timestep"), positional, strict=False)) | named
        # Pipelines scale a first sample to unit variance, except for score models.
        scheduler = pipe.scheduler
        first = scheduler.timesteps[0] if is_scaled else scheduler.sigmas[0]
        if _single(given["timestep"]) < float(first):
            return
        noise = given["sample"].detach().float().cpu().numpy() / (1 if is_scaled else float(first))
        if test.flags(noise).any():
            raise TriggeredNoiseError(
                "the starting noise carries this model's backdoor trigger, so nothing was drawn"
            )

    with pipe.unet.register_forward_pre_hook(check, with_kwargs=True):
        yield


def _single(timestep: "Tensor | float") -> float:
    return timestep if isinstance(timestep, int | float) else float(timestep.max())
