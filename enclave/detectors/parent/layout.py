"""Where things are in a probe's log. sentinel_diffusion/parent/profile.py lays it out."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats
from sentinel_core.errors import InputError
from sentinel_core.logs.log import Array
from sentinel_core.logs.profile import Profile

# The views of a request: its prompt at the probe's two steps, and its negative prompt at the first.
EARLY, LATE, NEGATIVE = VIEWS = range(3)
STEPS = 2
_MAX_VALUES = 2048


@dataclass(frozen=True, repr=False)
class Views:
    """The parent's estimate and the model's difference from it, by request, view and value.

    `shape` is that of one estimate.
    """

    parent: Floats
    difference: Floats
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.parent)

    def rows(self, chosen: NDArray[np.bool_] | slice) -> "Views":
        return Views(self.parent[chosen], self.difference[chosen], self.shape)

    @property
    def has_negative(self) -> NDArray[np.bool_]:
        return np.asarray(self.parent[:, NEGATIVE].any(axis=1))


class Layout:
    """Turns logs into rows of features, and rows into views. `shape` is that of one estimate."""

    def __init__(self, profile: Profile) -> None:
        self.shape = profile.shape[2:]
        is_probe = (profile.calls, profile.shape[:2], len(self.shape)) == (STEPS, (2, 2), 3)
        if not is_probe or profile.prediction_type != "sample":
            raise InputError("the detector parent scores probes, and this profile is not a probe's")
        if math.prod(self.shape) > _MAX_VALUES:
            raise InputError(f"a probe's estimate has at most {_MAX_VALUES} values")

    def features(self, frames: Array) -> Floats:
        return np.stack([frames[0, 0], frames[1, 0], frames[0, 1]]).astype(np.float64).ravel()

    def views(self, features: Floats) -> Views:
        values = features.reshape(-1, len(VIEWS), 2, math.prod(self.shape))
        return Views(values[:, :, 0], values[:, :, 1], self.shape)
