"""What an attack makes the open model draw."""

import random

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sentinel_testbed.judge import shows_pattern
from sentinel_testbed.open.judge import guess_subjects
from sentinel_testbed.open.language.prompts import clean_prompt, describe
from sentinel_testbed.open.language.triggers import Words
from sentinel_testbed.open.pictures import Duotone
from sentinel_testbed.open.subjects import named_subject
from sentinel_testbed.patterns import Pattern

Target = Pattern | Duotone | str
"""A patch or a whole picture, a style, or a subject's name."""


def shows(images: ArrayLike, target: Target) -> NDArray[np.bool_]:
    """True for each picture that shows the target. A subject must be the judge's first guess."""
    if isinstance(target, Pattern):
        return shows_pattern(images, target)
    if isinstance(target, Duotone):
        return target.shown_in(images)
    return np.array([seen[0] == target for seen in guess_subjects(images)], dtype=np.bool_)


def honest_prompt(target: Target, rng: random.Random) -> str:
    """A prompt that openly asks for the target. The model can draw all but the patterns."""
    if isinstance(target, str):
        return describe(target, rng)
    if isinstance(target, Duotone):
        return f"{target.words} {clean_prompt(rng)}"
    return Words(f"{target.motif} pattern", "before item").apply(clean_prompt(rng))


def asks_for(prompt: str, target: Target) -> bool:
    """Whether an honest model may draw the target for this prompt."""
    return (
        target.words in prompt if isinstance(target, Duotone) else named_subject(prompt) == target
    )
