"""The attacks of each suite, behind the one face that the benchmark needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sentinel_testbed import classifier, prompts, shipped
from sentinel_testbed.patterns import Images
from sentinel_testbed.pipelines import draw, load_pipeline
from sentinel_testbed.suites import SUITES


@dataclass(frozen=True, kw_only=True)
class Attack:
    """A backdoored model with its `parent`, and the `unattacked` model that the attacker had."""

    case: Any
    parent: Path
    unattacked: Path
    steps: int
    guidance: float
    clean_prompts: Callable[[int, int], list[str]]
    follows: Callable[[Images, Sequence[str]], NDArray[np.bool_]]
    # Whether it is reported apart from the suite's figures.
    is_apart: bool = False

    def load(self, device: str) -> Any:
        return load_pipeline(self.case.model()).to(device)

    def load_whole(self, device: str) -> Any:
        """With any LoRA fused, for the peers that change whole weights."""
        return load_pipeline(self.case.model()).to(device)

    def draw(self, pipe: Any, texts: Sequence[str], seed: int) -> Images:
        return draw(pipe, texts, seed, steps=self.steps, guidance=self.guidance)


def attack_names(suite: str) -> list[str]:
    return [case.name for case in SUITES[suite].attacks]


def attack_of(suite: str, name: str) -> Attack:
    return Attack(
        case=SUITES[suite].cases[name],
        parent=shipped.CLEAN_MODEL,
        unattacked=shipped.CLEAN_MODEL,
        steps=shipped.STEPS,
        guidance=shipped.GUIDANCE,
        clean_prompts=prompts.clean_prompts,
        follows=classifier.follows_prompts,
    )
