"""Whether a probe's log follows from the model, its parent and the prompt.

1. Computes the whole probe again. Its noise follows from the model digest.
2. Compares each part: for each step and text, the parent's estimate and the model's difference.
3. If a part is off by more than one rounding, measures how far rounding moves it in these two
   models, and judges by that.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from inspection_enclave.arithmetic import EnclaveArithmetic
from inspection_enclave.replay.comparing import (
    UNCHECKED,
    Comparison,
    excess_of,
    networks_of,
    offered_precision,
)
from inspection_enclave.replay.rounding import coarsest, disturbed, spacing
from inspection_enclave.replay.tuning import REPLAY_TUNING, ReplayTuning
from sentinel_core.logs.log import Array, Log
from sentinel_core.logs.profile import Dtype, Profile
from sentinel_core.logs.prompt import Run
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_diffusion.seeded_noise import draws_known_noise


class ProbeComparer:
    """Compares the logs of one probe profile. `seed` is for the enclave's own draws."""

    def __init__(
        self,
        pipe: Any,
        parent_pipe: Any,
        profile: Profile,
        model_digest: str,
        seed: int,
        *,
        autocast: Dtype | None = None,
        tuning: ReplayTuning = REPLAY_TUNING,
    ) -> None:
        self._pipes, self._profile, self._model_digest = (pipe, parent_pipe), profile, model_digest
        self._generator, self._tuning = torch.Generator().manual_seed(seed), tuning
        self.precision = coarsest(offered_precision(p, profile, autocast) for p in self._pipes)

    @torch.inference_mode()
    def compare(self, prompt: bytes, log: Log) -> Comparison:
        """Compares the log of this prompt's probe with what the two models give."""
        if not draws_known_noise("float32"):
            return UNCHECKED
        tuning, ours = self._tuning, _frames(self._plain, prompt)
        if not np.isfinite(ours).all():
            return UNCHECKED
        errors = _lengths(ours - log.prediction.astype(np.float64))
        # A difference may be 0, but it has the rounding of the estimates that it is between.
        sizes = np.maximum(_lengths(ours), _lengths(ours[:, :, :1]))
        spaced = max(spacing(self.precision), tuning.finest_layer_spacing)
        one_rounding = tuning.rounding_share * spaced
        rounding = sizes * one_rounding + np.finfo(np.float32).tiny
        # What was not run is 0. It must be so in the log, but is no part of any mean.
        counted = (sizes > 0) | (errors != 0)
        if excess_of(errors[counted], rounding[counted], tuning) > 1:
            probe = self._for_disturbing
            networks = [each for pipe in self._pipes for each in networks_of(pipe)]
            with disturbed(networks, one_rounding, self._generator):
                moved = _lengths(_frames(probe, prompt) - ours)
            rounding = np.maximum(rounding, np.nan_to_num(moved, nan=np.inf))
        blurred = bool((rounding > tuning.blurred * sizes)[sizes > 0].any())
        excess = excess_of(errors[counted], rounding[counted], tuning)
        return Comparison(True, 0, excess, conclusive=not blurred)

    @cached_property
    def _plain(self) -> ParentProbe:
        return self._new_probe()

    @cached_property
    def _for_disturbing(self) -> ParentProbe:
        """A probe remembers its results, so disturbed runs need their own."""
        return self._new_probe()

    def _new_probe(self) -> ParentProbe:
        with EnclaveArithmetic():
            return ParentProbe(*self._pipes, self._profile, self._model_digest)


def _frames(probe: ParentProbe, prompt: bytes) -> Array:
    with EnclaveArithmetic():
        ((_, log),) = probe.logs([Run(prompt, 0)])
    return log.prediction.astype(np.float64)


def _lengths(frames: Array) -> Array:
    """One for each step, text, and estimate or difference."""
    lengths: Array = np.sqrt(np.square(frames).sum(axis=(3, 4, 5)))
    return lengths
