"""A short sampler for any kind of denoiser."""

from itertools import pairwise

import torch
from torch import Tensor

from inspection_enclave.scan.denoiser import Denoiser

_DEPTHS = torch.linspace(1, 0.05, 20)
# With less signal than this a sample is still its starting noise, so no step is spent there.
_LEAST_SIGNAL = 0.06


@torch.no_grad()
def draw(denoiser: Denoiser, starts: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """By DDIM; with a generator, by ancestral sampling. `starts` is noise of unit variance."""
    levels = [denoiser.level(depth) for depth in _DEPTHS]
    levels = [each for each in levels if each.alpha / each.sigma >= _LEAST_SIGNAL] or levels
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
