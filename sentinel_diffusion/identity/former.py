"""Version 1 of the digest, which stored data still names, and which prompt encoders keep.

It covers each component as it is loaded, with the names and scales of its adapters.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import torch

from sentinel_diffusion.contents import (
    config_of,
    digest_of,
    network_digest,
    tensors_of,
    tokenizer_settings,
    uncompiled,
    without_provenance,
)
from sentinel_diffusion.settings import plain

# A server could leave these out, and an inspection gets only their digests.
OPTIONAL = ("image_encoder", "safety_checker")

# What transformers 5.27 has in these encoders' configs. A later release may add to them.
_SETTINGS_THEN = {
    "bert": (
        "add_cross_attention attention_probs_dropout_prob bos_token_id classifier_dropout "
        "eos_token_id hidden_act hidden_dropout_prob hidden_size initializer_range "
        "intermediate_size is_decoder layer_norm_eps max_position_embeddings model_type "
        "num_attention_heads num_hidden_layers pad_token_id tie_word_embeddings type_vocab_size "
        "use_cache vocab_size "
    ),
    "clip_text_model": (
        "attention_dropout bos_token_id eos_token_id hidden_act hidden_size initializer_factor "
        "initializer_range intermediate_size layer_norm_eps max_position_embeddings model_type "
        "num_attention_heads num_hidden_layers pad_token_id projection_dim vocab_size "
    ),
    "mpnet": (
        "attention_probs_dropout_prob bos_token_id eos_token_id hidden_act hidden_dropout_prob "
        "hidden_size initializer_range intermediate_size layer_norm_eps max_position_embeddings "
        "model_type num_attention_heads num_hidden_layers pad_token_id "
        "relative_attention_num_buckets tie_word_embeddings vocab_size "
    ),
    "t5": (
        "classifier_dropout d_ff d_kv d_model dense_act_fn dropout_rate eos_token_id "
        "feed_forward_proj initializer_factor is_decoder is_encoder_decoder is_gated_act "
        "layer_norm_epsilon model_type num_decoder_layers num_heads num_layers pad_token_id "
        "relative_attention_max_distance relative_attention_num_buckets scale_decoder_outputs "
        "tie_word_embeddings use_cache vocab_size "
    ),
}


def former_config(network: torch.nn.Module) -> dict[str, Any] | None:
    config = getattr(uncompiled(network), "config", None)
    if config is None or not hasattr(config, "to_diff_dict"):
        return config_of(network)
    settings = without_provenance(config.to_diff_dict())
    if config.model_type not in _SETTINGS_THEN:
        return settings
    defaults = without_provenance(type(config)().to_diff_dict())
    then = _SETTINGS_THEN[config.model_type].split()
    added = {name: value for name, value in defaults.items() if name not in then}
    return {name: value for name, value in settings.items() if (name, value) not in added.items()}


def former_tokenizer(tokenizer: Any) -> dict[str, Any]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer_settings(tokenizer) | {"vocabulary": tokenizer.get_vocab()}
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    # Each call sets these two.
    backend |= {"padding": None, "truncation": None}
    return tokenizer_settings(tokenizer) | {"backend": backend}


def former_component_digests(components: Mapping[str, Any]) -> dict[str, str]:
    digests = {}
    for name, each in components.items():
        if isinstance(each, torch.nn.Module):
            digests[name] = network_digest(former_config(each), _adapters(each), tensors_of(each))
        elif hasattr(each, "get_vocab"):
            digests[name] = digest_of(former_tokenizer(each))
    return digests


def former_digests(components: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    """The digest with and without each optional component, and the digests of those it has."""
    digests = former_component_digests(components)
    optional = {name: digests.pop(name) for name in OPTIONAL if name in digests}
    for count in range(len(optional) + 1):
        for present in map(dict, combinations(optional.items(), count)):
            yield digest_of(digests | present), present


def _adapters(network: torch.nn.Module) -> list[Any]:
    names = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    return [
        [plain(getattr(layer, name, None)) for name in names]
        for layer in network.modules()
        if hasattr(type(layer), "adapter_layer_names")
    ]
