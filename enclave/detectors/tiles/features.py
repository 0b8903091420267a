"""What `tiles` keeps of a log."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats
from enclave.detectors.denoised import add_weighted, estimate_weights
from enclave.detectors.grid import Grid, runs
from enclave.detectors.tiles.tuning import TUNING
from enclave.detectors.tnc import adjacent_mse
from sentinel_core.errors import InputError
from sentinel_core.logs.log import Array
from sentinel_core.logs.profile import Profile

_TINY = 1e-20


@dataclass(frozen=True, repr=False)
class Parts:
    """Feature rows, split by meaning. Each part shares its memory with the rows.

    `picture` starts with `level`, by end of the window, channel and tile, and `contrast`, by end
    and tile. `opening` is the first end's level. `curves` holds `pairs` values for each curve.
    """

    picture: Floats
    level: Floats
    contrast: Floats
    opening: Floats
    curves: Floats
    pairs: int
    condition: Floats

    @property
    def has_text(self) -> NDArray[np.bool_]:
        """Whether each row's prompt was embedded. An all-zero condition stands for unknown text."""
        return np.asarray(self.condition.any(axis=1))


class TileFeatures:
    """Turns one profile's logs into rows of features, and rows into their parts."""

    def __init__(self, profile: Profile) -> None:
        self._grid = Grid(profile)
        self._is_flow = profile.prediction_type == "flow"
        self.pairs = profile.calls - 1

        # The first call has a snapshot of its own: it shows the prompt before chance builds up.
        later = [slice(1 + run.start, 1 + run.stop) for run in runs(self.pairs, TUNING.stages)]
        self._snapshots = [slice(0, 1), *later]
        self._weights = estimate_weights(profile)
        self._frame_values = math.prod(profile.shape)

        self._opening = self._grid.channels * self._grid.tiles
        self._picture = 2 * self._opening + (2 + len(later)) * self._grid.tiles
        self._logged = self._picture + self.pairs * (2 if self._is_flow else 1)

    def extract(self, tensors: Iterator[Array], condition: Array | None) -> Floats:
        estimates = np.zeros((len(self._snapshots), self._frame_values), np.float32)
        # The paper compares predictions, and for flow models the latents themselves.
        curves = []
        for weights, compared in zip(self._weights, (True, self._is_flow), strict=True):
            frames = next(tensors, None)
            if frames is None:
                raise InputError(
                    "the detector tiles needs each step's sample beside its prediction"
                )
            self._add(estimates, weights, frames)
            curves += [np.log(adjacent_mse(frames) + _TINY)] if compared else []
            del frames

        ends = estimates[:: len(estimates) - 1]
        level = self._grid.means(ends)
        energy = np.concatenate([self._grid.means(np.square(end[None])) for end in ends])
        contrast = np.sqrt(((1 + TUNING.contrast_floor) * energy - level**2).mean(axis=1).clip(0))
        # In place, since each stream of large logs would hold another copy.
        for earlier, later in pairwise(estimates):
            np.square(np.subtract(earlier, later, out=earlier), out=earlier)
        change = self._grid.means(estimates[:-1]).mean(axis=1)

        parts = [level, contrast, np.log(change + _TINY), *curves]
        if condition is not None:
            parts.append(condition)
        return np.concatenate([part.reshape(-1) for part in parts], dtype=np.float64)

    def split(self, rows: Floats) -> Parts:
        channels, tiles, levels = self._grid.channels, self._grid.tiles, 2 * self._opening
        return Parts(
            picture=rows[:, : self._picture],
            level=rows[:, :levels].reshape(len(rows), 2, channels, tiles),
            contrast=rows[:, levels : levels + 2 * tiles].reshape(len(rows), 2, tiles),
            opening=rows[:, : self._opening],
            curves=rows[:, self._picture : self._logged],
            pairs=self.pairs,
            condition=rows[:, self._logged :],
        )

    def with_condition_of(self, row: Floats, other: Floats) -> Floats:
        """The row's run, as if it had come from the other row's prompt."""
        return np.concatenate([row[: self._logged], other[self._logged :]])

    def _add(self, estimates: NDArray[np.float32], weights: Floats, frames: Array) -> None:
        for estimate, calls in zip(estimates, self._snapshots, strict=True):
            shares = weights[calls] / (calls.stop - calls.start)
            add_weighted(estimate, shares.astype(np.float32), frames[calls])
        # A matrix product may skip values whose weight is zero, and their NaN with them.
        if not np.isfinite(frames[np.abs(weights) < _TINY]).all():
            estimates.fill(np.nan)
