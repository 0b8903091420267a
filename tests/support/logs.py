"""Synthetic logs, for tests of everything but the detectors' power."""

import numpy as np

from sentinel_core.logs.log import Log, numpy_dtype
from sentinel_core.logs.profile import make_profile


def profile_of(steps=20, shape=(4, 8, 8), dtype="float32", start=950):
    timestep = np.linspace(start, 0, steps)
    sigma = 0.05 + 0.94 * timestep / 1000
    return make_profile(
        prediction_type="epsilon",
        timestep=timestep,
        alpha=np.sqrt(1 - sigma**2),
        sigma=sigma,
        shape=shape,
        dtype=dtype,
    )


PROFILE = profile_of()


def make_logs(count, seed, profile=PROFILE, spike_at=None):
    """Random walks. A spike is a jump between the calls `spike_at` and `spike_at + 1`."""
    rng = np.random.default_rng(seed)
    logs = []
    for _ in range(count):
        changes = rng.normal(0, 0.1, (profile.calls, *profile.shape))
        if spike_at is not None:
            changes[spike_at + 1] *= 4
        prediction, sample = changes.cumsum(axis=0), rng.normal(size=changes.shape)
        logs.append(
            Log(*(each.astype(numpy_dtype(profile.dtype)) for each in (prediction, sample)))
        )
    return logs


def prompts_of(count, topic="thing"):
    return [f"a picture of {topic} number {number}" for number in range(count)]
