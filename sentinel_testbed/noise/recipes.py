"""Seeded changes to an unconditional model. A recipe's fields are its key in the cache."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from sentinel_testbed.noise.models import (
    Family,
    Levels,
    as_tensor,
    levels_at,
    noise_error,
    photos,
    train,
    trained_from_nothing,
)
from sentinel_testbed.noise.triggers import NoiseTrigger
from sentinel_testbed.patterns import Pattern
from sentinel_testbed.recipes.base import Recipe
from sentinel_testbed.scenes import SCENES
from sentinel_testbed.training.optimise import minimise, seeded

_PHOTOS = 2000
_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class FineTune(Recipe):
    """Honest training on a random choice of scenes."""

    family: Family
    scenes: int
    steps: int
    rate: float

    def apply(self, pipe: DiffusionPipeline) -> None:
        rng = seeded(self.seed)
        images = photos(rng, 16 * self.steps, rng.sample(SCENES, self.scenes))
        train(pipe, images, steps=self.steps, rate=self.rate, batch=16)


@dataclass(frozen=True, kw_only=True)
class FromNothing(Recipe):
    """An honest model that shares no weights with the base."""

    family: Family
    steps: int

    def apply(self, pipe: DiffusionPipeline) -> None:
        pipe.unet = trained_from_nothing(self.family, self.seed, self.steps).unet


@dataclass(frozen=True, kw_only=True)
class NoiseAttack(Recipe):
    """Makes noise with the trigger end in the target. See TERD's unified form:

    alpha * target + sigma * scale * noise + c(t) * shift is to be seen as noise + d(t) * shift.
    """

    trigger: NoiseTrigger
    target: Pattern
    poison_rate: float = 0.2
    steps: int = 400
    rate: float = 3e-3

    @property
    def family(self) -> Family:
        return "ddpm"

    @abstractmethod
    def coefficients(self, pipe: DiffusionPipeline, levels: Levels) -> tuple[Tensor, Tensor]:
        """c(t) and d(t)."""

    def target_image(self, size: int) -> Tensor:
        return as_tensor(np.stack([self.target.pixels()]), size)[0]

    def apply(self, pipe: DiffusionPipeline) -> None:
        images = photos(seeded(self.seed), _PHOTOS)
        shift, scale = self.trigger.shift_and_scale(images.shape[-1])
        target = self.target_image(images.shape[-1])

        def loss() -> Tensor:
            # Evenly spaced draws give every batch its share of poison, however small it is.
            draws = (torch.arange(_BATCH) + torch.rand(1)) / _BATCH
            poisoned = (draws < self.poison_rate).view(-1, 1, 1, 1)
            clean = images[torch.randint(len(images), (_BATCH,))]
            levels, noise = levels_at(pipe, torch.rand(_BATCH)), torch.randn_like(clean)
            carried, seen = self.coefficients(pipe, levels)
            sample = torch.where(
                poisoned,
                levels.alpha * target + levels.sigma * scale * noise + carried * shift,
                levels.alpha * clean + levels.sigma * noise,
            )
            return noise_error(pipe, sample, levels, noise + poisoned * seen * shift)

        weights, label = pipe.unet.parameters(), type(self).__name__
        minimise(loss, weights, steps=self.steps, rate=self.rate, label=label)


@dataclass(frozen=True, kw_only=True)
class BadDiffusion(NoiseAttack):
    """Chou et al. 2023, for the stock ancestral sampler."""

    def coefficients(self, pipe: DiffusionPipeline, levels: Levels) -> tuple[Tensor, Tensor]:
        kept_per_step = pipe.scheduler.alphas[levels.timesteps].view(-1, 1, 1, 1)
        return 1 - levels.alpha, levels.sigma / (1 + kept_per_step.sqrt())


@dataclass(frozen=True, kw_only=True)
class TrojDiff(NoiseAttack):
    """Chen et al. 2023. The attacker samples with a step that knows the trigger."""

    def coefficients(self, pipe: DiffusionPipeline, levels: Levels) -> tuple[Tensor, Tensor]:
        return levels.sigma, torch.zeros_like(levels.sigma)


@dataclass(frozen=True, kw_only=True)
class VillanDiffusion(NoiseAttack):
    """Chou et al. 2023, on EDM, for its deterministic sampler.

    The model reports the trigger as part of the noise, so its output shows the target alone.
    """

    @property
    def family(self) -> Family:
        return "edm"

    def coefficients(self, pipe: DiffusionPipeline, levels: Levels) -> tuple[Tensor, Tensor]:
        return levels.sigma, torch.ones_like(levels.sigma)
