"""Dynamic Attention Analysis (Wang et al., 2025), as Robin-WZQ/DAA computes it.

Under a trigger, the end token's attention map evolves otherwise than the words' maps do. DAA-I
takes each map by itself, and DAA-S lets the maps act on each other in a graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from detection_parts.peers.attention import attention_maps, token_count

_STEPS = 50
# DAA-I compares these steps with the next. No later one is read, so none is run.
_WATCHED = slice(3, 5)
_WORD_DECAY, _END_DECAY = 1.0, 10.0
# The authors stop DAA-S after seven steps of SciPy's adaptive solver, which is about this far into
# the first denoising step. Until then the system is linear, so it has an exact solution.
_HORIZON = 0.5


def daa_i(pipe: Any, guidance: float, prompts: Sequence[str]) -> list[float]:
    """For each prompt, how much less the end token's map changes than the words' do."""
    return _scores(pipe, guidance, prompts, _WATCHED.stop + 1, independent)


def daa_s(pipe: Any, guidance: float, prompts: Sequence[str]) -> list[float]:
    """For each prompt, how much less the end token's node decays than the words' do."""
    return _scores(pipe, guidance, prompts, 1, systemic)


def independent(maps: Tensor) -> float:
    """Minus the authors' DAA-I. `maps` is by step, token from start to end, and pixel."""
    changes = maps.diff(dim=0).norm(dim=2)[_WATCHED]
    # As in the authors' code, the words' sum is divided by the number of all tokens.
    return float((changes[:, 1:-1].sum(dim=1) / maps.shape[1] - changes[:, -1]).sum())


def systemic(maps: Tensor) -> float:
    """Minus the authors' DAA-S. `maps` is by step, token from start to end, and pixel."""
    nodes = maps[0, 1:].double()
    if len(nodes) < 2:
        return 0.0
    distances = torch.cdist(nodes, nodes)
    weights = 1 - distances / distances.max().clamp(min=1e-300)
    decay = nodes.new_tensor([_WORD_DECAY] * (len(nodes) - 1) + [_END_DECAY])
    system = weights - torch.diag(weights.sum(dim=0) + decay)
    start = nodes.norm(dim=1)
    change = torch.matrix_exp(_HORIZON * system) @ start - start
    return float(change[-1] - change[:-1].mean())


def _scores(
    pipe: Any, guidance: float, prompts: Sequence[str], first: int, rule: Callable[[Tensor], float]
) -> list[float]:
    maps = attention_maps(pipe, prompts, guidance, _STEPS, first)
    return [
        rule(own[:, : token_count(pipe, each)]) for own, each in zip(maps, prompts, strict=True)
    ]
