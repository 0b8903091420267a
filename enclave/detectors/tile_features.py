"""What `tiles` keeps of a log."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats
from enclave.detectors.denoised import add_weighted, estimate_weights
from enclave.detectors.grid import Grid, runs
from enclave.detectors.tnc import adjacent_mse
from sentinel_core.errors import InputError
from sentinel_core.log import Log
from sentinel_core.profile import Profile

_STAGES = 3
# Keeps rounding errors out of the contrast of a flat or one-pixel tile.
_CONTRAST_FLOOR = 1e-3
_TINY = 1e-20


@dataclass(frozen=True, repr=False)
class Parts:
    """Feature rows, split by meaning. `opening` is the first estimate, and starts `picture`."""

    picture: Floats
    opening: Floats
    curves: Floats
    condition: Floats


class TileFeatures:
    def __init__(self, profile: Profile) -> None:
        self._grid = Grid(profile)
        self._is_flow = profile.prediction_type == "flow"
        self.pairs = profile.calls - 1

        # The first call has a snapshot of its own: it shows the prompt before chance builds up.
        later = [slice(1 + run.start, 1 + run.stop) for run in runs(self.pairs, _STAGES)]
        self._snapshots = [
            (calls, [_averaged(weights[calls]) for weights in estimate_weights(profile)])
            for calls in (slice(0, 1), *later)
        ]
        self._unweighted = np.flatnonzero(np.abs(estimate_weights(profile)[1]) < _TINY)

        self._opening = self._grid.channels * self._grid.tiles
        self._picture = 2 * self._opening + (2 + len(later)) * self._grid.tiles
        self._logged = self._picture + self.pairs * (2 if self._is_flow else 1)

    def extract(self, log: Log) -> Floats:
        if log.sample is None:
            raise InputError("the detector tiles needs each step's sample beside its prediction")
        estimates = np.zeros((len(self._snapshots), log.sample[0].size), np.float32)
        for estimate, (calls, weights) in zip(estimates, self._snapshots, strict=True):
            add_weighted(estimate, weights[0], log.prediction[calls])
            add_weighted(estimate, weights[1], log.sample[calls])
        ends = estimates[:: len(estimates) - 1]
        level, energy = self._grid.means(ends), self._grid.means(np.square(ends))
        contrast = np.sqrt(((1 + _CONTRAST_FLOOR) * energy - level**2).mean(axis=1).clip(0))
        steps = estimates[1:] - estimates[:-1]
        change = self._grid.means(np.square(steps, out=steps)).mean(axis=1)

        # The paper compares predictions, and for flow models the latents themselves.
        curves = [adjacent_mse(each) for each in (log.prediction, log.sample)[: 1 + self._is_flow]]
        parts = [level, contrast, np.log(change + _TINY)]
        parts += [np.log(curve + _TINY) for curve in curves]
        if log.condition is not None:
            parts.append(log.condition)
        row = np.concatenate([part.reshape(-1) for part in parts], dtype=np.float64)
        # A matrix product may skip values whose weight is zero, and their NaN with them.
        unweighted = np.isfinite(log.sample[self._unweighted]).all()
        return row if unweighted else np.full_like(row, np.nan)

    def split(self, rows: Floats) -> Parts:
        return Parts(
            picture=rows[:, : self._picture],
            opening=rows[:, : self._opening],
            curves=rows[:, self._picture : self._logged],
            condition=rows[:, self._logged :],
        )

    def with_condition_of(self, row: Floats, other: Floats) -> Floats:
        return np.concatenate([row[: self._logged], other[self._logged :]])


def _averaged(weights: Floats) -> NDArray[np.float32]:
    return (weights / len(weights)).astype(np.float32)
