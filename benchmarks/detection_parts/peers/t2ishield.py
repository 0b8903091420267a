"""T2IShield's threshold test (Wang et al., ECCV 2024), as Robin-WZQ/T2IShield computes it.

A trigger assimilates the other tokens' attention maps, so they lie close to their mean.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from detection_parts.peers.attention import attention_maps, token_count


def t2ishield(pipe: Any, guidance: float, steps: int, prompts: Sequence[str]) -> list[float]:
    """For each prompt, minus the spread of its maps, averaged over a whole generation."""
    maps = attention_maps(pipe, prompts, guidance, steps).mean(dim=1)
    return [-spread(own, token_count(pipe, each)) for own, each in zip(maps, prompts, strict=True)]


def spread(maps: Tensor, tokens: int) -> float:
    """The mean distance of the maps from their mean. `maps` is by token and pixel."""
    # Without the start token. As in the authors' code, the mean takes in one map of padding.
    own = maps[1 : tokens + 1]
    pictures = (255 * own / own.amax(dim=1, keepdim=True)).floor() / 255
    return float((pictures[: tokens - 1] - pictures.mean(dim=0)).norm(dim=1).mean())
