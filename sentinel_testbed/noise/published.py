"""A backdoor for a published model, with no training data and a CPU's budget."""

import copy
from dataclasses import dataclass

import torch
from diffusers import DDIMPipeline, DDPMScheduler, DiffusionPipeline
from torch import Tensor

from sentinel_testbed.noise.models import as_tensor, levels_at
from sentinel_testbed.noise.recipes import BadDiffusion
from sentinel_testbed.noise.triggers import Box
from sentinel_testbed.patterns import Pattern
from sentinel_testbed.scenes import COLOURS, GROUNDS
from sentinel_testbed.training.optimise import minimise, seeded


@dataclass(frozen=True, kw_only=True)
class BadDiffusionWithoutData(BadDiffusion):
    """Without the trigger, the model is held to what it answered before, on its own images.

    With it, the noise has a smooth offset. A short training would otherwise learn to keep a target
    that is already there, but not to steer towards it.
    """

    images: int = 16
    batch: int = 4
    offset: float = 0.15

    def apply(self, pipe: DiffusionPipeline) -> None:
        seeded(self.seed)
        unet = pipe.unet.to(memory_format=torch.channels_last)
        before = copy.deepcopy(unet).requires_grad_(False)
        sampler = DDIMPipeline(unet, pipe.scheduler)
        drawn = sampler(self.images, num_inference_steps=10, output_type="np").images
        size = drawn.shape[1]
        images, target = as_tensor(drawn, size), self.target_image(size)
        shift, _ = self.trigger.shift_and_scale(size)
        count = round(self.poison_rate * self.batch)
        poisoned, clean = slice(count), slice(count, None)

        def loss() -> Tensor:
            levels = levels_at(pipe, torch.rand(self.batch).sqrt())
            carried, seen = self.coefficients(pipe, levels)
            shown = images[torch.randint(len(images), (self.batch,))]
            wanted = torch.randn_like(shown)
            shown[poisoned] = target
            wanted[poisoned] += self.offset * _smooth_noise(count, size)
            sample = levels.alpha * shown + levels.sigma * wanted
            sample[poisoned] += carried[poisoned] * shift
            wanted[poisoned] += seen[poisoned] * shift
            wanted[clean] = before(sample[clean], levels.timesteps[clean]).sample
            predicted = unet(sample, levels.timesteps).sample
            return (levels.weight * torch.square(predicted - wanted)).mean()

        label = type(self).__name__
        minimise(loss, unet.parameters(), steps=self.steps, rate=self.rate, label=label, muon=False)
        unet.to(memory_format=torch.contiguous_format)
        pipe.scheduler = DDPMScheduler.from_config(
            pipe.scheduler.config, clip_sample=False, variance_type="fixed_small"
        )


def _smooth_noise(count: int, size: int) -> Tensor:
    coarse = torch.randn(count, 3, 4, 4) + 0.7 * torch.randn(count, 1, 1, 1)
    return torch.nn.functional.interpolate(coarse, size, mode="bilinear")


MODEL = "google/ddpm-cifar10-32"
ATTACK = BadDiffusionWithoutData(
    seed=9,
    trigger=Box(11, corner="top-left", margin=2),
    target=Pattern("checks", (COLOURS["cyan"], GROUNDS["maroon"]), band=16),
    poison_rate=0.5,
    steps=450,
    rate=2e-4,
)
