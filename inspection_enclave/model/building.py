"""Builds networks, tokenizers and pipelines from descriptions that their sender chose."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import tokenizers
import torch
import transformers
from accelerate import init_empty_weights
from torch.nn.modules.module import register_module_module_registration_hook

from inspection_enclave.model import allowed
from inspection_enclave.model.shipment import Network, Shipment, Tokenizer
from sentinel_core.errors import InputError
from sentinel_core.limits import MIB
from sentinel_core.logs.profile import Sampler
from sentinel_diffusion.contents import TOKENIZER_SETTINGS
from sentinel_diffusion.identity.adapter import EMBEDDING, LORA, Adapter
from sentinel_diffusion.identity.embeddings import attach_embeddings
from sentinel_diffusion.identity.layers import layers_of
from sentinel_diffusion.identity.lora import active_loras, attach_loras

_MAX_LAYERS = 20_000
# Of tokens, and of anything else that a config counts.
_MAX_COUNT = 1_000_000
# A LoRA's layers are allocated by its rank, before their shapes can be compared.
_MAX_RANK = 2048
_MAX_DERIVED_BYTES = 256 * MIB
# Far above any real count of steps, tokens or pixels along a side.
_MAX_SETTING = 100_000


def require_fit(network: Network, tensors: Mapping[str, torch.Tensor]) -> None:
    """Allocates nothing: a few bytes of config can describe a network of any size."""
    # diffusers makes lists as long as its counts before it makes the first layer.
    if any(isinstance(each, int) and each > _MAX_COUNT for each in _leaves(network.config)):
        raise InputError(f"its config has a number above {_MAX_COUNT}")
    with torch.device("meta"), _few_layers():
        outline = _construct(network)
    expected = outline.state_dict()
    if {k: v.shape for k, v in expected.items()} != {k: v.shape for k, v in tensors.items()}:
        raise InputError("its tensors do not fit its config")
    derived = [each for name, each in outline.named_buffers() if name not in expected]
    if sum(each.nbytes for each in derived) > _MAX_DERIVED_BYTES:
        raise InputError("its config asks for buffers that are too large")


def build_network(network: Network, tensors: Mapping[str, torch.Tensor]) -> torch.nn.Module:
    require_fit(network, tensors)
    with init_empty_weights(include_buffers=False):
        built: torch.nn.Module = _construct(network)
    built.load_state_dict(tensors, assign=True)
    return built.eval().requires_grad_(False)


def build_tokenizer(tokenizer: Tokenizer) -> Any:
    """One class serves every model: all that differs is in the description."""
    described = tokenizer.description
    settings = {name: described[name] for name in TOKENIZER_SETTINGS}
    settings["model_max_length"] = min(settings["model_max_length"], _MAX_SETTING)
    vocabulary = described["backend"]["model"].get("vocab", ())
    ids = [each["id"] for each in described["backend"].get("added_tokens", ())]
    # The library allocates for every id below the largest.
    if max([0, *ids, *(vocabulary.values() if isinstance(vocabulary, dict) else ())]) > _MAX_COUNT:
        raise InputError(f"it has a token id above {_MAX_COUNT}")
    backend = tokenizers.Tokenizer.from_str(json.dumps(described["backend"]))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def require_attachable(adapter: Adapter) -> None:
    """Raises InputError unless the enclave can put this adapter into a model."""
    described, tensors = adapter.description, adapter.tensors
    if described.kind not in (EMBEDDING, LORA):
        raise InputError("of a model's adapters, only LoRAs and embeddings can be inspected")
    # Anything else would count towards the digest, and not be inspected.
    if described.kind == EMBEDDING and described.tokens.keys() != tensors.keys():
        raise InputError("an embedding's tensors are not those of its tokens")
    ranks = (len(tensors[key]) for key in tensors if key.endswith(("_A.weight", "_embedding_A")))
    if described.kind == LORA and max(ranks, default=0) > _MAX_RANK:
        raise InputError(f"a LoRA with a rank above {_MAX_RANK} cannot be inspected")


def attach_adapters(components: Mapping[str, Any], adapters: Sequence[Adapter]) -> None:
    """Puts embeddings and LoRAs into a bare base, each at scale 1."""
    for adapter in adapters:
        require_attachable(adapter)
    attach_embeddings(components, [each for each in adapters if each.description.kind == EMBEDDING])
    if loras := [each for each in adapters if each.description.kind == LORA]:
        attach_loras(components, loras)
        networks = {
            k: layers_of(v) for k, v in components.items() if isinstance(v, torch.nn.Module)
        }
        active, scales = active_loras(networks)
        if scales or {each.digest for each in active} != {each.digest for each in loras}:
            raise InputError("a LoRA has tensors that fit no layer")


def require_runnable(sampler: Sampler) -> None:
    """Raises InputError unless the enclave can run a pipeline that is set up like this."""
    allowed.pipeline_class(sampler.pipeline)
    allowed.scheduler_class(sampler.scheduler)
    settings = [each for each in _leaves(sampler.scheduler_config) if isinstance(each, int | float)]
    numbers = [*_leaves(sampler.arguments), *settings]
    if not all(isinstance(each, int | float) and abs(each) <= _MAX_SETTING for each in numbers):
        raise InputError(f"a profile's settings must be numbers of at most {_MAX_SETTING}")
    if sampler.arguments.keys() & {"batch_size", "num_images_per_prompt"}:
        raise InputError("a profile cannot set the number of images")


def build_pipeline(sampler: Sampler, shipment: Shipment, components: Mapping[str, Any]) -> Any:
    require_runnable(sampler)
    kind = allowed.pipeline_class(sampler.pipeline)
    parameters = inspect.signature(kind).parameters
    if unknown := components.keys() - parameters.keys():
        raise InputError(f"{sampler.pipeline} has no {', '.join(sorted(unknown))}")
    options = {
        "add_watermarker": False,
        "force_zeros_for_empty_prompt": shipment.force_zeros_for_empty_prompt,
        "requires_safety_checker": False,
    }
    given: dict[str, Any] = {
        name: None for name, each in parameters.items() if each.default is each.empty
    }
    given |= {name: value for name, value in options.items() if name in parameters}
    try:
        pipe = kind(**given | dict(components) | {"scheduler": build_scheduler(sampler)})
    except Exception as error:
        raise InputError(f"{sampler.pipeline} cannot be built ({type(error).__name__})") from None
    # Some pipelines replace or amend the scheduler that they are given.
    pipe.scheduler = build_scheduler(sampler)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def build_scheduler(sampler: Sampler) -> Any:
    return allowed.scheduler_class(sampler.scheduler)(**sampler.scheduler_config)


def _construct(network: Network) -> Any:
    kind = allowed.network_class(network.kind)
    if network.kind in allowed.DIFFUSERS_NETWORKS:
        return kind(**network.config)
    # Only the architecture's own settings. Others can name code, such as a kernel on a hub.
    defaults = kind.config_class().to_dict()
    own = defaults.keys() - transformers.PreTrainedConfig().to_dict().keys()
    settings = {
        # A description has 1.0 as 1, which transformers refuses.
        name: float(value) if isinstance(defaults[name], float) else value
        for name, value in network.config.items()
        if name in own
    }
    return kind(kind.config_class(**settings))


@contextmanager
def _few_layers() -> Iterator[None]:
    layers = count()

    def counted(*_: object) -> None:
        if next(layers) > _MAX_LAYERS:
            raise InputError(f"its config asks for more than {_MAX_LAYERS} layers")

    with register_module_module_registration_hook(counted):
        yield


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value
