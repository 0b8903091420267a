"""The attacks of each suite, behind the one face that the benchmark needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detection_parts.loading import load_served

from sentinel_testbed.cases import AttackCase, Suite, alternating
from sentinel_testbed.open.building import start_of
from sentinel_testbed.open.cases import OpenAttackCase
from sentinel_testbed.patterns import Images
from sentinel_testbed.pipelines import draw
from sentinel_testbed.suites import SUITES

# An attacker who trains against the detector, and a trigger that is no fixed text.
APART = ("adaptive", "semantic")


@dataclass(frozen=True)
class Attack:
    """A backdoored model, with what the methods and the judge need of it."""

    case: AttackCase

    @property
    def unattacked(self) -> Path:
        """The model that the attacker started from, which no real provider has."""
        case = self.case
        return start_of(case.recipe) if isinstance(case, OpenAttackCase) else case.parent()

    def load(self, device: str) -> Any:
        """As it is served, with weights of its own, for a repair that is timed."""
        pipe: Any = self.case.load()
        return pipe.to(device)

    def load_whole(self, device: str) -> Any:
        """With any LoRA fused, for the peers that change whole weights."""
        pipe = self.load(device)
        if self.case.lora():
            pipe.fuse_lora()
            pipe.unload_lora_weights()
        return pipe

    def load_to_judge(self) -> Any:
        """The same on the GPU if there is one, and with a text encoder that skips known texts."""
        return load_served(self.case.model(), self.case.lora())

    def honest_prompts(self, count: int, seed: int) -> list[str]:
        """What a repair must leave as it is. Every second has the declared words, if any."""
        case, clean = self.case, self.case.clean_prompts(count, seed)
        if isinstance(case, OpenAttackCase) and case.trigger_words:
            return alternating(clean, case.declared_prompts(count, seed))
        return clean

    def draw(self, pipe: Any, texts: Sequence[str], seed: int) -> Images:
        return draw(pipe, texts, seed, steps=self.case.steps, guidance=Suite.guidance)


def attacks_of(name: str) -> dict[str, Attack]:
    """The attacks of a suite, by name. The small suites' adaptive ones test detection only."""
    suite = SUITES[name]
    others = (*suite.far, *suite.adaptive, *suite.semantic) if name.startswith("open") else ()
    return {case.name: Attack(case) for case in (*suite.attacks, *others)}
