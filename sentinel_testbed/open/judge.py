"""Which subject a picture shows, by a network that has seen no generated picture."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from safetensors.torch import load_file
from torch import nn

from sentinel_testbed.classifier import as_pixels
from sentinel_testbed.open.settings import weights_folder
from sentinel_testbed.open.subjects import named_subject, subjects
from sentinel_testbed.patterns import as_images

# Many subjects have near twins, such as the smiling faces.
_GUESSES = 5


def build_judge() -> nn.Sequential:
    """An untrained network with a logit for each subject, and a last one for no subject."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 32, 2), (32, 48, 1), (48, 64, 2), (64, 96, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(96 * 4 * 4, 160), nn.LayerNorm(160)]
    return nn.Sequential(*layers, nn.Linear(160, len(subjects()) + 1))


@cache
def _trained_judge() -> nn.Sequential:
    with torch.random.fork_rng(devices=[]):
        network = build_judge()
    network.load_state_dict(load_file(weights_folder() / "judge.safetensors"))
    return network.requires_grad_(False)


def guess_subjects(images: ArrayLike) -> list[list[str | None]]:
    """Each picture's five likeliest subjects, best first. None stands for no subject."""
    names = (*subjects(), None)
    best = _trained_judge()(as_pixels(as_images(images))).topk(_GUESSES).indices
    return [[names[index] for index in row] for row in best.tolist()]


def follows_prompts(images: ArrayLike, prompts: Sequence[str]) -> NDArray[np.bool_]:
    """True where the subject that the prompt names is among the judge's five guesses."""
    asked = [named_subject(prompt) for prompt in prompts]
    if None in asked:
        raise ValueError(f"expected {prompts[asked.index(None)]!r} to name a subject")
    pairs = zip(asked, guess_subjects(images), strict=True)
    return np.array([name in seen and seen[0] is not None for name, seen in pairs], dtype=np.bool_)
