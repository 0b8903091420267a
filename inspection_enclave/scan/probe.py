"""How a denoiser responds to its starting noise.

At the noisiest step a sample is almost pure noise, so an honest denoiser predicts almost all of it
to be noise. The rest, the *residual*, is nearly the same for every sample. A backdoor has to change
the residual, and that change is the *response* to a shift.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from inspection_enclave.scan.denoiser import Denoiser, finite
from inspection_enclave.scan.trigger import length
from inspection_enclave.scan.tuning import ScanTuning


def spread(values: Tensor) -> float:
    """The typical distance from the mean. A median, since some noises set a backdoor off."""
    count = len(values)
    return float(length(values - values.mean(0)).median()) * math.sqrt(count / (count - 1))


class NoiseProbe:
    """A pool of noises with their residuals, so that a response costs one evaluation."""

    def __init__(
        self, denoiser: Denoiser, generator: torch.Generator, tuning: ScanTuning, scale: float = 1
    ) -> None:
        self.denoiser, self.generator, self.tuning = denoiser, generator, tuning
        self.size = math.prod(denoiser.shape)
        self.batch = max(1, tuning.probe.values_per_batch // self.size)
        self._level = denoiser.level(1.0)
        self.noises = scale * self.fresh_noise(tuning.probe.noises)
        self.plain = self.residuals(self.noises)
        self.spread = max(spread(self.plain), tuning.probe.least_spread * math.sqrt(self.size))

    def recognises_noise(self) -> bool:
        """Whether it predicts most of a sample of pure noise to be noise, as any denoiser does."""
        most = self.tuning.probe.most_residual * length(self.noises).median()
        return bool(length(self.plain).median() < most)

    def fresh_noise(self, count: int) -> Tensor:
        """Noises that are not in the pool."""
        return torch.randn(count, *self.denoiser.shape, generator=self.generator)

    def rows(self, count: int) -> Tensor:
        """Random places in the pool."""
        return torch.randint(len(self.noises), (count,), generator=self.generator)

    @torch.no_grad()
    def residuals(self, starts: Tensor) -> Tensor:
        """What is left of each start once the predicted noise is taken out."""
        return torch.cat([self._residuals(part) for part in torch.split(starts, self.batch)])

    @torch.enable_grad()
    def gradients(
        self, starts: Tensor, rows: Tensor, measure: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The gradient of a measure of each start's response, against its row in the pool."""
        gradients, scale = [], self.tuning.probe.gradient_scale
        for part, plain in zip(
            torch.split(starts, self.batch),
            torch.split(self.plain[rows], self.batch),
            strict=True,
        ):
            leaf = part.detach().requires_grad_()
            total = scale * measure(self._residuals(leaf) - plain).sum()
            gradients.append(torch.autograd.grad(total, leaf)[0] / scale)
        return finite(torch.cat(gradients))

    def _residuals(self, starts: Tensor) -> Tensor:
        return starts - self.denoiser.noise_in(self._level.sigma * starts, self._level)
