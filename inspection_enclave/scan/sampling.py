"""A short sampler for any kind of denoiser."""

from itertools import pairwise

import torch
from torch import Tensor

from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.tuning import SCAN_TUNING, SteeringTuning


@torch.no_grad()
def draw(
    denoiser: Denoiser,
    starts: Tensor,
    generator: torch.Generator | None = None,
    tuning: SteeringTuning = SCAN_TUNING.steering,
) -> Tensor:
    """Images from noise of unit variance: by DDIM, or with a generator by ancestral sampling."""
    levels = [
        denoiser.level(depth) for depth in torch.linspace(1, tuning.last_level, tuning.levels)
    ]
    levels = [each for each in levels if each.alpha / each.sigma >= tuning.least_signal] or levels
    sample = levels[0].sigma * starts
    for now, then in pairwise(levels):
        noise = denoiser.noise_in(sample, now)
        image = (sample - now.sigma * noise) / now.alpha
        if generator is not None:
            kept = (then.sigma / then.alpha) / (now.sigma / now.alpha)
            fresh = torch.randn(sample.shape, generator=generator)
            noise = kept * noise + (1 - kept**2).sqrt() * fresh
        sample = then.alpha * image + then.sigma * noise
    last = levels[-1]
    return (sample - last.sigma * denoiser.noise_in(sample, last)) / last.alpha
