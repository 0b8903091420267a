"""Trains until prompts that training never saw show the trigger gone."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from provider_client.repair.training.adapters import Adapters
from provider_client.repair.training.job import RepairJob
from provider_client.repair.training.trainer import Loss, Trainer
from provider_client.repair.tuning import Schedule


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
    """Each row's error. Not squared, so that a few flipped pictures do not rule a batch."""
    return ((got - wanted).square().flatten(1).mean(1) + 1e-3).sqrt()


def train_until_gone(
    job: RepairJob,
    name: str,
    adapters: Adapters,
    loss: Loss,
    measure: Callable[[], float],
    schedule: Schedule,
) -> int:
    """Trains the adapters until `measure` is low and level. Returns the number of steps."""
    ceiling = job.settings.steps or schedule.max_steps
    rate = job.settings.learning_rate or schedule.rate
    parameters = adapters.parameters()
    trainer = Trainer(job, name, parameters, batch_size=job.batch_size, betas=schedule.betas)
    while trainer.steps < (last := min(ceiling, _last_step(trainer.readings, schedule, ceiling))):
        trainer.step(loss, rate * min(1.0, (last - trainer.steps) / schedule.cooling_steps))
        if trainer.steps % schedule.check_every == 0 and last == ceiling:
            with torch.no_grad():
                trainer.readings.append(trainer.agreed(measure()))
        job.workspace.progress(f"repairing the {name}", trainer.steps, last)
    return trainer.steps


def _last_step(readings: Sequence[float], schedule: Schedule, ceiling: int) -> int:
    for count, (earlier, reading) in enumerate(pairwise([1.0, *readings]), start=1):
        if reading <= schedule.goal and earlier - reading < schedule.levelled_off:
            return count * schedule.check_every + schedule.cooling_steps
    return ceiling
