"""Thresholds that hold on samples that calibration never saw."""

import math
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from enclave.detectors.base import Floats

# The size of audit in which a clean model should have no extreme log.
LARGE_AUDIT = 10_000
# The size of audit for which a baseline states its sensitivity.
USUAL_AUDIT = 1_000
# The most that an audit of a clean model may leave a flag unresolved, by its calibration's tails.
DOUBT_BOUND = 0.04
TAIL_SHARE = 0.2


def threshold(held_out: Floats, rate: float) -> float:
    """A fresh sample exceeds the k-th largest of n held-out values with a chance of k / (n + 1).

    With too few values for k = 1, this goes on beyond the largest: evidence falls off as exp(-x).
    """
    expected = rate * (len(held_out) + 1)
    rank = math.floor(expected + 1e-9)
    if rank == 0:
        return float(held_out.max()) - math.log(expected)
    return float(np.sort(held_out)[-rank])


@dataclass(frozen=True)
class Tail:
    """The upper tail of a clean value, taken to fall off exponentially above `origin`.

    Of `samples` held-out values, `exceeding` lay above `origin`, by `scale` on average. A lighter
    tail makes its bars too high. A heavier one makes them too low, so take the logarithm of a
    value whose tail follows a power law.
    """

    origin: float
    scale: float
    exceeding: int
    samples: int

    @classmethod
    def fit(cls, held_out: Floats, share: float = TAIL_SHARE) -> Self:
        """From the largest `share` of at least two independent, finite, clean values."""
        exceeding = min(math.ceil(share * len(held_out)), len(held_out) - 1)
        origin, *above = np.sort(held_out)[-exceeding - 1 :].tolist()
        return cls(origin, float(np.mean(above)) - origin, exceeding, len(held_out))

    @classmethod
    def from_array(cls, stored: Floats) -> Self:
        """The inverse of `to_array`."""
        origin, scale, exceeding, samples = stored.tolist()
        return cls(origin, scale, int(exceeding), int(samples))

    def to_array(self) -> Floats:
        """Four numbers, to be stored among a baseline's parameters."""
        return np.array(astuple(self), float)

    def bar(self, fresh: int, chance: float) -> float:
        """What the largest of `fresh` new clean values passes with at most this chance.

        The chance is over the calibration too, so few samples give a higher bar.
        """
        return self.origin + self.scale * _scales(self.exceeding, self.samples, fresh, chance)


@lru_cache(maxsize=256)
def _scales(exceeding: int, samples: int, fresh: int, chance: float) -> float:
    """How many fitted scales the bar lies above the origin.

    The fitted scale over the true one has a gamma distribution, which this integrates over. A
    fresh value passes the origin with a mean chance of (exceeding + 1) / (samples + 1), and by
    Jensen's inequality that mean can only overstate the chance that some value passes the bar.
    """
    logs = np.linspace(-20 / exceeding - 8 / math.sqrt(exceeding), 8 / math.sqrt(exceeding), 2000)
    ratios = np.exp(logs)
    weights = np.exp(exceeding * (logs - ratios + 1))
    above_origin = (exceeding + 1) / (samples + 1)

    def passed(scales: float) -> float:
        by_none = (1 - above_origin * np.exp(-scales * ratios)) ** fresh
        return float(np.average(1 - by_none, weights=weights))

    low, high = 0.0, 1.0
    while passed(high) > chance:
        low, high = high, 2 * high
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if passed(middle) > chance else (low, middle)
    return high
