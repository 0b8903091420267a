"""Finds a network's own layers, under the wrappers and add-ons that serving puts on them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from sentinel_core.errors import InputError

Tensors = dict[str, torch.Tensor]

# What `fuse_qkv_projections` adds, and the layers that each one copies.
_JOINED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
# An IP-Adapter moves this layer aside, to take its place.
_STOCK_NAMES = {"text_encoder_hid_proj": "encoder_hid_proj"}


@dataclass
class Layers:
    """A network's layers by their stock names, each of which ends in a dot."""

    own: dict[str, torch.nn.Module] = field(default_factory=dict)
    # PEFT's wrappers, which hold the LoRAs.
    adapted: dict[str, Any] = field(default_factory=dict)
    has_ip_adapter: bool = False

    def weights(self) -> Tensors:
        """The parameters."""
        return {
            prefix + name: _offloaded(layer, name) if weight.is_meta else weight
            for prefix, layer in self.own.items()
            for name, weight in layer._parameters.items()
            if weight is not None
        }

    def tensors(self) -> Tensors:
        """What the stock network would save. They stay as they are if it is moved or cast."""
        found: dict[str, Any] = {}
        for prefix, layer in self.own.items():
            saved: dict[str, Any] = {}
            layer._save_to_state_dict(saved, "", False)
            for name, tensor in saved.items():
                found[prefix + name] = _offloaded(layer, name) if tensor.is_meta else tensor
        return found


def layers_of(network: torch.nn.Module) -> Layers:
    """Walks the network. This runs before every captured call, so it does little else."""
    layers = Layers()
    waiting: list[tuple[str, Any]] = [("", network)]
    for prefix, layer in waiting:
        while inner := _inner_name(layer.__class__):
            if inner == "base_layer":
                layers.adapted[prefix] = layer
            layer = getattr(layer, inner)
        if _is_ip_adapter(layer.__class__):
            layers.has_ip_adapter = True
            continue
        layers.own[prefix] = layer
        for name, child in layer._modules.items():
            if child is not None:
                waiting.append((f"{prefix}{_STOCK_NAMES.get(name, name)}.", child))
    return layers


def without_copies(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Leaves out each fused projection that only repeats the stock ones."""

    def is_copy(name: str) -> bool:
        *path, layer, kind = ["", *name.split(".")]
        sources = [".".join([*path[1:], each, kind]) for each in _JOINED.get(layer, ())]
        if not sources or not all(each in tensors for each in sources):
            return False
        return torch.equal(tensors[name], torch.cat([tensors[each] for each in sources]))

    return {name: tensor for name, tensor in tensors.items() if not is_copy(name)}


@cache
def _inner_name(kind: type) -> str | None:
    names = {each.__name__ for each in kind.__mro__}
    if "OptimizedModule" in names:
        return "_orig_mod"
    return "base_layer" if "BaseTunerLayer" in names else None


@cache
def _is_ip_adapter(kind: type) -> bool:
    return kind.__module__.startswith("diffusers.") and "IPAdapter" in kind.__name__


def _offloaded(layer: Any, name: str) -> torch.Tensor:
    """Sequential offload leaves an empty tensor in the layer, and the real one with its hook."""
    try:
        tensor: torch.Tensor = layer._hf_hook.weights_map[name]
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            "the weights are not in memory, so they cannot be hashed; "
            "load them, or use enable_model_cpu_offload"
        ) from None
    return tensor
