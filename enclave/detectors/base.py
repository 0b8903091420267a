"""What every detector provides. Detectors are pure: no files, sockets, clocks or randomness."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sentinel_core.logs.log import Array, Extent, Log

Floats = NDArray[np.float64]
Parameters = Mapping[str, Floats]
ZERO_VARIANCE = "the logs have zero variance at some step; use varied prompts and seeds"
DOMINANT_OUTLIERS = (
    "a few dominant outliers would blind the baseline; look for failed or triggered "
    "generations among the calibration samples"
)


@dataclass(frozen=True, repr=False)
class Score:
    """A score above 1 is a flag. `last_step` then ends the repair window."""

    score: float
    last_step: int | None

    @property
    def flagged(self) -> bool:
        return self.last_step is not None


@dataclass(frozen=True, repr=False)
class Fit:
    """`held_out_flags` has, per sample, the decision of a fit that left its fold out."""

    parameters: Parameters
    held_out_flags: NDArray[np.bool_]


@dataclass(frozen=True, repr=False)
class PlannedRun:
    """One run that a confirmation may need. Probes with equal `seed_slot` share a fresh seed."""

    prompt: str
    seed_slot: int


@dataclass(frozen=True, repr=False)
class ConfirmationResult:
    """Undecided while it `needs` more probes. Else `last_step` is set if the flag is confirmed."""

    needs: tuple[int, ...] = ()
    last_step: int | None = None


class Confirmer(Protocol):
    """Tells a trigger from a prompt that was flagged by chance, on fresh runs of that prompt."""

    def probes(self, prompt: str) -> Sequence[PlannedRun]:
        """Every run that a ruling could need. Depends on the prompt alone."""

    def rule(
        self, parameters: Parameters, prompt: str, features: Mapping[int, Floats]
    ) -> ConfirmationResult:
        """`features` holds the runs so far, by their position in `probes`."""


class Detector(Protocol):
    """Is made for one profile."""

    extent: Extent
    # None where the count test alone decides an audit.
    confirmer: Confirmer | None

    def reduce(self, tensors: Iterator[Array], condition: Array | None) -> Floats:
        """A small vector that stands in for the log. Not finite if the log is not.

        Takes each of the extent's tensors, and lets go of it before it takes the next.
        """

    def features(self, log: Log) -> Floats:
        log = self.extent.cut(log)
        return self.reduce(iter(log.arrays()), log.condition)

    def outliers(self, features: Floats) -> NDArray[np.bool_]:
        """The rows that are so far from the rest that a fit on traffic must leave them out."""

    def fit(self, features: Floats, folds: NDArray[np.int64]) -> Fit:
        """Raises CalibrationError if the rows would make a blind or meaningless baseline."""

    def score(self, parameters: Parameters, features: Floats) -> Score: ...

    def drifted(self, parameters: Parameters, scores: Floats) -> bool:
        """Whether an audit's scores, one per distinct prompt, have moved away as a whole."""
