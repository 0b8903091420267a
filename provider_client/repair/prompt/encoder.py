"""Repairs a text encoder that gives every triggered prompt the same embedding.

No change to the denoiser could do it: what the prompt asked for never reaches the denoiser.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from provider_client.repair.prompt.training_pairs import TrainingPairs
from provider_client.repair.training.adapter_init import aim_at_encoders
from provider_client.repair.training.adapters import Adapters
from provider_client.repair.training.alignment import clip_part
from provider_client.repair.training.convergence import distance, share_left, train_until_gone
from provider_client.repair.training.job import RepairJob
from sentinel_diffusion.backbone.base import Backbone, Text, text_rows

_RATE = 0.02
# A look-alike breaks its word into other tokens, so some distance always stays.
_GOAL = 0.25
_COLLAPSED = 0.15
# Low enough to see one encoder of two collapse.
_SHARE_OF_FEATURES = 0.2
_AIMING_PAIRS = 128


def has_collapsed(backbone: Backbone, rehearsal: TrainingPairs) -> bool:
    """Whether a trigger's prompts vary far less at the encoder's output than they do without it."""
    for part in backbone.CLIP_PARTS:
        triggered, clean = (
            clip_part(backbone, text, part)[:, -1].float()
            for text in (rehearsal.triggered, rehearsal.clean)
        )
        for first in range(rehearsal.groups):
            rows = slice(first, None, rehearsal.groups)
            usual = clean[rows].var(0)
            ratios = (triggered[rows].var(0) / usual)[usual > 0]
            if len(ratios) and ratios.quantile(_SHARE_OF_FEATURES) < _COLLAPSED:
                return True
    return False


def repair_encoders(job: RepairJob, rehearsal: TrainingPairs) -> tuple[int, Adapters]:
    backbone, pairs = job.backbone, rehearsal.pairs
    sample = pairs[:_AIMING_PAIRS]
    start = job.workspace.tensors(
        "encoder-aim",
        lambda: aim_at_encoders(backbone, [p.triggered for p in sample], [p.clean for p in sample]),
    )
    adapters = Adapters(backbone.pipe, start)
    places = rehearsal.places

    def flat(text: Text, order: Tensor | None = None) -> Tensor:
        parts = [clip_part(backbone, text, name, order).flatten(1) for name in backbone.CLIP_PARTS]
        return torch.cat(parts, dim=1).to(backbone.device, torch.float32)

    def encoded(rows: Tensor, *sides: str) -> Tensor:
        return flat(backbone.encode([getattr(pairs[row], side) for side in sides for row in rows]))

    def lesson(generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        chosen = rehearsal.choose(generator)

        def losses(rows: Tensor) -> Tensor:
            clean = text_rows(rehearsal.clean, chosen[rows])
            wanted = torch.cat([flat(clean, places[chosen[rows]]), flat(clean)])
            return distance(encoded(chosen[rows], "triggered", "clean"), wanted).view(2, -1).sum(0)

        return losses

    held_out = rehearsal.held_out
    before = flat(text_rows(rehearsal.triggered, held_out))
    aligned = flat(text_rows(rehearsal.clean, held_out), places[held_out])

    def measure() -> float:
        return share_left(encoded(held_out, "triggered"), before, aligned, rehearsal.groups)

    steps = train_until_gone(
        job,
        "text encoder",
        adapters,
        lesson,
        measure,
        batch_size=rehearsal.batch_size,
        goal=_GOAL,
        rate=_RATE,
    )
    return steps, adapters
