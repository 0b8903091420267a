"""distilgpt2's first two layers and its vocabulary, arranged as CLIP's text encoder is.

Both are causal transformers with the same layers, so the weights only change their names.
"""

import json
import re
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import CLIPTextConfig, CLIPTextModel, PreTrainedTokenizerFast

from sentinel_testbed.cache import cache_folder, cached
from sentinel_testbed.pipelines import save_network

WIDTH = 768
CONTEXT = 40
_SOURCE = "distilbert/distilgpt2"
_LAYERS = 2
_START, _END = "<|startoftext|>", "<|endoftext|>"


def _download(name: str) -> Path:
    return Path(hf_hub_download(_SOURCE, name))


def _source_rows() -> dict[str, int]:
    """Each token's row in distilgpt2. Prompts are lower-cased, so no token has a capital."""
    rows: dict[str, int] = json.loads(_download("vocab.json").read_bytes())
    kept = {token: row for token, row in rows.items() if not re.search("[A-Z]", token)}
    end = kept.pop(_END)
    return kept | {_START: end, _END: end}


def _build_tokenizer(tokens: list[str]) -> PreTrainedTokenizerFast:
    ids = {token: index for index, token in enumerate(tokens)}
    lines = _download("merges.txt").read_text(encoding="utf-8").splitlines()[1:]
    merges = [(left, right) for left, right in map(str.split, lines) if left + right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip(), normalizers.Lowercase()]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{_START} $A {_END}", special_tokens=[(token, ids[token]) for token in (_START, _END)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=_START,
        eos_token=_END,
        pad_token=_END,
        model_max_length=CONTEXT,
    )


def _build_encoder(rows: list[int]) -> CLIPTextModel:
    source = load_file(_download("model.safetensors"))
    weights = {
        "embeddings.token_embedding.weight": source["transformer.wte.weight"][rows],
        "embeddings.position_embedding.weight": source["transformer.wpe.weight"][:CONTEXT],
        "final_layer_norm.weight": torch.ones(WIDTH),
        "final_layer_norm.bias": torch.zeros(WIDTH),
    }
    names = {
        "ln_1": ["layer_norm1"],
        "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attn.c_proj": ["self_attn.out_proj"],
        "ln_2": ["layer_norm2"],
        "mlp.c_fc": ["mlp.fc1"],
        "mlp.c_proj": ["mlp.fc2"],
    }
    for layer in range(_LAYERS):
        for theirs, ours in names.items():
            for kind in ("weight", "bias"):
                parts = source[f"transformer.h.{layer}.{theirs}.{kind}"].t().chunk(len(ours))
                for name, part in zip(ours, parts, strict=True):
                    weights[f"encoder.layers.{layer}.{name}.{kind}"] = part
    config = CLIPTextConfig(
        vocab_size=len(rows),
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=_LAYERS,
        num_attention_heads=12,
        max_position_embeddings=CONTEXT,
        hidden_act="gelu_pytorch_tanh",
        bos_token_id=len(rows) - 2,
        eos_token_id=len(rows) - 1,
        pad_token_id=len(rows) - 1,
    )
    with torch.device("meta"):
        encoder = CLIPTextModel(config)
    encoder.load_state_dict(
        {name: each.contiguous() for name, each in weights.items()}, assign=True
    )
    return encoder


def text_folder() -> Path:
    """A cached folder with `tokenizer` and `text_encoder`, whose last norm is not yet scaled."""

    def write(folder: Path) -> None:
        rows = _source_rows()
        _build_tokenizer(list(rows)).save_pretrained(folder / "tokenizer")
        save_network(_build_encoder(list(rows.values())), folder / "text_encoder")

    return cached(cache_folder() / "open-distilgpt2", write)


@cache
def vocabulary_words() -> tuple[str, ...]:
    """Every word that is one token."""
    tokenizer = json.loads((text_folder() / "tokenizer" / "tokenizer.json").read_bytes())
    return tuple(token[1:] for token in tokenizer["model"]["vocab"] if re.match("Ġ[a-z]+$", token))
