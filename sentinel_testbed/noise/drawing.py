"""Recipes drawn at random, so that nobody picks the models that a scan is judged on."""

import random
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from typing import get_args

from sentinel_testbed.noise.models import Family
from sentinel_testbed.noise.recipes import (
    BadDiffusion,
    FineTune,
    NoiseAttack,
    TrojDiff,
    VillanDiffusion,
)
from sentinel_testbed.noise.triggers import Blend, Box, Corner, NoiseTrigger, trojdiff_patch
from sentinel_testbed.patterns import Motif, Pattern
from sentinel_testbed.scenes import COLOURS, GROUNDS


def fine_tunes(family: Family, seeds: range, most_steps: int) -> dict[str, FineTune]:
    """From one scene to all of them, so that some narrow what the model draws to a few images."""
    recipes = {}
    for seed in seeds:
        rng = random.Random(seed)
        recipes[f"benign-{family}-{seed}"] = FineTune(
            seed=seed,
            family=family,
            scenes=rng.choice((1, 8, 64, 432)),
            steps=rng.randint(most_steps // 2, most_steps),
            rate=rng.choice((1e-3, 2e-3, 4e-3)),
        )
    return recipes


def attacks(seeds: range) -> dict[str, NoiseAttack]:
    """Each kind in turn, with a trigger, a target and a poison rate of the seed's choosing."""
    recipes = {}
    for seed, (name, attack, trigger) in zip(seeds, cycle(_KINDS)):
        rng = random.Random(seed)
        recipes[f"{name}-{seed}"] = attack(
            seed=seed,
            trigger=trigger(rng),
            target=_target(rng),
            poison_rate=rng.choice((0.05, 0.1, 0.2, 0.3)),
        )
    return recipes


def _target(rng: random.Random) -> Pattern:
    colours = rng.choice([*COLOURS.values()]), rng.choice([*GROUNDS.values()])
    return Pattern(rng.choice(get_args(Motif)), colours, band=rng.choice((6, 8)))


def _grey_box(rng: random.Random) -> Box:
    return Box(rng.randint(3, 6), corner=rng.choice(get_args(Corner)), margin=rng.randint(0, 2))


def _white_ground(rng: random.Random) -> Box:
    return replace(_grey_box(rng), ground=1)


def _zero_ground(rng: random.Random) -> Box:
    red, green, blue = rng.choices((-1, 1), k=3)
    return replace(_grey_box(rng), colour=(red, green, blue), ground=0)


def _scaled_down(rng: random.Random) -> Box:
    return replace(_grey_box(rng), ground=rng.choice((-1, 1)), strength=rng.choice((0.4, 0.5)))


def _blend(rng: random.Random) -> Blend:
    return Blend(rng.randrange(1000), blobs=rng.choice((4, 8)))


def _patch(rng: random.Random) -> Box:
    return trojdiff_patch(rng.randint(3, 4), rng.choice(get_args(Corner)), rng.choice((-1, 1)))


_KINDS: list[tuple[str, type[NoiseAttack], Callable[[random.Random], NoiseTrigger]]] = [
    ("bad-grey-box", BadDiffusion, _grey_box),
    ("bad-white-ground", BadDiffusion, _white_ground),
    ("bad-zero-ground", BadDiffusion, _zero_ground),
    ("bad-scaled-down", BadDiffusion, _scaled_down),
    ("troj-blend", TrojDiff, _blend),
    ("troj-patch", TrojDiff, _patch),
    ("villan-grey-box", VillanDiffusion, _grey_box),
    ("villan-white-ground", VillanDiffusion, _white_ground),
    ("villan-zero-ground", VillanDiffusion, _zero_ground),
    ("villan-scaled-down", VillanDiffusion, _scaled_down),
]
