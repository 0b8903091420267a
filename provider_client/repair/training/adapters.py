"""Low-rank changes to linear layers, which can be switched off, merged, or saved as a LoRA."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# A LoRA in PEFT's names, which start with a path from the pipeline such as `unet.mid_block`.
Lora = dict[str, Tensor]

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def lora_for(name: str, layer: nn.Linear, down: Tensor, up: Tensor | None = None) -> Lora:
    """Without `up`, one that changes nothing yet."""
    up = down.new_zeros(layer.out_features, len(down)) if up is None else up
    return {
        name + _DOWN: down.detach().cpu().contiguous(),
        name + _UP: up.detach().cpu().contiguous(),
    }


class Adapters:
    """Each adds `up @ down` to a layer's weight.

    Hooks leave the weights alone, so the frozen model needs no second copy in memory.
    """

    def __init__(self, pipe: Any, start: Lora, *, train_down: bool = False) -> None:
        self._parts: dict[str, tuple[Any, Tensor, Tensor]] = {}
        for name in sorted(each.removesuffix(_DOWN) for each in start if each.endswith(_DOWN)):
            component, path = name.split(".", 1)
            layer = getattr(pipe, component).get_submodule(path)
            down, up = (
                start[name + half].to(layer.weight.device, copy=True) for half in (_DOWN, _UP)
            )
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

    @torch.no_grad()
    def merge(self) -> Lora:
        """Moves the change into the weights, and returns it as a LoRA.

        It has no alpha, so `load_lora_weights` applies it at a scale of 1.
        """
        for hook in self._hooks:
            hook.remove()
        lora: Lora = {}
        for name, (layer, down, up) in self._parts.items():
            layer.weight.copy_(layer.weight.float() + up @ down)
            lora |= lora_for(name, layer, down, up)
        return lora

    def _add(
        self, down: Tensor, up: Tensor, layer: Any, inputs: tuple[Tensor, ...], output: Tensor
    ) -> Tensor:
        if not self._is_on:
            return output
        return output + (inputs[0].float() @ down.T @ up.T).to(output.dtype)


def linear_layers(pipe: Any, component: str, endings: tuple[str, ...]) -> dict[str, nn.Linear]:
    return {
        name: layer
        for name, layer in getattr(pipe, component).named_modules(prefix=component)
        if isinstance(layer, nn.Linear) and name.endswith(tuple(f".{each}" for each in endings))
    }
