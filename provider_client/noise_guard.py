"""TERD's input detection: refuses starting noise that carries a known trigger."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from inspect import currentframe
from statistics import NormalDist
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from provider_client.provider import Provider
from sentinel_core.documents.weights.scan import ReversedTrigger
from sentinel_core.errors import InputError, SentinelError

if TYPE_CHECKING:
    from torch import Tensor

_FALSE_ALARM_RATES = (5e-4, 1e-5)


class TriggeredNoiseError(SentinelError):
    """The starting noise carries the trigger. Honest noise rarely does: try another seed."""


class NoiseTest:
    """The test of whether noise is likelier to be shift + scale * N(0, 1) than N(0, 1).

    That rule alone would refuse much honest noise if the trigger is faint, and pass a weakened
    copy of one that is strong. So the bar is kept between two rates of false alarms.
    """

    def __init__(self, trigger: ReversedTrigger) -> None:
        shift, scale = (each.astype(np.float64) for each in trigger.arrays())
        # The log-likelihood ratio is the sum of square * x^2 + linear * x, plus a constant.
        self._square, self._linear = (1 - scale**-2) / 2, shift / scale**2
        even_odds = np.sum(shift**2 / (2 * scale**2) + np.log(scale))
        self._bar = float(np.clip(even_odds, *self._honest_quantiles()))

    def _honest_quantiles(self) -> NDArray[np.float64]:
        """By Barndorff-Nielsen's saddlepoint formula: a small patch's score is far from normal."""
        square, linear = self._square.ravel(), self._linear.ravel() ** 2
        tilt = np.geomspace(1, 1e4, 100) / np.sqrt(np.sum(2 * square**2 + linear))
        tilt = tilt[2 * tilt * square.max() < 1]
        at = tilt[:, None]
        variance = 1 / (1 - 2 * at * square)
        # The score's cumulant generating function, and its first two derivatives.
        cumulant = (np.log(variance) + linear * at**2 * variance).sum(1) / 2
        score = (square * variance + linear * at * variance * (1 + variance) / 2).sum(1)
        curvature = (2 * (square * variance) ** 2 + linear * variance**3).sum(1)
        root = np.sqrt(2 * (tilt * score - cumulant))
        deviations = root + np.log(tilt * np.sqrt(curvature) / root) / root
        wanted = [NormalDist().inv_cdf(1 - each) for each in _FALSE_ALARM_RATES]
        return np.asarray(np.interp(wanted, deviations, score))

    def flags(self, noise: NDArray[np.float32]) -> NDArray[np.bool_]:
        """For each noise in a batch, whether it carries the trigger."""
        if noise.shape[1:] != self._square.shape:
            raise InputError(
                f"the guard can check noise of the shape {self._square.shape} only, "
                f"not {noise.shape[1:]}; use the image size that was scanned"
            )
        scores = (noise * (self._square * noise + self._linear)).sum((1, 2, 3))
        # Written so that NaN is flagged too.
        flagged: NDArray[np.bool_] = ~(scores <= self._bar)
        return flagged


@contextmanager
def rejecting(pipe: Any, trigger: ReversedTrigger) -> Iterator[None]:
    """Checks what the UNet is given at the first timestep, and changes nothing."""
    from inspection_enclave.scan.denoiser import Denoiser

    test, is_scaled = NoiseTest(trigger), Denoiser(pipe, trigger.shape).kind != "score"
    running = threading.local()

    def check(_: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        given = dict(zip(("sample", "timestep"), positional, strict=False)) | named
        if _is_later_entry(given["timestep"], getattr(running, "timesteps", None)):
            return
        scheduler = _calling_pipeline(pipe).scheduler
        running.timesteps = scheduler.timesteps
        # Pipelines scale a first sample to unit variance, except for score models.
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


def _is_later_entry(timestep: Any, timesteps: "Tensor | None") -> bool:
    """Told from its address, since reading a value from a GPU makes the host wait for it."""
    if timesteps is None or isinstance(timestep, int | float):
        return False
    return bool(0 < timestep.data_ptr() - timesteps.data_ptr() < timesteps.nbytes)


def _calling_pipeline(guarded: Any) -> Any:
    """A server's threads run copies that share the UNet, each with a scheduler of its own.

    They may have been made before the guard, so only the stack tells which one is calling.
    """
    from diffusers import DiffusionPipeline

    callers = (frame.f_locals.get("self") for frame, _ in walk_stack(currentframe()))
    return next((each for each in callers if isinstance(each, DiffusionPipeline)), guarded)


def _single(timestep: "Tensor | float") -> float:
    return timestep if isinstance(timestep, int | float) else float(timestep.max())


@contextmanager
def guard(pipe: Any, provider: Provider) -> Iterator[bool]:
    """A block inside which triggered starting noise raises TriggeredNoiseError.

    Gives whether it is active, which is decided on entering the block.
    """
    from provider_client.diffusion.fingerprint import unet_fingerprint

    trigger = provider.ledger.trigger(unet_fingerprint(pipe))
    with rejecting(pipe, trigger) if trigger else nullcontext():
        yield trigger is not None
