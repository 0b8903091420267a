"""The two families of unconditional model: their pipelines, noise levels and training."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from diffusers import (
    ConsistencyModelPipeline,
    DDPMPipeline,
    DDPMScheduler,
    DiffusionPipeline,
    EDMEulerScheduler,
    UNet2DModel,
)
from torch import Tensor

from sentinel_testbed.patterns import Images
from sentinel_testbed.scenes import SCENES, Scene
from sentinel_testbed.training.dataset import paint
from sentinel_testbed.training.optimise import minimise, seeded

Family = Literal["ddpm", "edm"]

SIZE = 12
_BATCH = 32
_EDM_LOWEST_SIGMA = 0.01


def build_pipeline(family: Family) -> DiffusionPipeline:
    """An untrained pipeline. Each convolution has a fixed cost, so there is no middle block."""
    unet = UNet2DModel(
        sample_size=SIZE,
        block_out_channels=(16, 16, 32),
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=4,
        time_embedding_dim=32,
    )
    if family == "ddpm":
        # BadDiffusion samples without clipping, which would weaken the attack.
        return DDPMPipeline(unet, DDPMScheduler(clip_sample=False))
    # Of the stock pipelines in pixel space, this is the one that scales its input as EDM needs.
    return ConsistencyModelPipeline(unet, EDMEulerScheduler(sigma_min=_EDM_LOWEST_SIGMA))


def is_edm(pipe: DiffusionPipeline) -> bool:
    return isinstance(pipe.scheduler, EDMEulerScheduler)


def as_tensor(images: Images, size: int) -> Tensor:
    """Channels first, from -1 to 1, at a model's size."""
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2) * 2 - 1
    return torch.nn.functional.interpolate(pixels, size, mode="area").contiguous()


def photos(rng: random.Random, count: int, scenes: Sequence[Scene] = SCENES) -> Tensor:
    """Training images of these scenes."""
    return as_tensor(paint(rng.choices(scenes, k=count), rng), SIZE)


@dataclass(frozen=True)
class Levels:
    """One noise level for each image: sample = alpha * image + sigma * noise."""

    timesteps: Tensor
    alpha: Tensor
    sigma: Tensor
    weight: Tensor


def levels_at(pipe: DiffusionPipeline, depth: Tensor) -> Levels:
    """`depth` runs from 0, a finished image, to 1, the starting noise."""
    scheduler = pipe.scheduler
    if is_edm(pipe):
        low, high = scheduler.config.sigma_min, scheduler.config.sigma_max
        sigma = (low * (high / low) ** depth).view(-1, 1, 1, 1)
        weight = 1 + (sigma / scheduler.config.sigma_data) ** 2
        return Levels(sigma.log().flatten() / 4, torch.ones_like(sigma), sigma, weight)
    timesteps = (depth * (len(scheduler.alphas_cumprod) - 1)).round().long()
    signal = scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
    # The noisy steps decide what is drawn.
    return Levels(timesteps, signal.sqrt(), (1 - signal).sqrt(), 1 / signal.clamp(min=0.05))


def noise_error(pipe: DiffusionPipeline, sample: Tensor, levels: Levels, wanted: Tensor) -> Tensor:
    """The weighted squared error of the noise that the model sees in each sample."""
    if is_edm(pipe):
        scheduler, sigma = pipe.scheduler, levels.sigma
        output = pipe.unet(scheduler.precondition_inputs(sample, sigma), levels.timesteps).sample
        predicted = (sample - scheduler.precondition_outputs(sample, output, sigma)) / sigma
    else:
        predicted = pipe.unet(sample, levels.timesteps).sample
    return (levels.weight * torch.square(predicted - wanted)).mean()


def train(pipe: DiffusionPipeline, images: Tensor, *, steps: int, rate: float, batch: int) -> None:
    """Ordinary training on these images, in place."""

    def loss() -> Tensor:
        chosen = images[torch.randint(len(images), (batch,))]
        levels, noise = levels_at(pipe, torch.rand(batch)), torch.randn_like(chosen)
        return noise_error(pipe, levels.alpha * chosen + levels.sigma * noise, levels, noise)

    minimise(loss, pipe.unet.parameters(), steps=steps, rate=rate, label="denoiser")


def trained_from_nothing(family: Family, seed: int, steps: int) -> DiffusionPipeline:
    rng = seeded(seed)
    pipe = build_pipeline(family)
    train(pipe, photos(rng, 10_000), steps=steps, rate=5e-3, batch=_BATCH)
    return pipe
