"""The model digest: over the names and contents of all that is loaded, adapters included."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from blake3 import blake3

from sentinel_core.encoding import encode
from sentinel_core.errors import InputError
from sentinel_diffusion.settings import changed_config, plain

_PROBES_PER_TENSOR = 4

_lock = threading.Lock()
_known: WeakKeyDictionary[Any, tuple[object, str]] = WeakKeyDictionary()


def model_digest(pipe: Any) -> str:
    """Cheap after the first call: a component is hashed again only when it has changed.

    The scheduler belongs to the profile, not to the model.
    """
    return components_digest(pipe.components)


def components_digest(components: Mapping[str, Any]) -> str:
    parts = {}
    for name, component in components.items():
        if isinstance(component, torch.nn.Module):
            parts[name] = _module_digest(component)
        elif hasattr(component, "get_vocab"):
            parts[name] = _remembered(component, len(component), _hash_tokenizer)
    return blake3(encode(parts)).hexdigest()


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _remembered(component: Any, state: object, compute: Callable[[Any], str]) -> str:
    with _lock:
        if component not in _known or _known[component][0] != state:
            _known[component] = (state, compute(component))
        return _known[component][1]


def _module_digest(module: torch.nn.Module) -> str:
    """Runs before every captured call, so it walks the module only once."""
    layers = list(module.modules())
    weights = [each for layer in layers for each in layer._parameters.values() if each is not None]
    if any(weight.is_meta for weight in weights):
        raise InputError(
            "the weights are not in memory, so they cannot be hashed; "
            "use enable_model_cpu_offload in place of sequential offload"
        )
    buffers = [each for layer in layers for each in layer._buffers.values() if each is not None]
    versions = [0 if each.is_inference() else each._version for each in weights + buffers]
    # Fusing a LoRA writes through `.data`, which the version counters do not see.
    probes: dict[object, list[torch.Tensor]] = {}
    for weight in weights:
        count = min(weight.numel(), _PROBES_PER_TENSOR)
        probe = weight.data.as_strided((count,), (weight.numel() // _PROBES_PER_TENSOR or 1,))
        probes.setdefault((weight.device, weight.dtype), []).append(probe)
    probed = [bytes(raw_bytes(torch.cat(group))) for group in probes.values()]
    return _remembered(module, (versions, probed, _adapter_states(layers)), _hash_module)


def _hash_module(module: torch.nn.Module) -> str:
    module = getattr(module, "_orig_mod", module)  # torch.compile wraps the module
    tensors = {
        name.replace("_orig_mod.", ""): [
            str(tensor.dtype),
            list(tensor.shape),
            blake3(raw_bytes(tensor), max_threads=blake3.AUTO).hexdigest(),
        ]
        for name, tensor in module.state_dict().items()
    }
    return blake3(encode([_config(module), _adapter_states(module.modules()), tensors])).hexdigest()


def _config(module: Any) -> Any:
    config = getattr(module, "config", None)
    if config is None:
        return None
    if not hasattr(config, "to_diff_dict"):
        return changed_config(module)
    return _without_provenance(config.to_diff_dict())


def _without_provenance(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_provenance(value) if isinstance(value, dict) else plain(value)
        for name, value in ((str(key), each) for key, each in config.items())
        if not name.startswith("_")
        and name not in ("architectures", "dtype", "transformers_version")
    }


def _adapter_states(layers: Iterable[torch.nn.Module]) -> list[Any]:
    """Which adapters are on, and how strongly, is in no tensor."""
    names = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    return [
        [plain(getattr(layer, name, None)) for name in names]
        for layer in layers
        if hasattr(type(layer), "adapter_layer_names")
    ]


def _hash_tokenizer(tokenizer: Any) -> str:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return blake3(encode(tokenizer.get_vocab())).hexdigest()
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    # Each call sets these two.
    del description["padding"], description["truncation"]
    return blake3(encode(description)).hexdigest()
