"""Low-rank changes to linear layers, which can be switched off, merged, or saved as a LoRA."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# A LoRA in PEFT's names, which start with a path from the pipeline such as `unet.mid_block`.
Lora = dict[str, Tensor]

DOWN, UP = ".lora_A.weight", ".lora_B.weight"


def lora_for(name: str, down: Tensor, up: Tensor) -> Lora:
    """The LoRA that adds `up @ down` to one layer."""
    return {
        name + DOWN: down.detach().cpu().contiguous(),
        name + UP: up.detach().cpu().contiguous(),
    }


def linear_layers(pipe: Any, component: str, endings: tuple[str, ...]) -> dict[str, Any]:
    """A component's linear layers whose names end so, with or without a LoRA on them."""
    return {
        name: layer
        for name, layer in getattr(pipe, component).named_modules(prefix=component)
        if isinstance(_bare(layer), nn.Linear | Conv1D)
        and name.endswith(tuple(f".{each}" for each in endings))
    }


def served_weight(layer: Any) -> Tensor:
    """A linear layer's weight with its active LoRAs, a row per output, in float32 on the CPU."""
    weight = _own_weight(layer).detach().float()
    for name in active_loras(layer):
        weight = weight + layer.get_delta_weight(name).detach().float()
    return weight.cpu()


def active_loras(layer: Any) -> list[str]:
    """The names of the LoRAs that act on a layer."""
    if not isinstance(layer, LoraLayer) or layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _bare(layer: Any) -> Any:
    return layer.get_base_layer() if isinstance(layer, LoraLayer) else layer


def _own_weight(layer: Any) -> Tensor:
    bare = _bare(layer)
    weight: Tensor = bare.weight.T if isinstance(bare, Conv1D) else bare.weight
    return weight


class Adapters:
    """Adapters that each add `up @ down` to a layer's weight.

    Hooks leave the weights alone, so the frozen model needs no second copy in memory.
    """

    def __init__(self, pipe: Any, start: Lora, *, train_down: bool = False) -> None:
        self._parts: dict[str, tuple[Any, Tensor, Tensor]] = {}
        # Offloaded weights rest elsewhere.
        device = pipe._execution_device
        for name in sorted(each.removesuffix(DOWN) for each in start if each.endswith(DOWN)):
            component, path = name.split(".", 1)
            layer = getattr(pipe, component).get_submodule(path)
            down, up = (start[name + half].to(device, copy=True) for half in (DOWN, UP))
            self._parts[name] = layer, down.requires_grad_(train_down), up.requires_grad_()
        self._is_on = True
        self._hooks = [
            layer.register_forward_hook(partial(self._add, down, up))
            for layer, down, up in self._parts.values()
        ]

    def parameters(self) -> list[Tensor]:
        return [each for _, *pair in self._parts.values() for each in pair if each.requires_grad]

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def as_lora(self) -> Lora:
        """The change as a LoRA. It has no alpha, so `load_lora_weights` takes it at full size."""
        lora: Lora = {}
        for name, (_, down, up) in self._parts.items():
            lora |= lora_for(name, down, up)
        return lora

    @torch.no_grad()
    def merge(self) -> None:
        """Moves the change into the weights."""
        for hook in self._hooks:
            hook.remove()
        for layer, down, up in self._parts.values():
            weight = _own_weight(layer)
            weight.copy_(weight.float() + (up @ down).to(weight.device))

    def _add(
        self, down: Tensor, up: Tensor, layer: Any, inputs: tuple[Tensor, ...], output: Tensor
    ) -> Tensor:
        if not self._is_on:
            return output
        return output + (inputs[0].float() @ down.T @ up.T).to(output.dtype)
