"""Repairs a backdoored text encoder.

No change to the denoiser could do it where what the prompt asked for never reaches the denoiser.
"""

from typing import Any

import torch
from torch import Tensor, nn

from provider_client.repair.prompt.pull import Pull
from provider_client.repair.prompt.training_pairs import EncodedPairs, choose
from provider_client.repair.training.adapter_init import initial_encoder_adapters
from provider_client.repair.training.adapters import DOWN, Adapters
from provider_client.repair.training.alignment import clip_part
from provider_client.repair.training.convergence import distance, share_left, train_until_gone
from provider_client.repair.training.job import RepairJob
from provider_client.repair.training.trainer import RowLosses
from sentinel_core.errors import InputError
from sentinel_diffusion.backbone.base import Text, text_rows


def restore_encoders(job: RepairJob, pull: Pull) -> bool:
    """Gives the encoders their parent's weights, if that ends the trigger and changes little else.

    It erases the backdoor itself, where training only closes the way in. Says whether it did.
    """
    if job.as_lora or not job.incident.load_parent:
        return False
    backbone, tuning = job.backbone, job.tuning.default
    changed = _changed_weights(backbone.pipe, job.incident.load_parent())
    if not changed:
        return False

    def helps() -> bool:
        restored = EncodedPairs.of(backbone, pull.pairs.pairs)
        return (
            pull.left(restored.triggered) <= tuning.restored_pull
            and pull.drift(restored.clean) <= tuning.restored_drift
            and _keeps_declared_words(job, declared)
        )

    declared = _declared_states(job)
    _swap(changed)
    if not (is_restored := job.workspace.value("restored", bool, helps)):
        _swap(changed)
    return is_restored


def _changed_weights(pipe: Any, parent: Any) -> list[tuple[Tensor, Tensor]]:
    """Each weight of the text encoders that differs from the parent's, with a copy of that."""
    changed = []
    for name, encoder in pipe.components.items():
        other = parent.components.get(name)
        if name.startswith("text_encoder") and isinstance(other, nn.Module) and encoder:
            theirs = dict(other.named_parameters())
            for key, own in encoder.named_parameters():
                if key in theirs and theirs[key].shape == own.shape:
                    original = theirs[key].detach().to("cpu", own.dtype, copy=True)
                    if not torch.equal(own.cpu(), original):
                        changed.append((own, original))
    return changed


@torch.no_grad()
def _swap(weights: list[tuple[Tensor, Tensor]]) -> None:
    for own, other in weights:
        kept = own.to("cpu", copy=True)
        own.copy_(other)
        other.copy_(kept)


def _declared_states(job: RepairJob) -> Tensor:
    """A row for the empty prompt, and one for each declared word."""
    text = job.backbone.encode_once(["", *job.incident.trigger_words])
    return torch.cat([each.flatten(1).float() for each in text.values()], dim=1)


def _keeps_declared_words(job: RepairJob, before: Tensor) -> bool:
    change = (_declared_states(job) - before)[1:].square().sum(1)
    effect = (before[1:] - before[0]).square().sum(1)
    return bool((change <= job.tuning.default.restored_drift * effect).all())


def has_collapsed(job: RepairJob, pairs: EncodedPairs, groups: int) -> bool:
    """Whether a trigger's prompts vary far less at the encoder's output than they do without it."""
    backbone, tuning = job.backbone, job.tuning.default
    for part in backbone.CLIP_PARTS:
        triggered, clean = (
            clip_part(backbone, text, part)[:, -1].float()
            for text in (pairs.triggered, pairs.clean)
        )
        for first in range(groups):
            usual = clean[first::groups].var(0)
            ratios = (triggered[first::groups].var(0) / usual)[usual > 0]
            if len(ratios) and ratios.quantile(tuning.share_of_features) < tuning.collapsed:
                return True
    return False


def train_encoders(
    job: RepairJob, pairs: EncodedPairs, held_out: EncodedPairs, groups: int
) -> tuple[int, Adapters]:
    """Trains the encoders to give both sides of a pair the clean side's states, token by token."""
    backbone, tuning = job.backbone, job.tuning.default
    sides = [each.triggered for each in pairs.pairs], [each.clean for each in pairs.pairs]
    start = job.workspace.tensors(
        "initial-encoder-adapters",
        lambda: initial_encoder_adapters(backbone, *sides, tuning.adapters),
    )
    if job.as_lora and not all(key.endswith(f"_proj{DOWN}") for key in start if DOWN in key):
        raise InputError(
            "the backdoor is in a text encoder for which diffusers loads no LoRA; repair the "
            "whole model"
        )
    adapters = Adapters(backbone.pipe, start)

    def flat(text: Text, order: Tensor | None = None) -> Tensor:
        parts = [clip_part(backbone, text, name, order).flatten(1) for name in backbone.CLIP_PARTS]
        return torch.cat(parts, dim=1).to(backbone.device, torch.float32)

    def draw_batch(generator: torch.Generator) -> RowLosses:
        chosen, is_triggered = choose(job, pairs, generator)
        in_place = torch.arange(pairs.places.shape[1])
        order = torch.where(is_triggered[:, None], pairs.places[chosen], in_place)

        def losses(rows: Tensor) -> Tensor:
            prompts = [sides[0 if is_triggered[row] else 1][chosen[row]] for row in rows]
            wanted = flat(text_rows(pairs.clean, chosen[rows]), order[rows])
            return distance(flat(backbone.encode(prompts)), wanted)

        return losses

    before, aligned = flat(held_out.triggered), flat(held_out.clean, held_out.places)

    def measure() -> float:
        now = backbone.encode([each.triggered for each in held_out.pairs])
        return share_left(flat(now), before, aligned, groups)

    steps = train_until_gone(job, "text encoder", adapters, draw_batch, measure, tuning.encoder)
    return steps, adapters
