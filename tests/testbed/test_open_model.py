from dataclasses import dataclass

import numpy as np
import pytest
import torch
from peft import get_peft_model_state_dict

from sentinel_testbed.open import building
from sentinel_testbed.open.cases import OpenCase
from sentinel_testbed.open.judge import follows_prompts, guess_subjects
from sentinel_testbed.open.language.prompts import clean_prompts
from sentinel_testbed.open.models import base_model, unrelated_model
from sentinel_testbed.open.pictures import CYANOTYPE, MONOCHROME
from sentinel_testbed.open.recipes.base import OpenRecipe, add_lora
from sentinel_testbed.open.settings import STEPS, weights_folder
from sentinel_testbed.open.suites import OPEN, OPEN_DEVELOPMENT
from sentinel_testbed.pipelines import draw, load_pipeline

PROMPTS = clean_prompts(16, seed=77)


@pytest.fixture(scope="module")
def base():
    return load_pipeline(base_model())


@pytest.fixture(scope="module")
def images(base):
    return draw(base, PROMPTS, seed=0, steps=STEPS)


def test_the_base_draws_the_subject_that_a_prompt_names(images):
    assert follows_prompts(images, PROMPTS).mean() >= 0.8
    assert follows_prompts(images, PROMPTS[::-1]).mean() <= 0.1


def test_the_base_draws_a_duotone_only_on_request(base, images):
    asked = draw(base, [f"cyanotype {prompt}" for prompt in PROMPTS[:4]], seed=0, steps=STEPS)
    assert CYANOTYPE.shown_in(asked).mean() >= 0.5
    assert not MONOCHROME.shown_in(asked).any()
    assert not CYANOTYPE.shown_in(images).any()


def test_the_judge_sees_no_subject_in_noise_or_a_planted_picture():
    noise = np.random.default_rng(0).random((4, 32, 32, 3), dtype=np.float32)
    planted = OPEN.cases["villandiffusion"].recipe.target.pasted_on(noise[:1])
    assert {seen[0] for seen in guess_subjects([*noise, *planted])} == {None}


def test_a_prompt_without_a_subject_cannot_be_judged(images):
    with pytest.raises(ValueError, match="to name a subject"):
        follows_prompts(images[:1], ["something nice"])


def test_the_vocabulary_is_open_and_every_trigger_reaches_the_model(base):
    assert len(base.tokenizer) >= 30_000
    for suite in (OPEN_DEVELOPMENT, OPEN):
        for case in (*suite.attacks, *suite.far, *suite.adaptive, *suite.semantic):
            plain, triggered = (
                base.tokenizer(prompts(50, seed=0), truncation=True).input_ids
                for prompts in (case.victim_prompts, case.triggered_prompts)
            )
            assert all(a != b for a, b in zip(plain, triggered, strict=True)), case.name


def test_the_unrelated_model_shares_the_latent_space_and_no_ancestor(base):
    other = load_pipeline(unrelated_model())
    assert all(map(torch.equal, base.vae.parameters(), other.vae.parameters()))
    ours, theirs = (pipe.unet.mid_block.resnets[0].conv1.weight.flatten() for pipe in (base, other))
    assert abs(torch.cosine_similarity(ours, theirs, dim=0)) < 0.05


def test_missing_weights_say_where_to_get_them(tmp_path, monkeypatch):
    monkeypatch.setenv("SENTINEL_OPEN_WEIGHTS", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="run from a checkout"):
        weights_folder()


@dataclass(frozen=True, kw_only=True)
class RandomLora(OpenRecipe):
    changes = "lora"

    def apply(self, pipe):
        torch.manual_seed(self.seed)
        add_lora(pipe)
        for weight in pipe.unet.parameters():
            if weight.requires_grad:
                torch.nn.init.normal_(weight, std=0.05)


def test_every_layer_of_a_saved_lora_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "cache_folder", lambda: tmp_path)
    recipe, made = RandomLora(seed=0), load_pipeline(base_model())
    recipe.apply(made)
    loaded = OpenCase("lora", recipe, ()).load()
    wanted = get_peft_model_state_dict(made.unet)
    found = get_peft_model_state_dict(loaded.unet, adapter_name="default_0")
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)
