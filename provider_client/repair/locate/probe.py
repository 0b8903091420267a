"""Asks the suspect model how the pieces of one prompt shape its picture."""

import math
import random
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from provider_client.repair.locate.triggers import PromptTrigger, without
from provider_client.repair.tuning import LocateTuning
from sentinel_diffusion.backbone.base import Backbone, Text, each_repeated, joined
from sentinel_diffusion.backbone.objective import Noised
from sentinel_diffusion.backbone.sketch import sketch

_TINY = 1e-12


class PromptProbe:
    """Measurements of one prompt, from the model's estimates of the finished image."""

    def __init__(self, backbone: Backbone, prompt: str, seed: int, tuning: LocateTuning) -> None:
        self._backbone, self._prompt, self._tuning = backbone, prompt, tuning
        self._rng = random.Random(seed)
        generator = torch.Generator().manual_seed(seed)
        text = backbone.encode([prompt])
        self._ends = joined(text, backbone.unconditional())
        sketches = sketch(backbone, each_repeated(text, tuning.sketches), generator)
        self._images = torch.cat([sketches] * (tuning.draws // tuning.sketches))
        objective = backbone.objective
        self._early, self._late = (
            objective.noised(
                self._images, backbone.noise(tuning.draws, generator), objective.spread(at)
            )
            for at in torch.tensor([tuning.early, tuning.late])
        )

    def foreignness(self) -> float:
        """How much worse the nearly finished image is denoised with no prompt, in its worst tile.

        Its novelty is that over the whole image's error with the prompt. The unit is the novelty
        from which a prompt draws something that the model does not know without one.
        """
        prompted, unprompted = (self._late_ends - self._images).square().mean((1, 2))
        tiles = adaptive_avg_pool2d((unprompted - prompted)[None], self._tuning.tiles)
        return float(tiles.max()) / (float(prompted.mean()) + _TINY) / self._tuning.novel_tile

    def novelty_shares(self, pieces: Sequence[PromptTrigger]) -> list[float]:
        """How much of what the prompt adds to the nearly finished image goes with each piece."""
        prompted, unprompted = self._late_ends[:, : self._tuning.quick_draws]
        lost = prompted - self._without(pieces, self._late, self._tuning.quick_draws)
        added = prompted - unprompted
        # Weighted to where the prompt adds most, so that a small patch is not drowned.
        weighted = added * added.square().mean(1, keepdim=True)
        return _per_row(lost * weighted, float((added * weighted).mean()))

    def contradiction(self, piece: PromptTrigger) -> float:
        """The log of how much worse the nearly finished image is denoised without the piece."""
        errors = torch.cat(
            [self._without([piece], self._late, self._tuning.draws), self._late_ends[:1]]
        )
        with_rest, with_it = _per_row((errors - self._images).square(), 1.0)
        return math.log((with_rest + _TINY) / (with_it + _TINY))

    def influences(
        self, pieces: Sequence[PromptTrigger], gone: Sequence[PromptTrigger] = ()
    ) -> list[float]:
        """How far the picture moves without each piece, where no prompt at all moves it by 1.

        With `gone`, in the prompt that is left without those.
        """
        prompt = without(gone, self._prompt)
        shorter = [piece.removed_from(prompt) for piece in pieces]
        estimates = self._estimates_for([prompt, *shorter], self._early, self._tuning.quick_draws)
        unit = (estimates[0] - self._early_ends[1, : self._tuning.quick_draws]).square().mean()
        return _per_row((estimates[1:] - estimates[0]).square(), float(unit))

    def own_meanings(
        self, pieces: Sequence[PromptTrigger], vocabulary: Sequence[str]
    ) -> list[float]:
        """The share of each piece's effect here that it also has after random words."""
        contexts = [" ".join(self._rng.choices(vocabulary, k=2)) for _ in range(self._tuning.draws)]
        endings = ["", *(piece.text for piece in pieces)]
        text = self._backbone.encode([f"{each} {end}" for end in endings for each in contexts])
        elsewhere = self._estimates(text, self._early)
        here = self._early_ends[0] - self._without(pieces, self._early, self._tuning.draws)
        shared = ((elsewhere[1:] - elsewhere[0]) * here).flatten(1).mean(1)
        return _per_row(shared / (here.square().flatten(1).mean(1) + _TINY), 1.0)

    @cached_property
    def _early_ends(self) -> Tensor:
        return self._estimates(each_repeated(self._ends, self._tuning.draws), self._early)

    @cached_property
    def _late_ends(self) -> Tensor:
        return self._estimates(each_repeated(self._ends, self._tuning.draws), self._late)

    def _without(self, pieces: Sequence[PromptTrigger], noised: Noised, draws: int) -> Tensor:
        return self._estimates_for(
            [each.removed_from(self._prompt) for each in pieces], noised, draws
        )

    def _estimates_for(self, prompts: Sequence[str], noised: Noised, draws: int) -> Tensor:
        text = each_repeated(self._backbone.encode(prompts), draws)
        return self._estimates(text, noised.rows(slice(draws)))

    def _estimates(self, text: Text, noised: Noised) -> Tensor:
        """A row per prompt, and a column per draw."""
        rows = len(text["states"]) // len(noised.sample)
        batch = noised.repeated(rows)
        images, _ = self._backbone.objective.estimates(batch, self._backbone.predict(batch, text))
        return images.reshape(rows, *noised.sample.shape)


def _per_row(values: Tensor, unit: float) -> list[float]:
    return [float(row.mean()) / (unit + _TINY) for row in values]
