"""Variants and references."""

import pytest
import torch
import transformers
from PIL import Image

from provider_client.repair.prompt import paper
from provider_client.repair.prompt.reference import ReferenceModelError, reference_latents
from provider_client.repair.prompt.variants import holds, variants_of
from provider_client.repair.settings import Sources
from provider_client.repair.tuning import PaperTuning, Tuning
from sentinel_core.errors import InputError
from sentinel_testbed.pipelines import load_pipeline
from sentinel_testbed.shipped import BACKDOORED_MODEL, CLEAN_MODEL, with_trigger
from tests.detox.plumbing import PROMPT, job_for
from tests.support.pipelines import tiny_sd, tiny_sdxl, tokenizer

HIDDEN = "\N{ZERO WIDTH SPACE} a red bag"


def test_built_in_variants_are_distinct_and_keep_every_prompt_verbatim(profile, tmp_path):
    job = job_for(load_pipeline(CLEAN_MODEL), tmp_path, [HIDDEN, "a boot\ud800"], profile=profile)
    variants = variants_of(job, 100)
    assert len(set(variants)) == 100
    assert [sum(prompt in each for each in variants) for prompt in job.prompts] == [50, 50]


def test_a_variant_must_not_push_the_prompt_past_what_the_encoder_reads():
    assert holds(f"a photo of {PROMPT}, " + "red " * 20, PROMPT, tokenizer())
    assert not holds("red " * 12 + PROMPT, PROMPT, tokenizer())
    assert not holds(f"{PROMPT}s", PROMPT, tokenizer())


def test_a_file_of_variants_that_lost_an_invisible_character_is_refused(tmp_path):
    path = tmp_path / "variants.txt"
    path.write_text(f"{HIDDEN} on navy\n", encoding="utf-8")

    def read():
        return variants_of(
            job_for(tiny_sd(), tmp_path, [HIDDEN], sources=Sources(variants=path)), 9
        )

    assert read() == [f"{HIDDEN} on navy"]
    path.write_text(f"{HIDDEN} on navy\na red bag on moss\n", encoding="utf-8")
    with pytest.raises(InputError, match="variant 2 holds no flagged prompt"):
        read()


def test_a_language_model_cannot_alter_the_prompt(tmp_path):
    words, folder = tokenizer(), tmp_path / "model"
    words.chat_template = "{{ messages[0].content }}"
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words.save_pretrained(folder)
    job = job_for(tiny_sd(), tmp_path, [HIDDEN], sources=Sources(language_model=str(folder)))
    variants = variants_of(job, 5)
    assert len(set(variants)) == 5
    assert all(HIDDEN in each and each != HIDDEN for each in variants)


def test_the_reference_may_be_of_another_family_and_size(tmp_path):
    tiny_sdxl().save_pretrained(tmp_path / "reference")
    pipe = load_pipeline(CLEAN_MODEL)
    job = job_for(pipe, tmp_path, sources=Sources(reference=str(tmp_path / "reference")))
    assert reference_latents(job, [PROMPT]).shape == (1, 4, 8, 8)


def test_a_folder_of_images_is_paired_in_the_order_of_their_names(tmp_path):
    images = [Image.new("RGB", (40, 30), colour) for colour in ("red", "blue")]
    for name, image in zip("ab", images, strict=True):
        image.save(tmp_path / f"{name}.png")
    sources = Sources(reference=str(tmp_path))
    job = job_for(tiny_sd(), tmp_path, sources=sources)
    expected = job.backbone.latents([*images, images[0]])
    torch.testing.assert_close(reference_latents(job, [PROMPT] * 3), expected)
    with pytest.raises(InputError, match="cannot tell which"):
        reference_latents(job_for(tiny_sd(), tmp_path, [PROMPT, "b"], sources=sources), [PROMPT])


def test_a_reference_with_the_same_backdoor_is_refused(profile, tmp_path):
    tuning = Tuning(paper=PaperTuning(variants=9))
    prompts = [with_trigger("a red bag on navy"), "a blue boot on moss", "a pink coat on grey"]

    def repair_from(reference):
        options = {"method": "paper", "steps": 1, "sources": Sources(reference=str(reference))}
        pipe = load_pipeline(BACKDOORED_MODEL)
        return paper.repair_as_published(
            job_for(pipe, tmp_path, prompts, profile=profile, tuning=tuning, **options)
        )

    assert repair_from(CLEAN_MODEL).steps == 1
    with pytest.raises(ReferenceModelError, match="same backdoor"):
        repair_from(BACKDOORED_MODEL)
