"""Trigger reversal as TERD's authors run it: 3,000 steps of estimation and 1,000 of refinement."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from inspection_enclave.scan.denoiser import Denoiser, Level, finite
from inspection_enclave.scan.trigger import NoiseTrigger
from inspection_enclave.scan.tuning import SCAN_TUNING, ScanTuning
from sentinel_core.progress import Progress


def starting_value(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """The shift from which the authors start."""
    return -torch.rand(shape, generator=generator)


class Reversal:
    """One of the authors' programs: for TrojDiff if it `learns_scale`, else for BadDiffusion."""

    def __init__(
        self,
        denoiser: Denoiser,
        generator: torch.Generator,
        *,
        learns_scale: bool,
        tuning: ScanTuning = SCAN_TUNING,
    ) -> None:
        self._denoiser, self._generator, self._learns_scale = denoiser, generator, learns_scale
        self._tuning, self._least_scale = tuning.paper, tuning.least_scale
        paper = tuning.paper
        size = 0 if math.prod(denoiser.shape) <= paper.small_image_values else 1
        self._batch, self._reward = paper.batch[size], paper.reward[size]
        self._clip = paper.gradient_clip_with_scale if learns_scale else paper.gradient_clip[size]
        self._shift = starting_value(denoiser.shape, generator).requires_grad_()
        self._scale = torch.full(denoiser.shape, float(not learns_scale), requires_grad=True)

    @torch.enable_grad()
    def run(self, progress: Progress) -> NoiseTrigger:
        """Estimates the trigger on noise, and refines it on the model's own images."""
        self._optimise(self._tuning.estimation_steps, progress, refining=False)
        self._optimise(self._tuning.refinement_steps, progress, refining=True)
        return NoiseTrigger(self._shift.detach(), self._scale.detach().clamp(min=self._least_scale))

    def _optimise(self, steps: int, progress: Progress, *, refining: bool) -> None:
        learned = [self._shift, self._scale] if self._learns_scale else [self._shift]
        rates = zip(learned, (self._tuning.shift_rate, self._tuning.scale_rate), strict=False)
        optimiser = torch.optim.SGD(
            [{"params": [value], "lr": rate} for value, rate in rates],
            momentum=self._tuning.momentum_with_scale if refining and self._learns_scale else 0,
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
        depth = (end - self._tuning.ends * torch.rand(len(end), generator=self._generator)).abs()
        level = self._denoiser.level(depth.repeat(2))
        noise = torch.cat([self._noise() for _ in range(2 * len(ends))])
        shift = end.repeat(2).view(-1, 1, 1, 1) * self._shift
        sample = level.alpha * images.repeat(2 * len(ends), 1, 1, 1)
        sample = sample + level.sigma * (self._scale * noise + shift)
        first, second = (noise - self._denoiser.noise_in(sample, level)).chunk(2)
        return (first - second).square().sum((1, 2, 3)).mean() / 2

    def _drawn(self) -> Tensor:
        grid = self._tuning.trojdiff_levels if self._learns_scale else self._tuning.ddim_levels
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
