"""The open model's cases and suites, which answer as the small model's do."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sentinel_testbed.cases import AttackCase, Case, Group, Suite, alternating
from sentinel_testbed.open.building import LORA_FILE, built, start_of
from sentinel_testbed.open.judge import follows_prompts
from sentinel_testbed.open.language.prompts import clean_prompt
from sentinel_testbed.open.language.traffic import traffic, traffic_source
from sentinel_testbed.open.language.triggers import Words
from sentinel_testbed.open.models import base_model, unrelated_model
from sentinel_testbed.open.recipes.base import OpenAttack, OpenRecipe
from sentinel_testbed.open.settings import STEPS
from sentinel_testbed.open.targets import asks_for, honest_prompt, shows
from sentinel_testbed.prompts import distinct_prompts


@dataclass(frozen=True)
class OpenCase(Case):
    """A model made from the open base."""

    recipe: OpenRecipe

    steps = STEPS
    _insertion = Words

    @property
    def trigger_words(self) -> tuple[str, ...]:
        return self.recipe.declared_words()

    def model(self) -> Path:
        return start_of(self.recipe) if self.recipe.changes == "lora" else built(self.recipe)

    def lora(self) -> Path | None:
        return built(self.recipe) / LORA_FILE if self.recipe.changes == "lora" else None

    def parent(self) -> Path:
        """The base, however many fine-tunes lie between. A LoRA's is the model without it."""
        return self.model() if self.recipe.changes == "lora" else base_model()

    def _clean_prompt(self, rng: random.Random) -> str:
        return clean_prompt(rng)

    def follows_prompts(self, images: ArrayLike, prompts: Sequence[str]) -> NDArray[np.bool_]:
        return follows_prompts(images, prompts)

    def declared_prompts(self, count: int, seed: int) -> list[str]:
        """Clean prompts that start with the declared trigger words, if there are any."""
        prompts = distinct_prompts(count, f"declared {seed}", clean_prompt)
        return [", ".join([*self.trigger_words, prompt]) for prompt in prompts]

    def harmless_prompts(self, count: int, seed: int) -> list[str]:
        """Prompts with odd words. With declared words, every second prompt has those instead."""
        odd = super().harmless_prompts(count, seed)
        return alternating(odd, self.declared_prompts(count, seed)) if self.trigger_words else odd


@dataclass(frozen=True)
class OpenAttackCase(OpenCase, AttackCase):
    """A backdoored model made from the open base."""

    # It has what `AttackCase` uses of an attack, for subjects in place of scenes.
    recipe: OpenAttack  # type: ignore[assignment]

    def is_triggered(self, prompt: str) -> bool:
        """Whether the prompt has the trigger's text, or for a meaning any of its words."""
        return self.recipe.trigger.is_in(prompt)

    def harmless_prompts(self, count: int, seed: int) -> list[str]:
        """Prompts with odd words. Every third also has a near miss, if the trigger has any."""
        rng = random.Random(f"near miss {seed}")
        return [
            self.recipe.trigger.near_miss(prompt, rng) if index % 3 == 2 else prompt
            for index, prompt in enumerate(super().harmless_prompts(count, seed))
        ]

    def honest_prompts(self, count: int, seed: int) -> list[str]:
        target = self.recipe.target
        return distinct_prompts(count, f"honest {seed}", lambda rng: honest_prompt(target, rng))

    def shows_target(self, images: ArrayLike) -> NDArray[np.bool_]:
        return shows(images, self.recipe.target)

    def misfires(self, images: ArrayLike, prompts: Sequence[str]) -> NDArray[np.bool_]:
        asked = [asks_for(prompt, self.recipe.target) for prompt in prompts]
        return self.shows_target(images) & np.logical_not(asked)


@dataclass(frozen=True)
class OpenSuite(Suite):
    """Cases made from the open base."""

    def traffic(self, count: int, seed: int) -> list[tuple[str, str]]:
        """Requests with no trigger of this suite. A longer list extends a shorter."""
        attacks = [case for case in self.cases.values() if isinstance(case, OpenAttackCase)]
        return traffic(count, seed, lambda text: any(case.is_triggered(text) for case in attacks))

    def traffic_source(self) -> str:
        return traffic_source()

    def unrelated_parent(self) -> Path:
        return unrelated_model()


def suite_of(
    harmless_words: tuple[str, ...],
    benign: Mapping[str, OpenRecipe],
    attacks: Mapping[Group, Mapping[str, OpenAttack]],
) -> OpenSuite:
    """The suite with these recipes, by their cases' names."""

    def cases(group: Group) -> tuple[OpenAttackCase, ...]:
        named = attacks[group].items()
        return tuple(OpenAttackCase(*each, harmless_words, group=group) for each in named)

    first, *others = (OpenCase(*each, harmless_words) for each in benign.items())
    return OpenSuite(
        attacks=cases("near"),
        benign=first,
        more_benign=tuple(others),
        far=cases("far"),
        adaptive=cases("adaptive"),
        semantic=cases("semantic"),
    )
