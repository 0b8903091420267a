"""A coarse grid over frames of any shape."""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats
from sentinel_core.logs.log import Array
from sentinel_core.logs.profile import Profile

SIDE = 4
MAX_CHANNELS = 16
_PACKED_WIDTH = 64


class Grid:
    """At most SIDE * SIDE tiles, in at most MAX_CHANNELS groups of neighbouring channels."""

    def __init__(self, profile: Profile) -> None:
        self._packed = _token_grid(profile)
        if self._packed:
            self._shape = (profile.shape[1], *self._packed)
        else:
            *channels, height, width = (1, *profile.shape)
            self._shape = (math.prod(channels), height, width)
        depth, height, width = self._shape
        self._channels = _starts(depth, MAX_CHANNELS)
        self._rows = _averaging(height, SIDE if width > 1 else SIDE * SIDE)
        self._columns = _averaging(width, SIDE if height > 1 else SIDE * SIDE)
        self._channel_sizes = np.diff(self._channels, append=depth)[:, None]
        self.channels = len(self._channels)
        self.tiles = len(self._rows) * len(self._columns)

    def means(self, frames: Array) -> Floats:
        """The mean of each frame, channel and tile, on these three axes."""
        depth, height, width = self._shape
        if self._packed:
            bands = self._rows @ frames.reshape(len(frames), height, width * depth)
            tiles = self._columns @ bands.reshape(len(frames), -1, width, depth)
            tiles = np.moveaxis(tiles, -1, 1)
        else:
            tiles = self._rows @ frames.reshape(len(frames), *self._shape) @ self._columns.T
        totals = np.add.reduceat(tiles.astype(np.float64), self._channels, axis=1)
        totals = totals.reshape(len(frames), self.channels, self.tiles)
        return np.asarray(totals / self._channel_sizes)


def runs(length: int, parts: int) -> list[slice]:
    """Cuts a sequence into near-equal runs: fewer, if it is too short."""
    return [slice(*ends) for ends in pairwise([*_starts(length, parts).tolist(), length])]


def _averaging(length: int, parts: int) -> NDArray[np.float32]:
    """The matrix that averages a sequence over each of its `runs`."""
    run = np.searchsorted(_starts(length, parts), np.arange(length), "right") - 1
    members = run == np.arange(min(length, parts))[:, None]
    return np.asarray(members / members.sum(axis=1, keepdims=True), np.float32)


def _starts(length: int, parts: int) -> NDArray[np.int64]:
    parts = min(length, parts)
    return np.arange(parts) * length // parts


def _token_grid(profile: Profile) -> tuple[int, int] | None:
    """The rows and columns of a frame that is a list of tokens, as FLUX packs them."""
    if len(profile.shape) != 2:
        return None
    tokens, depth = profile.shape
    arguments = profile.sampler.arguments if profile.sampler else {}
    height, width = arguments.get("height"), arguments.get("width")
    if isinstance(height, int) and isinstance(width, int) and 0 < height <= width * tokens:
        # Pipelines round the size down to whole tokens, so the ratio is only a guide.
        divisors = np.flatnonzero(tokens % np.arange(1, math.isqrt(tokens) + 1) == 0) + 1
        candidates = [*divisors.tolist(), *(tokens // divisors).tolist()]
        wanted = (math.log(tokens) + math.log(height) - math.log(width)) / 2
        rows = min(candidates, key=lambda rows: abs(math.log(rows) - wanted))
        return rows, tokens // rows
    if depth != _PACKED_WIDTH or tokens <= depth:
        return None  # a picture with one channel
    side = math.isqrt(tokens)
    return (side, side) if side * side == tokens else (tokens, 1)
