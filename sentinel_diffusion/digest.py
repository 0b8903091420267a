"""The model digest, remembered: a component is hashed again only when it has changed."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from sentinel_core.errors import InputError
from sentinel_diffusion.contents import (
    TOKENIZER_SETTINGS,
    config_of,
    digest_of,
    network_digest,
    raw_bytes,
    tensors_of,
    tokenizer_description,
)
from sentinel_diffusion.settings import plain

Later = Callable[[], str]
_PROBES_PER_TENSOR = 4
# A server may switch between a few adapters.
_STATES_KEPT = 8

_hashing = threading.Lock()
_known: WeakKeyDictionary[Any, deque[tuple[object, str]]] = WeakKeyDictionary()


def model_digest(pipe: Any) -> str:
    """The scheduler belongs to the profile, not to the model."""
    return components_digest(pipe.components)


def model_digest_later(pipe: Any) -> Later:
    """The digest as of now, leaving any hashing to whoever calls the result.

    That call fails if weights that it has to hash have changed again in between.
    """
    parts = _digests_later(pipe.components)
    return lambda: digest_of(_resolved(parts))


def components_digest(components: Mapping[str, Any]) -> str:
    return digest_of(component_digests(components))


def component_digests(components: Mapping[str, Any]) -> dict[str, str]:
    return _resolved(_digests_later(components))


def adapter_states(layers: Iterable[torch.nn.Module]) -> list[Any]:
    """Which adapters are on, and how strongly, is in no tensor."""
    names = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    return [
        [plain(getattr(layer, name, None)) for name in names]
        for layer in layers
        if _is_adapter(type(layer))
    ]


def _is_adapter(kind: type) -> bool:
    return hasattr(kind, "adapter_layer_names")


def _resolved(parts: Mapping[str, Later]) -> dict[str, str]:
    return {name: digest() for name, digest in parts.items()}


def _digests_later(components: Mapping[str, Any]) -> dict[str, Later]:
    parts: dict[str, Later] = {}
    for name, component in components.items():
        if isinstance(component, torch.nn.Module):
            layers = _layers(component)
            adapted = any(map(_is_adapter, set(map(type, layers))))
            adapters = adapter_states(component.modules()) if adapted else []
            weights = _weight_state(layers)
            compute = partial(_hash_module, component, weights, adapters)
            parts[name] = partial(_remembered, component, (weights, adapters), compute)
        elif hasattr(component, "get_vocab"):
            settings = [getattr(component, each, None) for each in TOKENIZER_SETTINGS]
            compute = partial(_hash_tokenizer, component)
            parts[name] = partial(_remembered, component, (len(component), settings), compute)
    return parts


def _remembered(component: Any, state: object, compute: Later) -> str:
    with _hashing:
        states = _known.setdefault(component, deque(maxlen=_STATES_KEPT))
        for known, digest in states:
            if known == state:
                return digest
        states.appendleft((state, compute()))
        return states[0][1]


def _layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Several times as fast as `modules`, which works out every layer's name."""
    layers, seen = [module], {module}
    for layer in layers:
        for child in layer._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                layers.append(child)
    return layers


@torch.inference_mode()
def _weight_state(layers: Sequence[torch.nn.Module]) -> object:
    """Is taken before every captured call, so it must be cheap."""
    weights = [each for layer in layers for each in layer._parameters.values() if each is not None]
    buffers = [each for layer in layers for each in layer._buffers.values() if each is not None]
    versions = [0 if each.is_inference() else each._version for each in weights + buffers]
    # Fusing a LoRA writes through `.data`, which the version counters do not see.
    probes: defaultdict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    for weight in weights:
        probes[weight.device, weight.dtype].append(weight.as_strided(*_probe(weight.numel())))
    if any(device.type == "meta" for device, _ in probes):
        raise InputError(
            "the weights are not in memory, so they cannot be hashed; "
            "use enable_model_cpu_offload in place of sequential offload"
        )
    return versions, [bytes(raw_bytes(torch.cat(group))) for group in probes.values()]


@cache
def _probe(values: int) -> tuple[tuple[int], tuple[int]]:
    """The size and stride of a few values that are spread over a tensor."""
    return (min(values, _PROBES_PER_TENSOR),), (values // _PROBES_PER_TENSOR or 1,)


def _hash_module(module: torch.nn.Module, weights: object, adapters: Sequence[Any]) -> str:
    def require_unchanged() -> None:
        if _weight_state(_layers(module)) != weights:
            raise InputError("the weights changed again before they could be hashed")

    tensors = tensors_of(module)
    # SDXL casts its VAE up and back in each request, which one check at the end could miss.
    require_unchanged()
    digest = network_digest(config_of(module), adapters, tensors)
    require_unchanged()
    return digest


def _hash_tokenizer(tokenizer: Any) -> str:
    return digest_of(tokenizer_description(tokenizer))
