"""A model's identity: its base and its active adapters, by content. See docs/guides/models.md."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from sentinel_core.documents.model import ModelParts
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS
from sentinel_diffusion.contents import digest_of
from sentinel_diffusion.identity.base import BaseNetwork, Later, tokenizer_digest_later
from sentinel_diffusion.identity.embeddings import Vocabulary, embeddings_of, vocabulary_of
from sentinel_diffusion.identity.layers import layers_of
from sentinel_diffusion.identity.lora import active_loras

# They steer a run by an image. `adapter` is a T2I-Adapter.
_FOR_OTHER_INPUTS = ("adapter", "controlnet")
# A prompt's way to its image leads through none of these.
_OUTSIDE = (*_FOR_OTHER_INPUTS, "feature_extractor", "image_encoder", "safety_checker")
DENOISERS = ("unet", "transformer")
_HALF_PRECISIONS = {torch.float16, torch.bfloat16}


class Snapshot:
    """A model as it is now, whatever is loaded or unloaded afterwards.

    Taking one is cheap while nothing changes. A changed base is hashed by whoever first asks for
    `parts`, which fails if its weights have been overwritten again by then.
    """

    def __init__(self, components: Mapping[str, Any]) -> None:
        self.networks = _networks(components)
        self.vocabularies: dict[str, Vocabulary] = {
            name: each.vocabulary for name, each in self.networks.items() if each.vocabulary
        }
        self._digests = {name: each.digest_later() for name, each in self.networks.items()}
        paired = {each.tokenizer: each for each in self.vocabularies.values()}
        for name, each in components.items():
            if name not in _OUTSIDE and hasattr(each, "get_vocab"):
                self._digests[name] = tokenizer_digest_later(each, paired.get(name))

        layers = {name: each.layers for name, each in self.networks.items()}
        self.loras, self.scales = active_loras(layers)
        self.embeddings = embeddings_of(self.vocabularies, LIMITS.adapters - len(self.loras))
        self.adapters = [*self.loras, *self.embeddings]
        if len(self.adapters) > LIMITS.adapters:
            raise InputError(f"a model can have at most {LIMITS.adapters} active adapters")

        self.other_inputs = [name for name in _FOR_OTHER_INPUTS if components.get(name) is not None]
        if any(each.has_ip_adapter for each in layers.values()):
            self.other_inputs.append("ip_adapter")

    @property
    def dtype(self) -> str:
        """The denoiser's precision."""
        found = [self.networks[name].dtype for name in DENOISERS if name in self.networks]
        return str(found[0] if found else torch.float32).removeprefix("torch.")

    @cached_property
    def components(self) -> dict[str, str]:
        """The digest of each component of the base."""
        return {name: digest() for name, digest in self._digests.items()}

    @cached_property
    def parts(self) -> ModelParts:
        adapters = sorted({each.digest for each in self.adapters})
        return ModelParts(digest_of(self.components), tuple(adapters))

    def share_digests(self, twins: Mapping[str, Any]) -> None:
        """Spares hashing components that were just built around this base's tensors."""
        for name, network in _networks(twins).items():
            network.share_digest(self._digests[name])


def model_parts(pipe: Any) -> ModelParts:
    """The pipeline's base and active adapters. Its scheduler belongs to the profile."""
    return Snapshot(pipe.components).parts


def model_digest(pipe: Any) -> str:
    return model_parts(pipe).digest


def model_digest_later(pipe: Any) -> Later:
    """The digest as of now, leaving any hashing of the base to whoever calls the result."""
    snapshot = Snapshot(pipe.components)
    return lambda: snapshot.parts.digest


def components_digest(components: Mapping[str, Any]) -> str:
    return Snapshot(components).parts.digest


def _networks(components: Mapping[str, Any]) -> dict[str, BaseNetwork]:
    networks = {}
    for name, module in components.items():
        if name not in _OUTSIDE and isinstance(module, torch.nn.Module):
            layers = layers_of(module)
            vocabulary = vocabulary_of(name, components, layers) if "text_encoder" in name else None
            networks[name] = BaseNetwork(module, layers, vocabulary)
    # SDXL decodes in float32, and casts its VAE up for that, in each call or for good.
    halves = {networks[name].dtype for name in DENOISERS if name in networks} & _HALF_PRECISIONS
    if halves and "vae" in networks:
        networks["vae"] = replace(networks["vae"], narrow=halves.pop())
    return networks
