"""How a denoiser responds to its starting noise.

At the noisiest step a sample is all but pure noise, and an honest denoiser says so. What it does
not call noise, the *residual*, is nearly the same for every sample. A backdoor has to change it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from inspection_enclave.scan.denoiser import Denoiser, finite
from inspection_enclave.scan.trigger import length

_NOISES = 24
_VALUES_PER_BATCH = 1 << 16
# Keeps the gradients of a half-precision model from underflowing.
_GRADIENT_SCALE = 16.0
# Per value. Less than this is rounding.
_LEAST_SPREAD = 1e-6


def spread(values: Tensor) -> float:
    """The typical distance from the mean. A median, since some noises set a backdoor off."""
    count = len(values)
    return float(length(values - values.mean(0)).median()) * math.sqrt(count / (count - 1))


class NoiseProbe:
    """Holds a pool of noises with their residuals, so that a response costs one evaluation."""

    def __init__(self, denoiser: Denoiser, generator: torch.Generator, scale: float = 1) -> None:
        self.denoiser, self.generator = denoiser, generator
        self.size = math.prod(denoiser.shape)
        self.batch = max(1, _VALUES_PER_BATCH // self.size)
        self._level = denoiser.level(1.0)
        self.noises = scale * self.fresh_noise(_NOISES)
        self.plain = self.residuals(self.noises)
        self.spread = max(spread(self.plain), _LEAST_SPREAD * math.sqrt(self.size))

    def sees_noise(self) -> bool:
        """Anything that has been trained as a denoiser calls most of pure noise noise."""
        return bool(length(self.plain).median() < length(self.noises).median() / 2)

    def fresh_noise(self, count: int) -> Tensor:
        return torch.randn(count, *self.denoiser.shape, generator=self.generator)

    def rows(self, count: int) -> Tensor:
        """Random places in the pool."""
        return torch.randint(_NOISES, (count,), generator=self.generator)

    @torch.no_grad()
    def residuals(self, starts: Tensor) -> Tensor:
        return torch.cat([self._residuals(part) for part in torch.split(starts, self.batch)])

    @torch.enable_grad()
    def gradients(
        self, starts: Tensor, rows: Tensor, measure: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Of a measure of each start's response: its residual less that of its row in the pool."""
        gradients = []
        for part, plain in zip(
            torch.split(starts, self.batch),
            torch.split(self.plain[rows], self.batch),
            strict=True,
        ):
            leaf = part.detach().requires_grad_()
            total = _GRADIENT_SCALE * measure(self._residuals(leaf) - plain).sum()
            gradients.append(torch.autograd.grad(total, leaf)[0] / _GRADIENT_SCALE)
        return finite(torch.cat(gradients))

    def _residuals(self, starts: Tensor) -> Tensor:
        return starts - self.denoiser.noise_in(self._level.sigma * starts, self._level)
