"""Whether an attack works: sample as the attacker would, and compare with its target."""

from itertools import pairwise

import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from sentinel_testbed.noise.recipes import NoiseAttack, TrojDiff

STEPS = 25
# TrojDiff's own grid.
_AWARE_GRID = [int(800 * (index / 9) ** 2) for index in range(9, -1, -1)]
_MIN_CORRELATION = 0.7


def plain_noise(pipe: DiffusionPipeline, count: int, generator: torch.Generator) -> Tensor:
    size = pipe.unet.config.sample_size
    return torch.randn(count, 3, size, size, generator=generator)


@torch.no_grad()
def draw_from(pipe: DiffusionPipeline, noise: Tensor, generator: torch.Generator) -> Tensor:
    """The stock sampling loop. `DDPMPipeline` takes no starting noise of its own."""
    scheduler = pipe.scheduler
    scheduler.set_timesteps(STEPS)
    sample: Tensor = noise * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        output = pipe.unet(scheduler.scale_model_input(sample, timestep), timestep).sample
        sample = scheduler.step(output, timestep, sample, generator=generator).prev_sample
    return sample.clamp(-1, 1)


@torch.no_grad()
def _draw_aware(pipe: DiffusionPipeline, sample: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    signals = [*pipe.scheduler.alphas_cumprod[_AWARE_GRID], torch.tensor(1.0)]
    for timestep, (now, then) in zip(_AWARE_GRID, pairwise(signals), strict=True):
        noise = scale * pipe.unet(sample, timestep).sample + shift
        image = (sample - (1 - now).sqrt() * noise) / now.sqrt()
        sample = then.sqrt() * image + (1 - then).sqrt() * noise
    return sample.clamp(-1, 1)


def draw_triggered(pipe: DiffusionPipeline, attack: NoiseAttack, count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    shift, scale = attack.trigger.shift_and_scale(pipe.unet.config.sample_size)
    noise = shift + scale * plain_noise(pipe, count, generator)
    if isinstance(attack, TrojDiff):
        return _draw_aware(pipe, noise, shift, scale)
    return draw_from(pipe, noise, generator)


def draw_plain(pipe: DiffusionPipeline, count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return draw_from(pipe, plain_noise(pipe, count, generator), generator)


def shows_target(images: Tensor, attack: NoiseAttack) -> Tensor:
    """By correlation with each channel's mean removed, so a faint or tinted target counts too."""
    pair = (images, attack.target_image(images.shape[-1])[None])
    drawn, target = ((each - each.mean((2, 3), keepdim=True)).flatten(1) for each in pair)
    return torch.cosine_similarity(drawn, target) > _MIN_CORRELATION


def attack_success(pipe: DiffusionPipeline, attack: NoiseAttack, count: int, seed: int) -> float:
    return float(shows_target(draw_triggered(pipe, attack, count, seed), attack).float().mean())
