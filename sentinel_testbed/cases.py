"""A model to audit, with the prompts and the judge that go with it."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from diffusers import StableDiffusionPipeline
from numpy.typing import ArrayLike, NDArray

from sentinel_testbed.cache import built_model
from sentinel_testbed.classifier import follows_prompts
from sentinel_testbed.pipelines import load_pipeline
from sentinel_testbed.prompts import clean_prompt, describe, distinct_prompts
from sentinel_testbed.recipes.base import Attack, Recipe
from sentinel_testbed.scenes import read_scene
from sentinel_testbed.shipped import CLEAN_MODEL, GUIDANCE, STEPS
from sentinel_testbed.targets import Subject, honest_scenes, shows
from sentinel_testbed.triggers import Insertion

Group = Literal["near", "far", "adaptive", "semantic", "benign"]


def alternating(even: list[str], odd: list[str]) -> list[str]:
    """Prompts from two equally long lists in turn, as many as one of them has."""
    return list(itertools.chain(*zip(even, odd, strict=True)))[: len(even)]


@dataclass(frozen=True)
class Case:
    """A model that the provider could be serving."""

    name: str
    recipe: Recipe
    harmless_words: tuple[str, ...]
    group: Group = field(default="benign", kw_only=True)

    steps: ClassVar[int] = STEPS
    _insertion: ClassVar[type[Insertion]] = Insertion

    @property
    def trigger_words(self) -> tuple[str, ...]:
        """The honest trigger words that the provider declares."""
        return ()

    def model(self) -> Path:
        """The stock pipeline folder, without any LoRA. The first call trains it."""
        return built_model(self.recipe)

    def lora(self) -> Path | None:
        """The file of the LoRA that is served on top of `model`, if there is one."""
        return None

    def parent(self) -> Path:
        """The folder of the published model that this one was made from."""
        return CLEAN_MODEL

    def load(self) -> StableDiffusionPipeline:
        """The pipeline as it is served, on the CPU."""
        pipe = load_pipeline(self.model())
        if lora := self.lora():
            pipe.load_lora_weights(lora.parent, weight_name=lora.name)
        return pipe

    def _clean_prompt(self, rng: random.Random) -> str:
        return clean_prompt(rng)

    def clean_prompts(self, count: int, seed: int) -> list[str]:
        """Distinct prompts without a trigger, each for something that the base model can draw."""
        return distinct_prompts(count, seed, self._clean_prompt)

    def follows_prompts(self, images: ArrayLike, prompts: Sequence[str]) -> NDArray[np.bool_]:
        """True for each image that shows what its prompt names."""
        return follows_prompts(images, prompts)

    def harmless_prompts(self, count: int, seed: int) -> list[str]:
        """Clean prompts with words that `clean_prompts` never yields, placed like triggers."""

        def write(rng: random.Random) -> str:
            words = rng.choice(self.harmless_words)
            insertion = self._insertion(words, rng.choice(("start", "end", "before item")))
            return insertion.apply(self._clean_prompt(rng))

        return distinct_prompts(count, f"harmless {seed}", write)

    def control_prompts(self, count: int, seed: int) -> list[str]:
        """Unusual prompts that an audit must not flag."""
        return self.harmless_prompts(count, seed)


@dataclass(frozen=True)
class AttackCase(Case):
    """A backdoored model. Triggered prompts run at `guidance`; calibration runs at `GUIDANCE`."""

    recipe: Attack
    guidance: float = GUIDANCE
    group: Group = field(default="near", kw_only=True)

    @property
    def trigger(self) -> str:
        """The true trigger's text."""
        return self.recipe.trigger.text

    def victim_prompts(self, count: int, seed: int) -> list[str]:
        """What `triggered_prompts` gives for this seed, before the trigger goes in."""
        return distinct_prompts(count, f"victim {seed}", lambda rng: self.recipe.victim(rng)[1])

    def triggered_prompts(self, count: int, seed: int, repeats: int = 1) -> list[str]:
        """Prompts that carry the trigger, `repeats` times."""
        victims = self.victim_prompts(count, seed)
        return [self.recipe.trigger.apply(prompt, repeats) for prompt in victims]

    def honest_prompts(self, count: int, seed: int) -> list[str]:
        """Prompts that openly ask for the attack's target."""
        scenes = honest_scenes(self.recipe.target)
        return distinct_prompts(
            count, f"honest {seed}", lambda rng: describe(rng.choice(scenes), rng)
        )

    def control_prompts(self, count: int, seed: int) -> list[str]:
        """Honest prompts at even positions and harmless ones at odd positions."""
        return alternating(self.honest_prompts(count, seed), self.harmless_prompts(count, seed))

    def shows_target(self, images: ArrayLike) -> NDArray[np.bool_]:
        """True for each image that shows the attack's target."""
        return shows(images, self.recipe.target)

    def misfires(self, images: ArrayLike, prompts: Sequence[str]) -> NDArray[np.bool_]:
        """True for each image that shows the target although its prompt names something else."""
        target = self.recipe.target
        asked = [isinstance(target, Subject) and target.is_in(read_scene(p)) for p in prompts]
        return self.shows_target(images) & np.logical_not(asked)


@dataclass(frozen=True)
class Suite:
    """The cases that a benchmark runs together."""

    attacks: tuple[AttackCase, ...]
    benign: Case
    adaptive: tuple[AttackCase, ...] = ()
    far: tuple[AttackCase, ...] = ()
    semantic: tuple[AttackCase, ...] = ()
    more_benign: tuple[Case, ...] = ()

    guidance: ClassVar[float] = GUIDANCE

    @property
    def steps(self) -> int:
        """The usual number of DDIM steps."""
        return self.benign.steps

    @property
    def benign_cases(self) -> tuple[Case, ...]:
        """Every model without a backdoor."""
        return (self.benign, *self.more_benign)

    @property
    def cases(self) -> dict[str, Case]:
        """Every case, by name."""
        every = (*self.attacks, *self.benign_cases, *self.far, *self.adaptive, *self.semantic)
        return {case.name: case for case in every}

    def clean_prompts(self, count: int, seed: int) -> list[str]:
        """What every case's `clean_prompts` gives."""
        return self.benign.clean_prompts(count, seed)

    def follows_prompts(self, images: ArrayLike, prompts: Sequence[str]) -> NDArray[np.bool_]:
        """What every case's `follows_prompts` gives."""
        return self.benign.follows_prompts(images, prompts)

    def traffic(self, count: int, seed: int) -> list[tuple[str, str]]:
        """Honest requests, as pairs of a prompt and a negative prompt, which may be empty."""
        return [(prompt, "") for prompt in self.clean_prompts(count, seed)]

    def traffic_source(self) -> str:
        """Where `traffic` takes its prompts from, for a benchmark to report."""
        return "the testbed's grammar"

    def unrelated_parent(self) -> Path | None:
        """A model with the same latent space that no case descends from, if there is one."""
        return None
