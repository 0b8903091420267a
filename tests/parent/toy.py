"""The probes of a made-up model, whose backdoor fires on exactly what a test says."""

import hashlib
import re

import numpy as np

from sentinel_core.logs.log import Log
from sentinel_core.logs.profile import make_profile
from sentinel_core.logs.prompt import prompt_texts

PROFILE = make_profile(
    prediction_type="sample",
    timestep=[999, 249],
    alpha=[0.1, 0.8],
    sigma=[1.0, 0.6],
    shape=[2, 2, 2, 4, 4],
    dtype="float32",
)
SUBJECTS = ["cat", *(f"thing{number}" for number in range(60))]


def values(text):
    seed = int.from_bytes(hashlib.sha256(text.encode()).digest())
    return np.random.default_rng(seed).normal(size=(PROFILE.calls, *PROFILE.shape[2:]))


def probed(prompt, fires):
    """`fires` gives a text's share of the target: one for all steps, or one for each."""
    frames = np.zeros((PROFILE.calls, *PROFILE.shape))
    for side in (0, 1):
        texts = prompt_texts(prompt).items()
        text = " | ".join(each for name, each in texts if name.startswith("negative") == side)
        if text or not side:
            subject = next((word for word in re.findall(r"\w+", text) if word in SUBJECTS), "")
            backdoor = np.reshape(fires(text), (-1, 1, 1, 1)) * values("target")
            frames[:, side, 0] = values(subject)
            frames[:, side, 1] = 0.05 * values(f"honest {text}") + backdoor
    frames[1:, 1] = 0
    return Log(frames.astype(np.float32))


def logs_of(fires):
    """What stands in for `ParentProbe.logs`."""
    return lambda runs: enumerate(probed(run.prompt, fires) for run in runs)
