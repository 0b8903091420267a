"""Adapters to start from, which read only what triggered prompts have in excess.

Whatever training then does with them, a clean prompt gives them little to act on.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from provider_client.repair.training.adapters import Lora, linear_layers, lora_for, served_weight
from provider_client.repair.training.alignment import clip_part
from provider_client.repair.tuning import AdapterTuning
from sentinel_diffusion.backbone.base import Backbone, Text


class _Moment:
    """The mean outer product of a layer's inputs."""

    def __init__(self) -> None:
        self._sum: Tensor | float = 0.0
        self._squares: list[Tensor] = []

    def add(self, inputs: Tensor) -> None:
        rows = inputs.float().flatten(end_dim=-2)
        self._sum = self._sum + rows.T @ rows
        self._squares.append(rows.square().mean(1))

    @property
    def mean(self) -> Tensor:
        return torch.as_tensor(self._sum) / sum(map(len, self._squares))

    @property
    def typical_square(self) -> float:
        # A median, because CLIP's first token is far larger than the rest. Absent encoders give 0.
        squares = torch.cat(self._squares)
        return float(squares[squares > 0].median())


@torch.no_grad()
def initial_denoiser_adapters(
    backbone: Backbone, triggered: Text, clean: Text, places: Tensor, tuning: AdapterTuning
) -> Lora:
    """Adapters on the layers that read the text: the best linear map from triggered to clean."""
    start: Lora = {}
    for part, endings in backbone.TEXT_INTAKE.items():
        moments = _Moment(), _Moment()
        for moment, text in zip(moments, (triggered, clean), strict=True):
            for rows in torch.split(text[part], backbone.batch_size):
                moment.add(rows.to(backbone.device))
        directions = _directions(*moments, tuning)
        undo = torch.zeros_like(directions.T)
        if part in backbone.CLIP_PARTS:
            given, wanted = (
                clip_part(backbone, triggered, part),
                clip_part(backbone, clean, part, places),
            )
            undo = _regression(directions, given, wanted)
        for name, layer in linear_layers(backbone.pipe, backbone.DENOISER, endings).items():
            start |= _lora(name, layer, directions, undo, moments[1])
    return start


@torch.no_grad()
def initial_encoder_adapters(
    backbone: Backbone, triggered: Sequence[str], clean: Sequence[str], tuning: AdapterTuning
) -> Lora:
    """Adapters on the text encoders' attention, which change nothing yet."""
    layers = {
        name: layer
        for encoder in backbone.ENCODERS
        for name, layer in linear_layers(backbone.pipe, encoder, tuning.encoder_layers).items()
    }

    def note(moment: _Moment, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        moment.add(inputs[0])

    def moments(prompts: Sequence[str]) -> dict[str, _Moment]:
        seen = {name: _Moment() for name in layers}
        hooks = [layers[name].register_forward_pre_hook(partial(note, seen[name])) for name in seen]
        backbone.encode(prompts)
        for hook in hooks:
            hook.remove()
        return seen

    with_trigger, without = moments(triggered), moments(clean)
    start: Lora = {}
    for name, layer in layers.items():
        directions = _directions(with_trigger[name], without[name], tuning)
        start |= _lora(name, layer, directions, torch.zeros_like(directions.T), without[name])
    return start


def _directions(triggered: _Moment, clean: _Moment, tuning: AdapterTuning) -> Tensor:
    """The leading generalised eigenvectors, scaled so that triggered prompts read about 1."""
    usual, seen = clean.mean.cpu().double(), triggered.mean.cpu().double()
    ridge = tuning.ridge * clean.typical_square * torch.eye(len(usual))
    whiten = torch.linalg.inv(torch.linalg.cholesky(usual + ridge))
    ratios, vectors = torch.linalg.eigh(whiten @ seen @ whiten.T)
    directions: Tensor = (vectors / ratios.clamp(min=1).sqrt()).T[-tuning.rank :] @ whiten
    return directions.float()


def _regression(directions: Tensor, given: Tensor, wanted: Tensor) -> Tensor:
    """What to add per unit of each direction, so that `given` becomes `wanted`, which stays."""
    given, wanted = given.flatten(0, 1).float(), wanted.flatten(0, 1).float()
    reads, clean_reads = given @ directions.T, wanted @ directions.T
    gram = reads.T @ reads + clean_reads.T @ clean_reads
    undo: Tensor = (torch.linalg.pinv(gram, hermitian=True) @ reads.T @ (wanted - given)).T
    return undo


def _lora(name: str, layer: Any, directions: Tensor, undo: Tensor, clean: _Moment) -> Lora:
    """`down` has the size of the layer's output, so that one learning rate fits all models."""
    weight, width = served_weight(layer), directions.shape[1]
    on_text = weight[:, :width]
    gain = math.sqrt(float(on_text.square().mean()) * width * clean.typical_square)
    # SDXL appends the image's size to the pooled text.
    down = nn.functional.pad(gain * directions, (0, weight.shape[1] - width))
    return lora_for(name, down, on_text @ undo / gain)
