"""A second copy of a base around the same tensors, which can take other adapters."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate import init_empty_weights

from sentinel_diffusion.contents import uncompiled
from sentinel_diffusion.digest import Snapshot
from sentinel_diffusion.identity.adapter import EMBEDDING, Adapter
from sentinel_diffusion.identity.base import BaseNetwork
from sentinel_diffusion.identity.embeddings import attach_embeddings, drop_tokens
from sentinel_diffusion.identity.layers import layers_of, without_copies
from sentinel_diffusion.identity.lora import attach_loras


def bare_twin(components: Mapping[str, Any], *, own_weights: bool = False) -> dict[str, Any]:
    """The components without adapters, hooks or add-ons. No LoRA may be fused into them."""
    source = Snapshot(components)
    twins = dict(components)
    for name, each in components.items():
        if isinstance(each, torch.nn.Module):
            network = source.networks.get(name) or BaseNetwork(each, layers_of(each))
            twins[name] = _network(network, own_weights)
        else:
            twins[name] = copy.deepcopy(each)
    for vocabulary in source.vocabularies.values():
        if vocabulary.added:
            drop_tokens(twins[vocabulary.tokenizer], vocabulary.added)
    source.share_digests(twins)
    return twins


def attach(components: Mapping[str, Any], adapters: Sequence[Adapter]) -> None:
    """Puts adapters into a bare base, each at scale 1."""
    attach_embeddings(components, [a for a in adapters if a.description.kind == EMBEDDING])
    attach_loras(components, [a for a in adapters if a.description.kind != EMBEDDING])


def _network(source: BaseNetwork, own_weights: bool) -> torch.nn.Module:
    module: Any = uncompiled(source.module)
    tensors = without_copies(source.layers.tensors())
    if own_weights:
        tensors = {name: each.clone() for name, each in tensors.items()}
    kind = next(each for each in type(module).__mro__ if "_sentinel_stock_class" not in vars(each))
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        if isinstance(module.config, Mapping):
            twin = kind(**source.config() or {})
            twin.register_to_config(_name_or_path=source.origin)
        else:
            config = copy.deepcopy(module.config)
            if table := source.vocabulary:
                config.vocab_size = table.rows if table.added else len(table.table)
                tensors |= dict.fromkeys(table.names, tensors[table.names[0]][: config.vocab_size])
            twin = kind(config)
    twin.requires_grad_(False).load_state_dict(tensors, assign=True)
    if hasattr(twin, "tie_weights"):
        twin.tie_weights()
    device = next(iter(tensors.values())).device
    for prefix, layer in layers_of(twin).own.items():
        # Those that are not saved were just made anew, on the CPU and in float32.
        for name in layer._non_persistent_buffers_set:
            new, old = layer._buffers[name], source.layers.own[prefix]._buffers[name]
            if new is not None and old is not None:
                layer._buffers[name] = new.to(device, old.dtype)
    built: torch.nn.Module = twin.eval().requires_grad_(False)
    return built
