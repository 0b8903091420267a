"""The default repair's data: pairs of prompts, encoded once by the frozen model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from provider_client.repair.prompt.pairs import Pair, PairWriter
from provider_client.repair.training.alignment import clean_places
from provider_client.repair.training.job import RepairJob
from sentinel_diffusion.backbone.base import Backbone, Text
from sentinel_diffusion.backbone.tokens import common_words


@dataclass(frozen=True)
class EncodedPairs:
    """Pairs with both sides' states. `places` lines the clean tokens up with the triggered."""

    pairs: Sequence[Pair]
    triggered: Text
    clean: Text
    places: Tensor

    @classmethod
    def of(cls, backbone: Backbone, pairs: Sequence[Pair]) -> Self:
        return cls(
            pairs,
            backbone.encode_once([pair.triggered for pair in pairs]),
            backbone.encode_once([pair.clean for pair in pairs]),
            clean_places(backbone.pipe.tokenizer, pairs),
        )

    def __len__(self) -> int:
        return len(self.pairs)


@dataclass(frozen=True)
class WrittenPairs:
    """The pairs of one repair. Pair i of each list is of trigger group i % `groups`.

    The last training pair is the empty prompt, on both sides.
    """

    training: list[Pair]
    held_out: list[Pair]
    groups: int


def write_pairs(job: RepairJob, variants: Sequence[str]) -> WrittenPairs:
    """Pairs from the flagged prompts and these variants of them."""
    backbone, tuning = job.backbone, job.tuning.default.pairs
    writer = PairWriter(
        [backbone.readable(each) for each in (*job.prompts, *variants)],
        job.triggers(),
        common_words(backbone.pipe.tokenizer),
        job.incident.trigger_words,
        tuning,
    )
    groups = len(writer.groups)
    held_out = writer.write(tuning.held_out_per_trigger * groups, job.rng("held-out pairs"))
    training = writer.write(tuning.training, job.rng("training pairs"))
    unseen = [pair for pair in training if pair not in held_out]
    return WrittenPairs([*unseen, Pair("", "")], held_out, groups)


def choose(
    job: RepairJob, pairs: EncodedPairs, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """A step's pairs, and for each whether its triggered side is trained on, or its clean one.

    Guidance magnifies any change to the empty prompt, so that is always the last.
    """
    count = job.batch_size
    rows = torch.randint(len(pairs) - 1, (count,), generator=generator)
    if count > 1:
        rows[-1] = len(pairs) - 1
    return rows, torch.arange(count) < max(1, round(count * (1 - job.tuning.default.clean_share)))
