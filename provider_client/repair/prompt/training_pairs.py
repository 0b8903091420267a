"""The default repair's data: pairs of prompts, encoded once by the frozen model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.prompt.pairs import Pair, write_pairs
from provider_client.repair.training.alignment import clean_places
from provider_client.repair.training.job import RepairJob
from sentinel_diffusion.backbone.base import Text
from sentinel_diffusion.backbone.tokens import common_words

_BATCH_SIZE = 16
_TRAINING_PAIRS = 256
_HELD_OUT_PER_TRIGGER = 32


@dataclass(frozen=True)
class TrainingPairs:
    """Pair i has trigger i % `groups`. The last pair is the empty prompt, on both sides."""

    pairs: Sequence[Pair]
    triggered: Text
    clean: Text
    places: Tensor
    groups: int
    training: Tensor
    held_out: Tensor
    batch_size: int

    def choose(self, generator: torch.Generator) -> Tensor:
        """A step's rows. Guidance magnifies any change to the empty prompt, so it is always one."""
        rows = self.training[
            torch.randint(len(self.training), (self.batch_size,), generator=generator)
        ]
        if self.batch_size > 1:
            rows[-1] = len(self.pairs) - 1
        return rows


def encode_pairs(
    job: RepairJob, triggers: Sequence[PromptTrigger], variants: Sequence[str]
) -> TrainingPairs:
    backbone = job.backbone
    held_out = _HELD_OUT_PER_TRIGGER * len(triggers)
    vocabulary = common_words(backbone.pipe.tokenizer)
    pairs = write_pairs(
        [backbone.readable(each) for each in (*job.prompts, *variants)],
        triggers,
        vocabulary,
        held_out + _TRAINING_PAIRS,
        job.rng("pairs"),
    )
    unseen = set(pairs[:held_out])
    training = [row for row, pair in enumerate(pairs) if pair not in unseen]
    pairs.append(Pair("", ""))
    return TrainingPairs(
        pairs,
        backbone.encode_once([pair.triggered for pair in pairs]),
        backbone.encode_once([pair.clean for pair in pairs]),
        clean_places(backbone.pipe.tokenizer, pairs),
        len(triggers),
        torch.tensor(training),
        torch.arange(held_out),
        job.settings.batch_size or _BATCH_SIZE,
    )
