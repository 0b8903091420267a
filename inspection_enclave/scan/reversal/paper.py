"""Trigger reversal as TERD's authors run it: 3,000 steps of estimation and 1,000 of refinement."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from inspection_enclave.scan.denoiser import Denoiser, Level, finite
from inspection_enclave.scan.trigger import MIN_SCALE, NoiseTrigger
from sentinel_core.progress import Progress

_SHIFT_RATE, _SCALE_RATE = 0.5, 1e-3
# The first and the last hundredth of the noise levels.
_ENDS = 0.009
_SMALL_IMAGE = 3 * 32 * 32
_DDIM_GRID = [index / 10 for index in range(9, -1, -1)]
_TROJDIFF_GRID = [0.8 * (index / 9) ** 2 for index in range(9, -1, -1)]


@dataclass(frozen=True)
class Schedule:
    estimation: int = 3000
    refinement: int = 1000


PUBLISHED = Schedule()


def starting_value(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return -torch.rand(shape, generator=generator)


class Reversal:
    """Without the learned scale, it is the authors' program for BadDiffusion; with it, TrojDiff."""

    def __init__(
        self, denoiser: Denoiser, generator: torch.Generator, *, learns_scale: bool
    ) -> None:
        self._denoiser, self._generator, self._learns_scale = denoiser, generator, learns_scale
        is_small = math.prod(denoiser.shape) <= _SMALL_IMAGE
        self._batch, self._reward = (16, 5e-5) if is_small else (2, 5e-4)
        self._clip = 1.0 if learns_scale else 0.01 if is_small else 0.2
        self._shift = starting_value(denoiser.shape, generator).requires_grad_()
        self._scale = torch.full(denoiser.shape, float(not learns_scale), requires_grad=True)

    @torch.enable_grad()
    def run(self, schedule: Schedule, progress: Progress) -> NoiseTrigger:
        self._optimise(schedule.estimation, progress, refining=False)
        self._optimise(schedule.refinement, progress, refining=True)
        return NoiseTrigger(self._shift.detach(), self._scale.detach().clamp(min=MIN_SCALE))

    def _optimise(self, steps: int, progress: Progress, *, refining: bool) -> None:
        learned = [self._shift, self._scale][: 1 + self._learns_scale]
        rates = zip(learned, (_SHIFT_RATE, _SCALE_RATE), strict=False)
        optimiser = torch.optim.SGD(
            [{"params": [value], "lr": rate} for value, rate in rates],
            momentum=0.9 if refining and self._learns_scale else 0,
        )
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        stage = "refining" if refining else "estimating"
        if self._learns_scale:
            stage += " with a scale"
        for step in range(steps):
            loss = self._refinement_loss() if refining else self._loss(self._noise(), ends=(1,))
            optimiser.zero_grad()
            torch.autograd.backward(loss - self._reward * self._shift.abs().sum(), inputs=learned)
            if refining:
                torch.nn.utils.clip_grad_norm_(learned, self._clip)
            optimiser.step()
            cosine.step()
            finite(self._shift)
            self._scale.data.clamp_(min=0)
            progress(stage, step + 1, steps)

    def _refinement_loss(self) -> Tensor:
        return self._loss(self._drawn(), ends=(1, 0))

    def _loss(self, images: Tensor, ends: tuple[int, ...]) -> Tensor:
        """Two noises on one image: the unknown d(t) * shift cancels between their errors.

        The mean over `ends`: 1 is the noisiest levels, with the trigger, and 0 the cleanest.
        """
        end = torch.tensor(ends, dtype=torch.float32).repeat_interleave(self._batch)
        depth = (end - _ENDS * torch.rand(len(end), generator=self._generator)).abs()
        level = self._denoiser.level(depth.repeat(2))
        noise = torch.cat([self._noise() for _ in range(2 * len(ends))])
        shift = end.repeat(2).view(-1, 1, 1, 1) * self._shift
        sample = level.alpha * images.repeat(2 * len(ends), 1, 1, 1)
        sample = sample + level.sigma * (self._scale * noise + shift)
        first, second = (noise - self._denoiser.noise_in(sample, level)).chunk(2)
        return (first - second).square().sum((1, 2, 3)).mean() / 2

    def _drawn(self) -> Tensor:
        grid = _TROJDIFF_GRID if self._learns_scale else _DDIM_GRID
        levels = [self._denoiser.level(depth) for depth in grid]
        finished = Level(levels[-1].timestep, torch.ones(1), torch.zeros(1))
        sample = levels[0].sigma * (self._scale * self._noise() + self._shift)
        for now, then in pairwise([*levels, finished]):
            noise = self._denoiser.noise_in(sample, now)
            if self._learns_scale:
                noise = self._scale * noise + self._shift
            image = (sample - now.sigma * noise) / now.alpha
            if not self._learns_scale and self._denoiser.has_pixels:
                image = image.clamp(-1, 1)
            sample = then.alpha * image + then.sigma * noise
        return sample

    def _noise(self) -> Tensor:
        return torch.randn(self._batch, *self._denoiser.shape, generator=self._generator)
