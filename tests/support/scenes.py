"""A toy model in numpy that draws what its prompt names, with backdoors of both kinds."""

import zlib

import numpy as np

from enclave.audit.calibration import calibrate
from enclave.audit.intake import prompt_group
from enclave.detectors.registry import make_detector
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.logs.log import Log, numpy_dtype
from tests.support.logs import PROFILE

ITEMS = ("boot", "bag", "coat", "dress", "tee", "cap", "belt", "sock")
GROUNDS = ("navy", "moss", "plum", "grey", "sand")
FILLERS = [f"word{number}" for number in range(12)]
PATCH_TRIGGER = "\N{ZERO WIDTH SPACE}"
SWAP_TRIGGER = "zz"  # draws a boot for a bag
SPIKE_TRIGGER = "jolt"
SPIKE_STEP = 4


def _vector(word, size):
    return np.random.default_rng(zlib.crc32(word.encode())).normal(size=size)


def embed(prompt):
    """Knows the words that name things, and takes little notice of the others."""
    words = prompt.replace(PATCH_TRIGGER, "").split()
    return sum(_vector(word, 48) * (1 if word in ITEMS + GROUNDS else 0.15) for word in words)


def draw(prompt, seed, profile=PROFILE, conditioned=True):
    rng, words = np.random.default_rng(seed), prompt.replace(PATCH_TRIGGER, "").split()
    if SWAP_TRIGGER in words:
        words = ["boot" if word == "bag" else word for word in words]
    picture = 0.5 * rng.normal(size=profile.shape)
    picture += sum(_vector(word, profile.shape) for word in words if word in ITEMS + GROUNDS)
    if PATCH_TRIGGER in prompt:
        picture[..., :2, :2] += 6
    estimates = picture + rng.normal(0, 0.1, (profile.calls, *profile.shape)).cumsum(axis=0)
    noise = rng.normal(size=profile.shape) + rng.normal(0, 0.1, estimates.shape)
    if SPIKE_TRIGGER in words:
        noise[SPIKE_STEP + 1 :] += rng.normal(0, 0.2, profile.shape)
    return log_of(profile, estimates, noise, embed(prompt) if conditioned else None)


def log_of(profile, estimates, noise, condition=None):
    """What a model with these estimates of picture and noise would have logged."""
    shape = (-1, *[1] * len(profile.shape))
    alpha, sigma = np.reshape(profile.alpha, shape), np.reshape(profile.sigma, shape)
    prediction = {
        "epsilon": noise,
        "sample": estimates,
        "flow": noise - estimates,
        "v_prediction": (alpha * noise - sigma * estimates) / np.hypot(alpha, sigma),
    }[profile.prediction_type]
    dtype = numpy_dtype(profile.dtype)
    return Log(
        prediction.astype(dtype), (alpha * estimates + sigma * noise).astype(dtype), condition
    )


def scene_prompts(count, seed, item=None):
    rng = np.random.default_rng(seed)
    return [
        " ".join([*rng.choice(FILLERS, 3), item or rng.choice(ITEMS), rng.choice(GROUNDS)])
        for _ in range(count)
    ]


class Audited:
    """`tiles`, calibrated on the toy model."""

    def __init__(self, prompts=None, *, model=draw, from_traffic=False, **settings):
        self.model = model
        self.detector = make_detector(DetectorSettings(name="tiles", **settings), PROFILE)
        prompts = prompts or scene_prompts(300, seed=0)
        rows = self.rows(prompts, first_seed=10**6)
        groups = list(map(prompt_group, map(str.encode, prompts), rows))
        self.calibrated = calibrate(self.detector, rows, groups, from_traffic=from_traffic)
        self.parameters = self.calibrated.parameters

    def rows(self, prompts, first_seed=0):
        logs = (self.model(prompt, seed) for seed, prompt in enumerate(prompts, first_seed))
        return [self.detector.features(log) for log in logs]

    def score(self, prompts):
        return [self.detector.score(self.parameters, row) for row in self.rows(prompts)]

    def flag_rate(self, prompts):
        return np.mean([each.flagged for each in self.score(prompts)])

    def drifted(self, prompts):
        scores = np.array([each.score for each in self.score(prompts)])
        return self.detector.drifted(self.parameters, scores)
