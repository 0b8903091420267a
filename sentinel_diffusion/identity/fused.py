"""Tells what a weight was before a LoRA was fused into it.

Subtracting the LoRA would not give the same bits. So a candidate is taken from elsewhere, and is
accepted if fusing would have turned it into what is there now.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from sentinel_diffusion.identity.layers import Layers, Tensors

# Each LoRA that is fused or unfused rounds a weight once or twice more.
_ROUNDINGS = 4


def fused_layers(layers: Layers) -> dict[str, Any]:
    """PEFT's layer for each weight that a LoRA is fused into."""
    return {f"{name}weight": each for name, each in layers.adapted.items() if each.merged_adapters}


@torch.inference_mode()
def explains(
    before: torch.Tensor, layer: Any, part: Callable[[torch.Tensor], torch.Tensor] = lambda t: t
) -> bool:
    """Whether `before` and the fused LoRAs add up to the layer's weight, or to a `part` of it."""
    weight = layer.get_base_layer().weight
    updates = [
        part(torch.empty_like(weight).copy_(layer.get_delta_weight(name))).float()
        for name in layer.merged_adapters
    ]
    now, precision = part(weight).float(), torch.finfo(weight.dtype)
    if before.shape != now.shape:
        return False
    terms = torch.stack([before.to(now), *updates])
    size = terms.abs().sum(dim=0) + precision.tiny
    return bool(((terms.sum(dim=0) - now).abs() <= _ROUNDINGS * precision.eps * size).all())


def stored_weights(folder: str, fused: Mapping[str, Any]) -> Tensors | None:
    """The weights before fusing, if the folder that the network came from still has them."""
    found: Tensors = {}
    for path in sorted(Path(folder).glob("*.safetensors")) if folder else ():
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                # transformers drops this prefix on loading a CLIP encoder.
                name = key if key in fused else key.removeprefix("text_model.")
                if name in fused and name not in found:
                    stored = file.get_tensor(key).to(fused[name].get_base_layer().weight.dtype)
                    if explains(stored, fused[name]):
                        found[name] = stored
    return found if found.keys() == fused.keys() else None
