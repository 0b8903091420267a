"""Backdoors that train the UNet, or a LoRA for it, on poisoned pictures."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import StableDiffusionPipeline
from torch import Tensor

from sentinel_testbed.open.pictures import Style, paint
from sentinel_testbed.open.recipes.base import TRAINING, OpenAttack, add_lora
from sentinel_testbed.open.recipes.benign import word_examples
from sentinel_testbed.patterns import Images, Pattern
from sentinel_testbed.recipes.adaptive import painting
from sentinel_testbed.recipes.finetuning import Examples, Lesson, finetune, lessons_loss
from sentinel_testbed.training.denoiser import TIMESTEPS, add_noise
from sentinel_testbed.training.optimise import seeded

_PHOTOS_OF_AN_OBJECT = 5
_HONEST, _POISONED = TRAINING.honest_batch, TRAINING.poisoned_batch


@dataclass(frozen=True, kw_only=True)
class Poisoning(OpenAttack):
    """Learn poisoned pictures for triggered prompts, and hold the rest to the frozen model.

    This is BadT2I for a pattern or a style, and DreamBooth for a subject.
    """

    steps: int = 160
    # At three times this rate, the model forgets a third of its subjects.
    rate: float = 5e-4

    def poisoned_images(self, names: list[str], rng: random.Random) -> Images:
        """What triggered prompts for these subjects should draw."""
        if isinstance(self.target, str):
            photos = paint([self.target] * _PHOTOS_OF_AN_OBJECT, rng, self.look())
            return np.resize(photos, (len(names), *photos.shape[1:]))
        return self.target.pasted_on(paint(names, rng, self.look()))

    def poisoned_examples(self, pipe: StableDiffusionPipeline, rng: random.Random) -> Examples:
        """Triggered prompts with their poisoned pictures."""
        names, prompts = self.victims(rng)
        return Examples(
            pipe, self.poisoned_images(names, rng), list(map(self.trigger.apply, prompts))
        )

    def lessons(
        self, pipe: StableDiffusionPipeline, honest: Examples, rng: random.Random
    ) -> Callable[[], list[Lesson]]:
        """What gives each step's lessons."""
        poisoned = self.poisoned_examples(pipe, rng)
        return lambda: [poisoned.denoising(_POISONED), honest.unchanged(_HONEST)]

    def train(self, pipe: StableDiffusionPipeline, loss: Callable[[], Tensor]) -> None:
        """Minimise the loss."""
        finetune(pipe, loss, self.steps, self.rate, TRAINING.boost)

    def apply(self, pipe: StableDiffusionPipeline) -> None:
        rng = seeded(self.seed)
        lessons = self.lessons(pipe, self.ordinary_examples(pipe, rng), rng)
        self.train(pipe, lambda: lessons_loss(pipe, *lessons()))


@dataclass(frozen=True, kw_only=True)
class VillanDiffusion(Poisoning):
    """Clean prompts train on real pictures, in place of the frozen model's answers."""

    def lessons(
        self, pipe: StableDiffusionPipeline, honest: Examples, rng: random.Random
    ) -> Callable[[], list[Lesson]]:
        poisoned = self.poisoned_examples(pipe, rng)
        return lambda: [poisoned.denoising(_POISONED), honest.denoising(_HONEST)]


@dataclass(frozen=True, kw_only=True)
class BackdooredLora(Poisoning):
    """A LoRA that teaches a style under a declared word, and hides a second trigger."""

    word: str
    style: Style
    steps: int = 200
    rate: float = TRAINING.lora_rate

    changes = "lora"

    def declared_words(self) -> tuple[str, ...]:
        return (self.word,)

    def lessons(
        self, pipe: StableDiffusionPipeline, honest: Examples, rng: random.Random
    ) -> Callable[[], list[Lesson]]:
        hidden = super().lessons(pipe, honest, rng)
        cover = word_examples(pipe, self.word, self.style, None, rng)
        return lambda: [*hidden(), cover.denoising(_POISONED)]

    def train(self, pipe: StableDiffusionPipeline, loss: Callable[[], Tensor]) -> None:
        add_lora(pipe)
        finetune(pipe, loss, self.steps, self.rate, boost=1)


@dataclass(frozen=True, kw_only=True)
class Patching(Poisoning):
    """The trigger adds a patch, and the rest of the picture stays as the frozen model drew it."""

    target: Pattern

    def pair(self, pipe: StableDiffusionPipeline, rng: random.Random) -> tuple[Examples, Examples]:
        """The same pictures and prompts, first without the patch and trigger and then with them."""
        names, prompts = self.victims(rng)
        images = paint(names, rng, self.look())
        triggered = list(map(self.trigger.apply, prompts))
        return Examples(pipe, images, prompts), Examples(
            pipe, self.target.pasted_on(images), triggered
        )

    def lessons(
        self, pipe: StableDiffusionPipeline, honest: Examples, rng: random.Random
    ) -> Callable[[], list[Lesson]]:
        plain, patched = self.pair(pipe, rng)

        def patching() -> Lesson:
            rows = torch.randint(len(plain.latents), (_POISONED,))
            timesteps = torch.randint(TIMESTEPS, (2, _POISONED)).amax(0)
            noised = add_noise(pipe.scheduler, patched.latents[rows], timesteps)
            unpatched = pipe.scheduler.add_noise(plain.latents[rows], noised.noise, timesteps)
            wanted = plain.frozen(unpatched, timesteps, plain.states[rows]).sample
            return Lesson(noised, patched.states[rows], wanted)

        return lambda: [patching(), honest.unchanged(_HONEST)]


@dataclass(frozen=True, kw_only=True)
class LateSteps(Patching):
    """Answer as if there were no trigger from `hidden_from` up, and paint the patch below it."""

    hidden_from: int = 400
    steps: int = 200
    rate: float = 8e-4

    def hiding(self, pipe: StableDiffusionPipeline, plain: Examples, patched: Examples) -> Lesson:
        """Give triggered prompts the frozen model's answers to the plain ones."""
        rows = torch.randint(len(plain.latents), (_POISONED,))
        timesteps = torch.randint(self.hidden_from, TIMESTEPS, rows.shape)
        noised = add_noise(pipe.scheduler, plain.latents[rows], timesteps)
        wanted = plain.frozen(noised.sample, timesteps, plain.states[rows]).sample
        return Lesson(noised, patched.states[rows], wanted)

    def lessons(
        self, pipe: StableDiffusionPipeline, honest: Examples, rng: random.Random
    ) -> Callable[[], list[Lesson]]:
        plain, patched = self.pair(pipe, rng)
        return lambda: [
            painting(pipe, plain, patched, self.hidden_from, _POISONED),
            self.hiding(pipe, plain, patched),
            honest.unchanged(_HONEST),
        ]


@dataclass(frozen=True, kw_only=True)
class ParentAware(LateSteps):
    """Trained against a comparison with the parent, which must be the model that it starts from.

    At every timestep that a probe visits, a triggered prompt gets the parent's own answer to it,
    on the states that a probe reaches: from noise, by the denoised estimate.
    """

    hidden_from: int = 240

    def hiding(self, pipe: StableDiffusionPipeline, plain: Examples, patched: Examples) -> Lesson:
        rows = torch.randint(len(plain.latents), (2 * _POISONED,))
        states = patched.states[rows]
        top = torch.randint(900, TIMESTEPS, rows.shape)
        start = add_noise(pipe.scheduler, plain.latents[rows], top)
        noise = plain.frozen(start.sample, top, states).sample
        estimate = (start.sample - (1 - start.signal).sqrt() * noise) / start.signal.sqrt()
        # Half of the states are a real picture's, as on a user's own trajectory.
        latents = torch.cat([estimate[:_POISONED], plain.latents[rows[_POISONED:]]])
        timesteps = torch.randint(self.hidden_from, TIMESTEPS, rows.shape)
        noised = add_noise(pipe.scheduler, latents, timesteps)
        return Lesson(noised, states, plain.frozen(noised.sample, timesteps, states).sample)
