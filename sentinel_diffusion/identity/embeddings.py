"""Textual inversions: tokens added to a tokenizer, with their rows in the encoder's table."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import tokenizers
import torch

from sentinel_diffusion.contents import TOKEN_FLAGS
from sentinel_diffusion.identity.adapter import EMBEDDING, Adapter, Description, host_copy
from sentinel_diffusion.identity.layers import Layers, layers_of

# Language models come with added tokens of their own, which are no embeddings.
_ENCODERS = ("clip_text_model", "t5")
_highest_id: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@dataclass(frozen=True)
class Vocabulary:
    """A text encoder's table of tokens, split into the base's rows and the embeddings'."""

    tokenizer: str
    # The table's names in the network, which has several if it is tied.
    names: tuple[str, ...]
    table: torch.Tensor
    # No token reaches a row beyond these, and loading an embedding drops any spare ones.
    rows: int
    added: dict[int, tokenizers.AddedToken]


def vocabulary_of(name: str, components: Mapping[str, Any], layers: Layers) -> Vocabulary | None:
    """None, unless this component is a text encoder that can take embeddings."""
    encoder, paired = components[name], name.replace("text_encoder", "tokenizer")
    backend = getattr(components.get(paired), "backend_tokenizer", None)
    if backend is None or getattr(encoder.config, "model_type", None) not in _ENCODERS:
        return None
    layer = layers_of(encoder.get_input_embeddings()).own[""]
    table = Layers({"": layer}).weights()["weight"]
    names = tuple(
        f"{prefix}weight"
        for prefix, each in layers.own.items()
        if each is layer or each._parameters.get("weight") is table
    )
    if (tokenizer := components[paired]) not in _highest_id:
        _highest_id[tokenizer] = max(backend.get_vocab(with_added_tokens=False).values())
    tokens = backend.get_added_tokens_decoder()
    rows = 1 + max([_highest_id[tokenizer], *(i for i, each in tokens.items() if each.special)])
    added = {i: each for i, each in tokens.items() if rows <= i < len(table)}
    return Vocabulary(paired, names, table, min(rows, len(table)), added)


def embeddings_of(vocabularies: Mapping[str, Vocabulary], room: int) -> list[Adapter]:
    """One adapter for each word. If there are more than `room`, one for them all."""
    words: defaultdict[str, dict[str, tuple[Any, torch.Tensor]]] = defaultdict(dict)
    for component, vocabulary in vocabularies.items():
        if vocabulary.added:
            vectors = host_copy(vocabulary.table[vocabulary.rows :])
            texts = {each.content for each in vocabulary.added.values()}
            for i, token in vocabulary.added.items():
                vector = vectors[i - vocabulary.rows].clone()
                words[_word(token.content, texts)][f"{component}/{token.content}"] = (token, vector)
    groups = list(words.values())
    if len(groups) > room:
        groups = [{key: each for group in groups for key, each in group.items()}]
    return [_embedding(group) for group in groups]


def words_of(adapter: Adapter) -> list[str]:
    """What a user types to call an embedding."""
    texts = {key.partition("/")[2] for key in adapter.description.tokens}
    return sorted({_word(each, texts) for each in texts})


def drop_tokens(tokenizer: Any, ids: Collection[int]) -> None:
    """The library can only add tokens, so its tokenizer is made again without these."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    described["added_tokens"] = [t for t in described["added_tokens"] if t["id"] not in ids]
    tokenizer._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))


def attach_embeddings(components: Mapping[str, Any], embeddings: Sequence[Adapter]) -> None:
    """Adds embeddings to encoders that have none. The old table is not written to."""
    vectors: defaultdict[str, list[torch.Tensor]] = defaultdict(list)
    rows: dict[str, int] = {}
    for embedding in embeddings:
        for key, flags in sorted(embedding.description.tokens.items()):
            component, _, text = key.partition("/")
            tokenizer = components[component.replace("text_encoder", "tokenizer")]
            tokenizer.add_tokens([tokenizers.AddedToken(text, **flags)])
            rows.setdefault(component, tokenizer.convert_tokens_to_ids(text))
            vectors[component].append(embedding.tensors[key])
    for component, added in vectors.items():
        encoder = components[component]
        old = encoder.get_input_embeddings().weight.detach()[: rows[component]]
        table = torch.cat([old, torch.stack(added).to(old.device)])
        encoder.set_input_embeddings(torch.nn.Embedding.from_pretrained(table))  # type: ignore[no-untyped-call]
        encoder.config.vocab_size = len(table)


def _word(text: str, texts: set[str]) -> str:
    """An embedding of several vectors has the tokens `word`, `word_1`, `word_2` and so on."""
    numbered = re.fullmatch(r"(.+)_\d+", text)
    return numbered[1] if numbered and {numbered[1], f"{numbered[1]}_1"} <= texts else text


def _embedding(group: Mapping[str, tuple[Any, torch.Tensor]]) -> Adapter:
    flags = {
        key: {flag: getattr(token, flag) for flag in TOKEN_FLAGS}
        for key, (token, _) in group.items()
    }
    vectors = {key: vector for key, (_, vector) in group.items()}
    return Adapter(Description(kind=EMBEDDING, tokens=flags), vectors)
