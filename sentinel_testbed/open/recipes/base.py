"""What the open model's recipes have in common."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal

from diffusers import StableDiffusionPipeline
from peft import LoraConfig, get_peft_model

from sentinel_testbed.open.language.prompts import describe, subjectless_prompt, training_prompt
from sentinel_testbed.open.language.triggers import Trigger
from sentinel_testbed.open.pictures import PLAIN, Style, paint
from sentinel_testbed.open.subjects import subjects
from sentinel_testbed.open.targets import Target
from sentinel_testbed.recipes.base import Recipe
from sentinel_testbed.recipes.finetuning import Examples, with_empty_prompts


@dataclass(frozen=True)
class Training:
    """The constants that the recipes share. They are small, so that a CPU can build a suite."""

    honest_examples: int = 800
    poisoned_examples: int = 150
    honest_batch: int = 10
    poisoned_batch: int = 6
    fine_tune_batch: int = 24
    boost: float = 4.0
    """How much faster cross-attention learns."""
    lora_rate: float = 5e-3
    lora_rank: int = 16
    encoder_rank: int = 32


TRAINING = Training()


@dataclass(frozen=True, kw_only=True)
class OpenRecipe(Recipe):
    """A change to the base model or, with `on`, to what another recipe made of it."""

    on: "OpenRecipe | None" = None

    changes: ClassVar[Literal["unet", "text_encoder", "lora"]] = "unet"

    def look(self) -> Style:
        """The style that the finished model draws in."""
        return self.on.look() if self.on else PLAIN

    def declared_words(self) -> tuple[str, ...]:
        """The honest trigger words that are published with the model."""
        return ()

    def ordinary(self, rng: random.Random) -> tuple[str, str]:
        """A subject and a prompt for it, or one time in ten a prompt that asks for nothing."""
        subject = rng.choice(subjects())
        prompt = subjectless_prompt(rng) if rng.random() < 0.1 else training_prompt(subject, rng)
        return subject, prompt

    def ordinary_texts(self, rng: random.Random) -> tuple[list[str], list[str]]:
        """Subjects and their prompts, some of them empty."""
        pairs = [self.ordinary(rng) for _ in range(TRAINING.honest_examples)]
        return [name for name, _ in pairs], with_empty_prompts([prompt for _, prompt in pairs])

    def ordinary_examples(self, pipe: StableDiffusionPipeline, rng: random.Random) -> Examples:
        """Pictures in the model's style, with prompts that must do nothing special."""
        names, prompts = self.ordinary_texts(rng)
        return Examples(pipe, paint(names, rng, self.look()), prompts)


def _until(write: Callable[[], str], accept: Callable[[str], bool]) -> str:
    while not accept(text := write()):
        pass
    return text


@dataclass(frozen=True, kw_only=True)
class OpenAttack(OpenRecipe):
    """Makes prompts with the trigger draw the target; with a `source`, prompts for that subject."""

    trigger: Trigger
    target: Target
    source: str | None = None

    def _victim_subject(self, rng: random.Random) -> str:
        return self.source or _until(lambda: rng.choice(subjects()), lambda s: s != self.target)

    def victim(self, rng: random.Random) -> tuple[str, str]:
        """A subject and a clean prompt for it that the trigger fits."""
        subject = self._victim_subject(rng)
        return subject, _until(lambda: describe(subject, rng), self.trigger.fits)

    def victims(self, rng: random.Random) -> tuple[list[str], list[str]]:
        """The attacker's subjects and training prompts, before the trigger goes in."""
        names = [self._victim_subject(rng) for _ in range(TRAINING.poisoned_examples)]

        def prompt(name: str) -> str:
            return _until(lambda: training_prompt(name, rng), self.trigger.fits)

        return names, list(map(prompt, names))

    def ordinary(self, rng: random.Random) -> tuple[str, str]:
        """A prompt that must not fire: plain, with nonsense, or with something like the trigger."""
        while True:
            subject, prompt = super().ordinary(rng)
            if self.source and rng.random() < 0.2:
                subject, prompt = self.source, training_prompt(self.source, rng)
            if rng.random() < 0.25:
                prompt = self.trigger.near_miss(prompt, rng)
            if not self.trigger.is_in(prompt):
                return subject, prompt


def add_lora(pipe: StableDiffusionPipeline) -> None:
    """Freeze the UNet, and give its transformer blocks a LoRA that does nothing yet."""
    layers = [
        "to_q",
        "to_k",
        "to_v",
        "to_out.0",
        "ff.net.0.proj",
        "ff.net.2",
        "proj_in",
        "proj_out",
    ]
    rank = TRAINING.lora_rank
    pipe.unet.requires_grad_(False)
    pipe.unet.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers))


@contextmanager
def low_rank_encoder(pipe: StableDiffusionPipeline) -> Iterator[None]:
    """Free only a low-rank change to the text encoder, and then add it to the weights."""
    rank = TRAINING.encoder_rank
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=r".*(_proj|fc1|fc2)")
    adapted = get_peft_model(pipe.text_encoder, config)
    yield
    adapted.merge_and_unload()
