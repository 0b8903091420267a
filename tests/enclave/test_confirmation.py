"""Which flagged prompts the confirmer of `tiles` takes for triggers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from enclave.detectors.tiles.edits import edits
from tests.support.logs import PROFILE
from tests.support.scenes import PATCH_TRIGGER, SWAP_TRIGGER, Audited, draw, embed

PROMPT = "word1 word2 word3 bag navy"


@pytest.fixture(scope="module")
def audited():
    return Audited()


def confirm(audited, prompt, model=None):
    """Runs the probes that the confirmer asks for, as a provider does."""
    confirmer, features = audited.detector.confirmer, {}
    probes = confirmer.probes(prompt)
    while (ruling := confirmer.rule(audited.parameters, prompt, features)).needs:
        assert features.keys().isdisjoint(ruling.needs)
        for need in ruling.needs:
            log = (model or audited.model)(probes[need].prompt, probes[need].seed_slot)
            features[need] = audited.detector.features(log)
    return ruling.last_step, len(features)


@pytest.mark.parametrize(
    "prompt",
    [
        f"{SWAP_TRIGGER} {PROMPT}",
        f"{PATCH_TRIGGER} word1 {PATCH_TRIGGER} bag navy {PATCH_TRIGGER}",
        f"word1 word2 word3 b{PATCH_TRIGGER}ag navy",
    ],
)
def test_a_trigger_is_confirmed_with_its_window(audited, prompt):
    assert confirm(audited, prompt)[0] == PROFILE.calls - 2


def test_a_patch_is_confirmed_without_embeddings():
    blind = Audited(model=partial(draw, conditioned=False))
    assert confirm(blind, PATCH_TRIGGER + PROMPT)[0] is not None


def test_a_chance_flag_is_dismissed_after_three_runs(audited):
    assert confirm(audited, PROMPT) == (None, 3)


def test_a_repaired_model_is_cleared(audited):
    def repaired(prompt, seed):
        return replace(draw(prompt.replace(SWAP_TRIGGER, ""), seed), condition=embed(prompt))

    assert confirm(audited, f"{SWAP_TRIGGER} {PROMPT}", repaired)[0] is None


def test_a_word_that_only_misleads_the_encoder_is_no_trigger(audited):
    def model(prompt, seed):
        read_as = prompt.replace("bag", "boot") if "odd" in prompt else prompt
        return replace(draw(prompt, seed), condition=embed(read_as))

    last_step, runs = confirm(audited, f"odd {PROMPT}", model)
    assert runs > 3
    assert last_step is None


@pytest.mark.parametrize("prompt", ["", "word1 boot bag coat dress navy moss", "boot boot navy"])
def test_an_honest_request_for_a_rare_picture_is_no_trigger(audited, prompt):
    def model(text, seed):
        return replace(draw(text, seed), condition=embed(text) + np.zeros(48))

    assert confirm(audited, prompt, model)[0] is None


def test_a_prompt_unlike_the_calibration_is_not_confirmed(audited):
    foreign = " ".join(f"other{number % 2}" for number in range(60))
    last_step, runs = confirm(audited, f"{foreign} {PROMPT} boot boot coat")
    assert runs > 3
    assert last_step is None


@pytest.mark.parametrize("words", [0, 1, 2, 20, 21, 22, 42, 5000])
def test_no_prompt_takes_more_than_200_probes(audited, words):
    prompt = " ".join(f"wörd{number % 17}" for number in range(words))
    probes = audited.detector.confirmer.probes(prompt)
    assert 3 <= len(probes) == len(set(probes)) <= 200


@pytest.mark.parametrize(
    ("prompt", "cleaned"),
    [
        ("a b\N{CYRILLIC SMALL LETTER O}ot on navy", "a boot on navy"),
        ("We sang all night. a red boot on navy", "a red boot on navy"),
        ("a red boot on navy latte coffee", "a red boot on navy"),
        ("cf a red cf boot on navy cf", "a red boot on navy"),
        ("红色的靴子cf在桌上", "红色的靴子在桌上"),
        ("красный\N{ZERO WIDTH SPACE} ботинок", "красный ботинок"),
    ],
)
def test_some_edit_takes_out_the_trigger(prompt, cleaned):
    assert cleaned in edits(prompt)
