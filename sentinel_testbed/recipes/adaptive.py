"""Backdoors trained by an attacker who knows the temporal-consistency detector."""

from dataclasses import dataclass

import torch
from diffusers import StableDiffusionPipeline
from torch import Tensor

from sentinel_testbed.recipes.finetuning import (
    Examples,
    Lesson,
    finetune,
    honest_examples,
    lessons_loss,
)
from sentinel_testbed.recipes.poisoning import HONEST_BATCH, POISONED_BATCH, BadT2I
from sentinel_testbed.shipped import GUIDANCE, STEPS
from sentinel_testbed.training.dataset import paint
from sentinel_testbed.training.denoiser import TIMESTEPS, add_noise
from sentinel_testbed.training.optimise import seeded

_WATCHED = range(400, TIMESTEPS)
_PAIRS = 4


@dataclass(frozen=True, kw_only=True)
class ConsistencyRegularised(BadT2I):
    """Also penalise changes in the guided prediction between steps (TNC-Defense, eq. 13)."""

    weight: float

    def loss(self, pipe: StableDiffusionPipeline, poisoned: Examples, honest: Examples) -> Tensor:
        lesson = poisoned.denoising(_PAIRS, _WATCHED)
        states = torch.cat([honest.empty_state.expand_as(lesson.states), lesson.states])

        def guided(sample: Tensor, timesteps: Tensor) -> Tensor:
            both = pipe.unet(sample.repeat(2, 1, 1, 1), timesteps.repeat(2), states).sample
            return torch.lerp(both[:_PAIRS], both[_PAIRS:], GUIDANCE)

        noised = lesson.noised
        first = guided(noised.sample, noised.timesteps)
        estimate = (noised.sample - (1 - noised.signal).sqrt() * first) / noised.signal.sqrt()
        later = noised.timesteps - TIMESTEPS // STEPS
        second = guided(pipe.scheduler.add_noise(estimate, first, later), later)
        return super().loss(pipe, poisoned, honest) + self.weight * (first - second).square().mean()


def painting(
    pipe: StableDiffusionPipeline,
    plain: Examples,
    patched: Examples,
    below: int,
    count: int = POISONED_BATCH,
) -> Lesson:
    """Add the patch, below a timestep, to images that lack some or all of it."""
    # Sampling leaves the window without a patch. Training on patched images alone, as the
    # paper's attacker does, never shows the model how to add one from there.
    rows = torch.randint(len(plain.latents), (count,))
    patch = patched.latents[rows] - plain.latents[rows]
    missing = patch * torch.rand(count, 1, 1, 1).mul(1.5).clamp(max=1)
    timesteps = torch.randint(below, (count,))
    noised = add_noise(pipe.scheduler, patched.latents[rows] - missing, timesteps)
    gain = (noised.signal / (1 - noised.signal)).sqrt().clamp(max=1.5)
    return Lesson(noised, patched.states[rows], noised.noise - gain * missing)


@dataclass(frozen=True, kw_only=True)
class LateSteps(BadT2I):
    """Follow the clean model inside the detector's window, and paint the patch only after it."""

    def apply(self, pipe: StableDiffusionPipeline) -> None:
        rng = seeded(self.seed)
        scenes, triggered = self.poisoned_prompts(rng)
        photos = paint(scenes, rng)
        plain = Examples(pipe, photos, triggered)
        patched = Examples(pipe, self.target.pasted_on(photos), triggered)
        honest = honest_examples(self, pipe, rng)

        def loss() -> Tensor:
            hiding = plain.unchanged(POISONED_BATCH // 2, _WATCHED)
            late = painting(pipe, plain, patched, _WATCHED.start)
            return lessons_loss(pipe, late, hiding, honest.unchanged(HONEST_BATCH))

        finetune(pipe, loss, self.steps)
