"""What every detector provides. Detectors are pure: no files, sockets, clocks or randomness."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sentinel_core.documents.detectors import Departure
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
    """How unusual one log is. Above 1 is a flag, and `last_step` then ends the repair window.

    It is `extreme` if, by the calibration's tail, not even a large audit of a clean model has one.
    """

    score: float
    last_step: int | None
    extreme: bool = False

    @property
    def flagged(self) -> bool:
        return self.last_step is not None


@dataclass(frozen=True, repr=False)
class Fit:
    """A detector's parameters, and what it did on samples that the fit had left out.

    `held_out_flags` has each sample's decision. `sensitivity` has, for each kind of departure that
    was planted in those samples, the share that was caught.
    """

    parameters: Parameters
    held_out_flags: NDArray[np.bool_]
    sensitivity: Mapping[Departure, float] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class PlannedRun:
    """One run that a confirmation may need. Runs with equal `seed_slot` share a fresh seed."""

    prompt: bytes
    seed_slot: int


@dataclass(frozen=True, repr=False)
class ConfirmationResult:
    """What the runs so far say about a flag. Nothing is decided while it `needs` more.

    Then the flag is confirmed if `last_step` is set, and `unresolved` if it is too strong for
    chance but no edit explains it well enough to accuse. Otherwise it is dismissed.
    """

    needs: tuple[int, ...] = ()
    last_step: int | None = None
    unresolved: bool = False


class Confirmer(Protocol):
    """Tells a trigger from a prompt that was flagged by chance, on fresh runs of that prompt.

    A prompt is in its canonical bytes, and a trigger may be in any of its texts.
    """

    # How many of a calibration's prompts get their `calibration_runs`.
    calibration_prompts: int = 0

    def runs(self, prompt: bytes) -> Sequence[PlannedRun]:
        """Every run that `rule` could need, with some of the prompt as it stands among them."""

    def rule(
        self, parameters: Parameters, prompt: bytes, features: Mapping[int, Floats], audited: int
    ) -> ConfirmationResult:
        """`features` holds the runs so far, by their position in `runs`.

        The bar rises with `audited`, the number of prompts that had the chance to be flagged.
        """

    def calibration_runs(self, prompt: bytes) -> Sequence[PlannedRun]:
        """A clean prompt's runs that show how strong a confirmation's evidence gets by chance."""
        return ()

    def calibrate(
        self, parameters: Parameters, examples: Sequence[tuple[bytes, Sequence[Floats]]]
    ) -> Parameters:
        """Further parameters, from prompts with the features of their `calibration_runs`."""
        return {}

    def sensitivity(
        self, parameters: Parameters, of_fit: Mapping[Departure, float]
    ) -> Mapping[Departure, float]:
        """A fit's sensitivity, less what the calibrated confirmation would dismiss."""
        return of_fit


class Detector(Protocol):
    """Scores the logs of one profile against parameters that a calibration has fitted."""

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
