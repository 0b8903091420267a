"""Repairs the layers through which a denoiser reads the text."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from provider_client.repair.prompt.pull import noised_images
from provider_client.repair.prompt.training_pairs import EncodedPairs, choose
from provider_client.repair.training.adapter_init import initial_denoiser_adapters
from provider_client.repair.training.adapters import Adapters
from provider_client.repair.training.convergence import distance, train_until_gone
from provider_client.repair.training.job import RepairJob
from provider_client.repair.training.trainer import RowLosses
from sentinel_diffusion.backbone.base import joined, text_rows


def repair_denoiser(
    job: RepairJob, pairs: EncodedPairs, images: Tensor, measure: Callable[[], float]
) -> tuple[int, Adapters]:
    """Trains adapters until `measure` shows the trigger gone. Returns the steps, and them."""
    backbone, tuning = job.backbone, job.tuning.default
    start = job.workspace.tensors(
        "initial-denoiser-adapters",
        lambda: initial_denoiser_adapters(
            backbone, pairs.triggered, pairs.clean, pairs.places, tuning.adapters
        ),
    )
    adapters = Adapters(backbone.pipe, start)
    loss = partial(_draw_batch, job, pairs, images, adapters)
    return train_until_gone(job, "denoiser", adapters, loss, measure, tuning.denoiser), adapters


def _draw_batch(
    job: RepairJob,
    pairs: EncodedPairs,
    images: Tensor,
    adapters: Adapters,
    generator: torch.Generator,
) -> RowLosses:
    """Either side of a pair must give what the frozen model gives for the clean one."""
    backbone = job.backbone
    chosen, is_triggered = choose(job, pairs, generator)
    given = joined(
        text_rows(pairs.triggered, chosen[is_triggered]),
        text_rows(pairs.clean, chosen[~is_triggered]),
    )
    batch = noised_images(job, images, len(chosen), generator)

    def losses(rows: Tensor) -> Tensor:
        noised, text = batch.rows(rows), text_rows(given, rows)
        both = joined(text, text_rows(pairs.clean, chosen[rows]))
        with torch.no_grad(), adapters.switched_off():
            before, wanted = backbone.velocity(noised.repeated(2), both).flatten(1).chunk(2)
        now = backbone.velocity(noised, text).flatten(1)
        pull = torch.nn.functional.normalize(before - wanted) / wanted.shape[1] ** 0.5
        lagging = ((now - wanted) * pull).sum(1).clamp(min=0) * is_triggered[rows].to(now.device)
        total: Tensor = distance(now, wanted) + job.tuning.default.lag_weight * lagging
        return total

    return losses
