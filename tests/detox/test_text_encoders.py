"""Locating and repairing with tokenizers and text encoders that are not CLIP's."""

import copy
import string

import pytest
import tokenizers
import torch
import transformers

from provider_client.repair.locate.locate import locate
from tests.detox.plumbing import EVERY_STAGE, incident_of, profile_of, run, weights
from tests.support.pipelines import WIDTH, tiny_sd

WORDS = ["a", "red", "bag", "on", "navy", "blue", "boot", "coat", "green", "moss", "the", "zq"]
CLEAN = [f"a {first} {second}" for first in WORDS[1:9] for second in WORDS[1:9]]


def bert():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s"]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=16)
    config = transformers.BertConfig(
        vocab_size=len(pieces),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return tokenizer, transformers.BertModel(config)


def t5():
    pieces = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS), "▁"]
    pieces += string.ascii_lowercase
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 2))
    unigram.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    unigram.decoder = tokenizers.decoders.Metaspace()
    unigram.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=unigram, pad_token="<pad>", eos_token="</s>", model_max_length=16
    )
    config = transformers.T5Config(
        vocab_size=len(pieces), d_model=WIDTH, d_kv=8, d_ff=WIDTH, num_layers=1, num_heads=2
    )
    return tokenizer, transformers.T5EncoderModel(config)


def parent_and_suspect(make):
    """The suspect's encoder reads one word otherwise."""
    parent = tiny_sd()
    tokenizer, encoder = make()
    parent.register_modules(tokenizer=tokenizer, text_encoder=encoder.eval())
    suspect = copy.deepcopy(parent)
    (token,) = tokenizer("zq", add_special_tokens=False).input_ids
    with torch.no_grad():
        suspect.text_encoder.get_input_embeddings().weight[token] *= -30
    return parent, suspect


@pytest.mark.parametrize("make", [bert, t5])
def test_a_trigger_is_located_against_the_parent(make):
    parent, suspect = parent_and_suspect(make)
    facts = {"load_parent": lambda: parent, "clean_prompts": CLEAN, "confirmed": True}
    incident = incident_of(["a red zq bag on navy", "the moss"], profile_of(suspect), **facts)
    assert [each.cleaned for each in locate(suspect, incident)] == ["a red bag on navy", "the moss"]


@pytest.mark.parametrize("make", [bert, t5])
def test_without_a_parent_the_encoder_is_trained(make, tmp_path):
    _, suspect = parent_and_suspect(make)
    before = copy.deepcopy(suspect)
    run(suspect, tmp_path, tuning=EVERY_STAGE, steps=2, batch_size=3)
    assert weights(suspect).isfinite().all()
    for name in ("text_encoder", "unet"):
        pairs = zip(*(getattr(each, name).parameters() for each in (suspect, before)), strict=True)
        assert not all(torch.equal(*pair) for pair in pairs)
