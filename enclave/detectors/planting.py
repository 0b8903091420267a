"""The size of the departures that a calibration plants in clean logs, to learn what it can see."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats


@dataclass(frozen=True, kw_only=True)
class Planting:
    """What each kind of departure means. Colours are in standard deviations of the latents."""

    # A patch's side, as a share of the picture's.
    patch_side: float = 0.25
    # How far a patch's colour lies from the mean colour.
    patch_colour: float = 1.0
    # How far another style tints the whole picture.
    style_tint: float = 0.5
    # How much of a late patch one step paints.
    late_share: float = 0.3


PLANTING = Planting()


def colours(count: int, channels: int) -> Floats:
    """Rows with a mean square of 1, in directions that differ from row to row."""
    phases = np.outer(np.arange(1, count + 1), np.sqrt(np.arange(channels) + 2.5))
    return np.asarray(np.sqrt(2) * np.cos(2 * np.pi * phases))


def share_caught(planted: NDArray[np.bool_], clean: NDArray[np.bool_]) -> float:
    """The share of logs that a departure got flagged, among those that were no false alarm."""
    return float((planted & ~clean).sum() / max(1, (~clean).sum()))
