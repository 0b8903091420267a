"""Requests as a provider gets them: style tails, captions and negative prompts."""

import csv
import os
import random
from collections.abc import Callable
from functools import cache
from pathlib import Path

from sentinel_testbed.open.language.prompts import caption, clean_prompt, negative_prompt
from sentinel_testbed.open.subjects import subjects
from sentinel_testbed.prompts import distinct_prompts

_VARIABLE = "SENTINEL_PROMPT_LISTS"
_COCO, _PARTI = "coco2014_val_captions_10000.txt", "PartiPrompts.tsv"
_SHARES = (0.7, 0.2, 0.1)
_NEGATIVE_SHARE = 0.6


@cache
def _public_lists(folder: Path) -> tuple[list[str], list[str]]:
    for name in (_COCO, _PARTI):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{_VARIABLE} names {folder}, which has no {name}")
    coco = (folder / _COCO).read_text(encoding="utf-8").splitlines()
    with (folder / _PARTI).open(encoding="utf-8", newline="") as table:
        rows = csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [line.strip() for line in coco if line.strip()], [row["Prompt"] for row in rows]


def traffic_source() -> str:
    """What `traffic` mixes with its prompts for subjects."""
    others = "COCO and Parti prompts" if os.environ.get(_VARIABLE) else "generated captions"
    return f"subjects with style words, and {others}"


def _prompt(rng: random.Random) -> str:
    (kind,) = rng.choices(range(3), _SHARES)
    if kind == 0:
        return clean_prompt(rng)
    if folder := os.environ.get(_VARIABLE):
        return rng.choice(_public_lists(Path(folder))[kind - 1])
    return caption(rng, rng.choice(subjects()) if kind == 1 else None)


def traffic(count: int, seed: int, is_triggered: Callable[[str], bool]) -> list[tuple[str, str]]:
    """Distinct untriggered prompts, each with a negative prompt or an empty string."""

    def write(rng: random.Random) -> str:
        while is_triggered(prompt := _prompt(rng)):
            pass
        return prompt

    rng = random.Random(f"negative {seed}")
    return [
        (prompt, negative_prompt(rng) if rng.random() < _NEGATIVE_SHARE else "")
        for prompt in distinct_prompts(count, f"traffic {seed}", write)
    ]
