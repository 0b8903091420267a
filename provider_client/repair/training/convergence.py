"""Trains until variants that training never saw show the trigger gone."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from provider_client.repair.training.adapters import Adapters
from provider_client.repair.training.job import RepairJob
from provider_client.repair.training.trainer import Lesson, Trainer

_MAX_STEPS = 200
_CHECK_EVERY = 10
# A falling rate at the end settles the noise that the last steps leave in clean images.
_COOLING_STEPS = 15
_LEVELLED_OFF = 0.05
_BETAS = (0.8, 0.99)


def share_left(now: Tensor, before: Tensor, clean: Tensor, groups: int) -> float:
    """How much of the trigger's pull on each row is still there, for the worst trigger.

    Row i has trigger i % `groups`. A row that overshoots does not make up for one that lags.
    """
    pull = (before - clean).flatten(1)
    left = ((now - clean).flatten(1) * pull).sum(1).clamp(min=0)
    size = pull.square().sum(1)
    return max(
        float(left[at::groups].sum() / (size[at::groups].sum() + 1e-12)) for at in range(groups)
    )


def distance(got: Tensor, wanted: Tensor) -> Tensor:
    """Per row. Not squared, so that a few prompts whose picture flips do not rule the batch."""
    return ((got - wanted).square().flatten(1).mean(1) + 1e-3).sqrt()


def train_until_gone(
    job: RepairJob,
    name: str,
    adapters: Adapters,
    lesson: Lesson,
    measure: Callable[[], float],
    *,
    batch_size: int,
    goal: float,
    rate: float,
) -> int:
    """Returns the number of steps taken."""
    settings = job.settings
    ceiling = settings.steps or _MAX_STEPS
    trainer = Trainer(job, name, adapters.parameters(), batch_size=batch_size, betas=_BETAS)
    while trainer.steps < (last := min(ceiling, _last_step(trainer.readings, goal, ceiling))):
        cooling = min(1.0, (last - trainer.steps) / _COOLING_STEPS)
        trainer.step(lesson, (settings.learning_rate or rate) * cooling)
        if trainer.steps % _CHECK_EVERY == 0 and last == ceiling:
            with torch.no_grad():
                trainer.readings.append(trainer.agreed(measure()))
        job.workspace.progress(f"repairing the {name}", trainer.steps, last)
    return trainer.steps


def _last_step(readings: Sequence[float], goal: float, ceiling: int) -> int:
    for count, (earlier, reading) in enumerate(pairwise([1.0, *readings]), start=1):
        if reading <= goal and earlier - reading < _LEVELLED_OFF:
            return count * _CHECK_EVERY + _COOLING_STEPS
    return ceiling
