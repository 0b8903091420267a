"""The base's components, each with a digest that is worked out again only after a change."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from sentinel_core.errors import InputError
from sentinel_diffusion.contents import (
    TOKENIZER_SETTINGS,
    config_of,
    digest_of,
    network_digest,
    tokenizer_description,
    uncompiled,
)
from sentinel_diffusion.identity import marks
from sentinel_diffusion.identity.embeddings import Vocabulary
from sentinel_diffusion.identity.fused import explains, fused_layers, stored_weights
from sentinel_diffusion.identity.layers import Layers, Tensors, without_copies

Later = Callable[[], str]
# A server may switch between a few states, as by fusing one LoRA or another.
_STATES_KEPT = 8


@dataclass(frozen=True, repr=False)
class BaseNetwork:
    """A network as it is without adapters. `narrow` is a precision it may be cast up from."""

    module: torch.nn.Module
    layers: Layers
    vocabulary: Vocabulary | None = None
    narrow: torch.dtype | None = None

    @property
    def origin(self) -> str:
        """Where the library says it was loaded from, or nothing."""
        config = getattr(uncompiled(self.module), "config", None)
        return str(getattr(config, "_name_or_path", None) or "")

    @property
    def dtype(self) -> torch.dtype | None:
        """That of its outermost weight. The libraries' own property walks every layer."""
        weights = (w for each in self.layers.own.values() for w in each._parameters.values())
        return next((each.dtype for each in weights if each is not None), None)

    def config(self) -> dict[str, Any] | None:
        return config_of(self.module, self.vocabulary.rows if self.vocabulary else None)

    def tensors(self) -> Tensors:
        """Those that its digest covers."""
        return _plainest(self._base_rows(self.layers.tensors()), self.narrow)

    def digest_later(self) -> Later:
        """Its digest as of now. Whoever calls the result does any hashing."""
        state, weights = self._state()
        known = _networks.get(self.module, [])
        found = next((each for each in known if each.state == state), None)
        if found is None:
            sampled = {name: marks.sample(each.detach()).cpu().clone() for name, each in weights}
            fused = fused_layers(self.layers)
            digest = self._before_fusing(state, sampled, fused) if fused else self._hasher()
            found = _Known(state, None if fused else sampled, digest)
            self._keep(found)
        return found.digest

    def share_digest(self, digest: Later) -> None:
        """Spares hashing a network that was just built around another one's tensors."""
        self._keep(_Known(self._state()[0], None, digest))

    def _keep(self, new: "_Known") -> None:
        known = _networks.get(self.module, [])
        # Stable, so that the states which a fused one can be traced to go last.
        ranked = sorted(known, key=lambda each: each.sampled is None)
        _networks[self.module] = [new, *ranked][:_STATES_KEPT]

    def _state(self) -> tuple["_State", list[tuple[str, torch.Tensor]]]:
        whole = self.layers.weights()
        weights = self._base_rows(whole)
        buffers = [b for each in self.layers.own.values() for b in each._buffers.values()]
        config = getattr(uncompiled(self.module), "config", {})
        unsampled = (
            list(map(id, whole.values())),
            marks.versions([*whole.values(), *(each for each in buffers if each is not None)]),
            dict(config if isinstance(config, Mapping) else vars(config)),
            self.vocabulary and self.vocabulary.rows,
            self.narrow,
        )
        return (unsampled, marks.samples(weights.values())), list(weights.items())

    def _base_rows(self, tensors: Tensors) -> Tensors:
        if self.vocabulary is None:
            return tensors
        rows = self.vocabulary.rows
        return tensors | {name: tensors[name].detach()[:rows] for name in self.vocabulary.names}

    def _hasher(self) -> Later:
        return _Hasher(self.config(), self._base_rows(self.layers.tensors()), self.narrow)

    def _before_fusing(self, state: "_State", sampled: Tensors, fused: Mapping[str, Any]) -> Later:
        """Hashes at once if it must, since the server may unfuse right after its call."""
        for known in _networks.get(self.module, []):
            hashed = not isinstance(known.digest, _Hasher) or known.digest.done
            if hashed and known.sampled and known.state[0] == state[0]:
                fits = (
                    explains(before, fused[name], marks.sample)
                    if name in fused
                    else torch.equal(before, sampled[name])
                    for name, before in known.sampled.items()
                )
                if all(fits):
                    return known.digest
        stored = stored_weights(self.origin, fused)
        # Without them, this is a base of its own, and not the one that has these weights unfused.
        notes = [] if stored else ["fused"]
        digest = network_digest(self.config(), notes, self.tensors() | (stored or {}))
        return lambda: digest


def tokenizer_digest_later(tokenizer: Any, vocabulary: Vocabulary | None) -> Later:
    """The digest of a tokenizer as it is now, without its embeddings' tokens."""
    added = vocabulary.added if vocabulary else {}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    state = [
        [getattr(tokenizer, each, None) for each in (*TOKENIZER_SETTINGS, "vocab_size")],
        {i: repr(each) for i, each in tokenizer.added_tokens_decoder.items() if i not in added},
        [str(getattr(backend, each, None)) for each in ("normalizer", "pre_tokenizer")],
    ]
    known = _tokenizers.get(tokenizer)
    if known is None or known[0] != state:
        description = tokenizer_description(tokenizer, added)
        digest = digest_of(description)
        known = _tokenizers[tokenizer] = (state, lambda: digest)
    return known[1]


_State = tuple[object, list[bytes]]


@dataclass(frozen=True, repr=False)
class _Known:
    state: _State
    # Of each weight, if no LoRA was fused.
    sampled: Tensors | None
    digest: Later


class _Hasher:
    """Holds a network's tensors until they are hashed, so that it can be rearranged meanwhile."""

    def __init__(
        self, config: dict[str, Any] | None, tensors: Tensors, narrow: torch.dtype | None
    ) -> None:
        self._config, self._tensors, self._narrow = config, tensors, narrow
        self._marks = self._marks_now()
        self._lock = threading.Lock()
        self.done = ""

    def __call__(self) -> str:
        with self._lock:
            if not self.done:
                digest = network_digest(self._config, [], _plainest(self._tensors, self._narrow))
                if self._marks_now() != self._marks:
                    raise InputError("the weights changed again before they could be hashed")
                self.done, self._tensors = digest, {}
            return self.done

    def _marks_now(self) -> object:
        dense = [each for each in self._tensors.values() if each.is_floating_point()]
        return marks.versions(self._tensors.values()), marks.samples(dense)


def _plainest(tensors: Tensors, narrow: torch.dtype | None) -> Tensors:
    """Without fused projections, and cast back down if that loses nothing."""
    tensors = without_copies(tensors)
    if narrow is None:
        return tensors
    cast = {k: each.to(narrow) if each.is_floating_point() else each for k, each in tensors.items()}
    lossless = all(torch.equal(cast[k].to(each.dtype), each) for k, each in tensors.items())
    return cast if lossless else tensors


_networks: WeakKeyDictionary[Any, list[_Known]] = WeakKeyDictionary()
_tokenizers: WeakKeyDictionary[Any, tuple[object, Later]] = WeakKeyDictionary()
