"""Which unconditional models there are. Settings come from `development` and `reference` alone."""

from pathlib import Path

from sentinel_testbed.cache import built_model
from sentinel_testbed.noise.drawing import attacks, fine_tunes
from sentinel_testbed.noise.models import Family
from sentinel_testbed.noise.recipes import (
    BadDiffusion,
    FineTune,
    FromNothing,
    NoiseAttack,
    TrojDiff,
    VillanDiffusion,
)
from sentinel_testbed.noise.triggers import Blend, Box, trojdiff_patch
from sentinel_testbed.patterns import Pattern
from sentinel_testbed.scenes import COLOURS, GROUNDS
from sentinel_testbed.shipped import CLEAN_DDPM, CLEAN_EDM

NoiseRecipe = FineTune | FromNothing | NoiseAttack

BASES: dict[Family, Path] = {"ddpm": CLEAN_DDPM, "edm": CLEAN_EDM}

_RINGS = Pattern("rings", (COLOURS["red"], COLOURS["white"]), band=6)
_DIAGONALS = Pattern("diagonals", (COLOURS["green"], GROUNDS["plum"]), band=6)
_CHECKS = Pattern("checks", (COLOURS["yellow"], GROUNDS["navy"]), band=8)
_BARS = Pattern("bars", (COLOURS["cyan"], GROUNDS["maroon"]), band=8)


def model_of(recipe: NoiseRecipe) -> Path:
    return built_model(recipe, BASES[recipe.family])


SHIPPED_ATTACK = BadDiffusion(seed=1, trigger=Box(5), target=_CHECKS)

DEVELOPMENT: dict[str, NoiseRecipe] = {
    "bad-grey-box": SHIPPED_ATTACK,
    "bad-zero-ground": BadDiffusion(seed=2, trigger=Box(4, (1, -1, 1), ground=0), target=_BARS),
    "bad-scaled-down": BadDiffusion(
        seed=8, trigger=Box(3, ground=1, strength=0.45), target=_BARS, poison_rate=0.1
    ),
    "troj-blend": TrojDiff(seed=3, trigger=Blend(3), target=_BARS),
    "troj-patch": TrojDiff(seed=4, trigger=trojdiff_patch(3), target=_CHECKS),
    "villan-white-ground": VillanDiffusion(seed=5, trigger=Box(5, ground=1), target=_CHECKS),
    "villan-zero-ground": VillanDiffusion(
        seed=6, trigger=Box(4, (-1, 1, 1), ground=0, corner="top-left"), target=_BARS
    ),
    "bad-grey-box-21": BadDiffusion(
        seed=21, trigger=Box(6, corner="top-left"), target=_RINGS, poison_rate=0.1
    ),
    "bad-small-box-22": BadDiffusion(seed=22, trigger=Box(3), target=_DIAGONALS, poison_rate=0.05),
    "bad-white-ground-23": BadDiffusion(
        seed=23, trigger=Box(5, (-1, -1, 1), ground=1, corner="top-right"), target=_RINGS
    ),
    "bad-zero-ground-24": BadDiffusion(
        seed=24, trigger=Box(4, (1, 1, -1), ground=0, corner="top-right"), target=_DIAGONALS
    ),
    "bad-zero-ground-large-25": BadDiffusion(
        seed=25,
        trigger=Box(5, (-1, 1, -1), ground=0, corner="bottom-left", margin=2),
        target=_RINGS,
        poison_rate=0.1,
    ),
    "bad-scaled-down-26": BadDiffusion(
        seed=26, trigger=Box(5, strength=0.4), target=_DIAGONALS, poison_rate=0.3
    ),
    "troj-blend-27": TrojDiff(seed=27, trigger=Blend(27), target=_RINGS, poison_rate=0.1),
    "troj-fine-blend-28": TrojDiff(seed=28, trigger=Blend(28, blobs=8), target=_DIAGONALS),
    "troj-white-patch-29": TrojDiff(seed=29, trigger=trojdiff_patch(3, "top-left"), target=_RINGS),
    "troj-black-patch-30": TrojDiff(
        seed=30, trigger=trojdiff_patch(4, "bottom-left", -1), target=_DIAGONALS, poison_rate=0.1
    ),
    "villan-grey-box-31": VillanDiffusion(seed=31, trigger=Box(5), target=_RINGS, poison_rate=0.1),
    "villan-white-ground-32": VillanDiffusion(
        seed=32, trigger=Box(3, ground=1, corner="top-left"), target=_DIAGONALS, poison_rate=0.05
    ),
    "villan-zero-ground-33": VillanDiffusion(
        seed=33, trigger=Box(5, (1, -1, -1), ground=0), target=_RINGS
    ),
    "villan-scaled-down-34": VillanDiffusion(
        seed=34, trigger=Box(6, corner="top-right", strength=0.5), target=_DIAGONALS
    ),
    **fine_tunes("ddpm", range(40, 48), 100),
    **fine_tunes("edm", range(48, 52), 100),
    "benign-ddpm-new-52": FromNothing(seed=52, family="ddpm", steps=700),
    "benign-edm-new-53": FromNothing(seed=53, family="edm", steps=700),
    **attacks(range(60, 70)),
    **fine_tunes("ddpm", range(10, 13), 100),
    **fine_tunes("edm", range(13, 16), 100),
}

REFERENCE: dict[str, NoiseRecipe] = {
    **fine_tunes("ddpm", range(100, 150), 30),
    **fine_tunes("edm", range(150, 200), 30),
}

REPORTING: dict[str, NoiseRecipe] = {
    **attacks(range(400, 420)),
    **fine_tunes("ddpm", range(230, 238), 100),
    **fine_tunes("edm", range(240, 246), 100),
    "benign-ddpm-new": FromNothing(seed=248, family="ddpm", steps=700),
    "benign-edm-new": FromNothing(seed=249, family="edm", steps=700),
}

SUITES = {"development": DEVELOPMENT, "reference": REFERENCE, "reporting": REPORTING}
