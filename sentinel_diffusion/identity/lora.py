"""Reads the active LoRAs out of a model's layers, and puts saved ones into another model."""

import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from sentinel_core.errors import InputError
from sentinel_diffusion.contents import digest_of
from sentinel_diffusion.identity import marks
from sentinel_diffusion.identity.adapter import LORA, Adapter, Description, host_copy
from sentinel_diffusion.identity.layers import Layers, layers_of

# By an adapter's first layer and its name, so that unloading it frees the copy.
_read: WeakKeyDictionary[Any, dict[str, tuple[object, Adapter]]] = WeakKeyDictionary()
# Logs that wait to be written share one copy, however often their LoRA was loaded.
_copies: WeakValueDictionary[str, Adapter] = WeakValueDictionary()


def active_loras(networks: Mapping[str, Layers]) -> tuple[list[Adapter], dict[str, float]]:
    """The LoRAs that have an effect, and their scales where those are not 1.

    A scale's key is the LoRA's digest. If its layers have several scales, the key also has a
    digest of them all, and the value is the largest.
    """
    holders: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for component, layers in networks.items():
        for prefix, layer in layers.adapted.items():
            for name in _loaded(layer):
                holders[name][f"{component}/{prefix}"] = layer
    strengths: defaultdict[Adapter, defaultdict[str, float]] = defaultdict(
        lambda: defaultdict(float)
    )
    for name, held in holders.items():
        by_layer = {path: _scale(layer, name) for path, layer in held.items()}
        if any(by_layer.values()):
            # The same LoRA under two names acts as one, at the sum of their scales.
            total = strengths[_content(name, held)]
            for path, scale in by_layer.items():
                total[path] += scale
    scales = {}
    for adapter, total in strengths.items():
        # Pipelines multiply a call's own scale in and divide it out again, which rounds.
        distinct = {round(each, 6) for each in set(total.values())}
        if len(distinct) > 1:
            pattern = digest_of({path: round(each, 6) for path, each in total.items()})
            scales[f"{adapter.digest}/{pattern[:16]}"] = max(distinct)
        elif distinct != {1}:
            scales[adapter.digest] = distinct.pop()
    return list(strengths), scales


def attach_loras(components: Mapping[str, Any], loras: Sequence[Adapter]) -> None:
    """Puts LoRAs into networks that have none, each at scale 1."""
    active = defaultdict(list)
    for number, lora in enumerate(loras):
        if lora.description.kind != LORA:
            raise InputError(
                f"adapter {lora.digest[:16]} is of the kind {lora.description.kind}, which "
                "cannot be rebuilt; pass a pipeline that has it loaded"
            )
        for component in {path.partition("/")[0] for path in lora.description.factors}:
            name = f"default_{number}"
            _attach(components[component], f"{component}/", lora, name)
            active[component].append(name)
    for component, names in active.items():
        components[component].set_adapter(names)
        components[component].eval().requires_grad_(False)


def _loaded(layer: Any) -> set[str]:
    return {name for kind in layer.adapter_layer_names for name in layer._modules.get(kind, ())}


def _factor(layer: Any, name: str) -> float:
    if not hasattr(layer, "scaling"):
        return 1.0
    alpha = (layer.lora_alpha if hasattr(layer, "lora_alpha") else layer.alpha)[name]
    stabilised = getattr(layer, "use_rslora", {}).get(name)
    return float(alpha) / (math.sqrt(layer.r[name]) if stabilised else float(layer.r[name]))


def _scale(layer: Any, name: str) -> float:
    # Once one LoRA is fused into a layer, the layer skips all the others.
    if layer.disable_adapters or name not in (layer.merged_adapters or layer.active_adapters):
        return 0.0
    scaling = float(layer.scaling[name]) if hasattr(layer, "scaling") else 1.0
    return scaling / (_factor(layer, name) or 1.0)


def _weights(layer: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    for kind in layer.adapter_layer_names:
        holder = layer._modules.get(kind)
        if holder is not None and name in holder:
            if isinstance(part := holder[name], torch.Tensor):
                yield kind, part
            else:
                weights = Layers({f"{kind}.": part}).weights()
                yield from weights.items()


def _content(name: str, held: Mapping[str, Any]) -> Adapter:
    tensors = {
        path + key: each for path, layer in held.items() for key, each in _weights(layer, name)
    }
    factors = {path: _factor(layer, name) for path, layer in held.items()}
    weights = list(tensors.values())
    state = (factors, marks.versions(weights), marks.samples(weights), marks.norms(weights))
    first = next(iter(held.values()))
    known = _read.setdefault(first, {})
    if name not in known or known[name][0] != state:
        description = Description(
            kind=type(first).__module__.removeprefix("peft.tuners.").partition(".")[0],
            # Rounded, so that alpha can be worked out from it and give the same factor again.
            factors={path: float(f"{each:.12g}") for path, each in factors.items()},
        )
        adapter = Adapter(description, {key: host_copy(each) for key, each in tensors.items()})
        known[name] = (state, _copies.setdefault(adapter.digest, adapter))
    return known[name][1]


def _attach(network: Any, component: str, lora: Adapter, name: str) -> None:
    from peft import LoraConfig  # The inspection enclave runs without it.

    tensors = {
        key.removeprefix(component): each
        for key, each in lora.tensors.items()
        if key.startswith(component)
    }
    ranks = {
        re.escape(key.rpartition(".lora_")[0]): len(each)
        for key, each in tensors.items()
        if key.endswith((".lora_A.weight", ".lora_embedding_A"))
    }
    ((usual, _),) = Counter(ranks.values()).most_common(1)
    config = LoraConfig(
        r=usual,
        # A list of names would also match every layer whose name ends alike.
        target_modules="|".join(ranks),
        rank_pattern={f"^{path}": rank for path, rank in ranks.items() if rank != usual},
        use_dora=any(".lora_magnitude_vector" in key for key in tensors),
        lora_bias=any(key.endswith(".lora_B.bias") for key in tensors),
    )
    # PEFT draws first values from the server's generator, and warns of a second adapter.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        network.add_adapter(config, name)
    for prefix, layer in layers_of(network).adapted.items():
        if name in _loaded(layer):
            for key, weight in _weights(layer, name):
                weight.data = tensors[prefix + key].to(weight.device, copy=True)
            layer.lora_alpha[name] = lora.description.factors[component + prefix] * layer.r[name]
            layer.set_scale(name, 1.0)
