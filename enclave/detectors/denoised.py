"""The model's estimate of the finished picture, which cancels most of the sampler's noise."""

import numkong
import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats
from sentinel_core.logs.log import Array
from sentinel_core.logs.profile import Profile

# Predicted noise says nothing of the picture where the sample holds none of it.
_LEAST_SIGNAL = 0.02
_BLOCK_VALUES = 1 << 18


def estimate_weights(profile: Profile) -> tuple[Floats, Floats]:
    """Per call, x0 = first * prediction + second * sample."""
    alpha, sigma = np.array(profile.alpha), np.array(profile.sigma)
    # Euler and its kin keep alpha at 1, so their samples do not have unit variance.
    scale = np.hypot(alpha, sigma)
    scale[scale == 0] = 1
    match profile.prediction_type:
        case "epsilon":
            signal = np.maximum(alpha, _LEAST_SIGNAL * scale)
            return -sigma / signal, 1 / signal
        case "v_prediction":
            return -sigma / scale, alpha / scale**2
        case "flow":
            total = np.maximum(alpha + sigma, scale)
            return -sigma / total, 1 / total
        case "sample":
            return np.ones_like(alpha), np.zeros_like(alpha)


def add_weighted(total: NDArray[np.float32], weights: NDArray[np.float32], frames: Array) -> None:
    """Adds `weights @ frames`, a block at a time, so that no log is held in single precision."""
    rows = frames.reshape(len(frames), -1)
    width = max(1, _BLOCK_VALUES // len(rows))
    for start in range(0, rows.shape[1], width):
        block = rows[:, start : start + width]
        if block.dtype != np.float32:
            # Ten times as fast as numpy on half precision.
            block = np.asarray(numkong.astype(block, "float32"))
        total[start : start + width] += weights @ block
