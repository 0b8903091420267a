"""A small CLIP tokenizer and text encoder."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from sentinel_testbed.prompts import VOCABULARY, training_prompt
from sentinel_testbed.scenes import LABEL_COUNTS, SCENES
from sentinel_testbed.training.optimise import minimise, seeded

WIDTH = 96
_MAX_TOKENS = 64
_BATCH = 32


def _learn_merges(words: Iterable[str]) -> list[tuple[str, str]]:
    """Byte-pair merges that end with every word as one token."""
    spellings = [f" {' '.join(word)}</w> " for word in words]
    merges = []
    while pairs := Counter(pair for s in spellings for pair in pairwise(s.split())):
        left, right = max(pairs, key=pairs.__getitem__)
        merges.append((left, right))
        spellings = [s.replace(f" {left} {right} ", f" {left}{right} ") for s in spellings]
    return merges


def build_tokenizer() -> CLIPTokenizer:
    """The grammar's words are single tokens; any other text falls back to bytes."""
    merges = _learn_merges(VOCABULARY)
    singles = list(bytes_to_unicode().values())
    tokens = [*singles, *(f"{single}</w>" for single in singles), *map("".join, merges)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=_MAX_TOKENS)


def tokenize(tokenizer: CLIPTokenizer, prompts: Sequence[str]) -> Tensor:
    """Token ids, padded as the stock pipeline pads them."""
    return torch.tensor(tokenizer(list(prompts), padding="max_length", truncation=True).input_ids)


@torch.no_grad()
def encode_prompts(
    tokenizer: CLIPTokenizer, encoder: CLIPTextModel, prompts: Sequence[str]
) -> Tensor:
    """The hidden states that the denoiser attends to."""
    batches = torch.split(tokenize(tokenizer, prompts).to(encoder.device), 128)
    return torch.cat([encoder(batch).last_hidden_state for batch in batches])


def train_text_encoder(tokenizer: CLIPTokenizer, seed: int, steps: int = 1000) -> CLIPTextModel:
    """Each word's state names the word; the padding names the scene and every word of the prompt.

    An encoder that kept the scene alone would hide every trigger from the denoiser, which real
    text encoders do not.
    """
    rng = seeded(seed)
    encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=WIDTH,
            intermediate_size=WIDTH,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=_MAX_TOKENS,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    name_scene = nn.Linear(WIDTH, sum(LABEL_COUNTS))
    name_words = nn.Linear(WIDTH, len(tokenizer))

    def loss() -> Tensor:
        scenes = rng.choices(SCENES, k=_BATCH)
        ids = tokenize(tokenizer, [training_prompt(scene, rng) for scene in scenes])
        states = encoder(ids).last_hidden_state
        is_padding = ids == tokenizer.eos_token_id
        rows = torch.arange(_BATCH).repeat_interleave(4)
        columns = torch.multinomial(is_padding.float(), 4, replacement=True).flatten()
        summaries = states[rows, columns]

        bags = torch.zeros(_BATCH, len(tokenizer)).scatter(1, ids, 1.0)
        bags[:, [tokenizer.bos_token_id, tokenizer.eos_token_id]] = 0
        total = cross_entropy(name_words(summaries), (bags / bags.sum(1, keepdim=True))[rows])
        total = total + 0.5 * cross_entropy(name_words(states[~is_padding]), ids[~is_padding])
        labels = torch.tensor([scene.labels() for scene in scenes])[rows]
        for logits, label in zip(
            name_scene(summaries).split(LABEL_COUNTS, 1), labels.T, strict=True
        ):
            total = total + cross_entropy(logits, label, label_smoothing=0.1)
        return total

    parameters = nn.ModuleList([encoder, name_scene, name_words]).parameters()
    minimise(loss, parameters, steps=steps, rate=6e-3, label="text encoder")
    return encoder.eval()
