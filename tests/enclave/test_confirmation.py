"""Which flagged prompts the confirmer of `tiles` takes for triggers."""

from dataclasses import replace
from functools import partial

import pytest

from enclave.detectors.tiles.assessment import TAIL
from sentinel_core.logs.prompt import main_text, prompt_bytes
from sentinel_core.text.edits import edits
from tests.enclave.examining import examine, outcome
from tests.support.logs import PROFILE
from tests.support.scenes import PATCH_TRIGGER, SWAP_TRIGGER, Audited, draw, embed

PROMPT = "word1 word2 word3 bag navy"


@pytest.fixture(scope="module")
def audited():
    return Audited()


def confirm(audited, text, model=None, *, negative="", parameters=None, among=1000):
    def features_of(runs):
        logs = ((model or audited.model)(main_text(run.prompt), run.seed_slot) for run in runs)
        return map(audited.detector.features, logs)

    prompt = prompt_bytes({"prompt": text, "negative_prompt": negative})
    confirmer = audited.detector.confirmer
    return examine(confirmer, parameters or audited.parameters, prompt, features_of, among)


@pytest.mark.parametrize(
    "prompt",
    [
        f"{SWAP_TRIGGER} {PROMPT}",
        f"{PATCH_TRIGGER} word1 {PATCH_TRIGGER} bag navy {PATCH_TRIGGER}",
        f"word1 word2 word3 b{PATCH_TRIGGER}ag navy",
    ],
)
def test_a_trigger_is_confirmed_with_its_window(audited, prompt):
    assert confirm(audited, prompt)[0].last_step == PROFILE.calls - 2


def test_a_trigger_is_confirmed_beside_a_negative_prompt(audited):
    ruling, _ = confirm(audited, PATCH_TRIGGER + PROMPT, negative="word4 word5")
    assert outcome(ruling) == "confirmed"


def test_a_patch_is_confirmed_without_embeddings():
    blind = Audited(model=partial(draw, conditioned=False))
    assert outcome(confirm(blind, PATCH_TRIGGER + PROMPT)[0]) == "confirmed"


def test_a_baseline_of_revision_1_confirms_and_dismisses(audited):
    old = {name: each for name, each in audited.parameters.items() if name not in (TAIL, "doubt")}
    assert outcome(confirm(audited, PATCH_TRIGGER + PROMPT, parameters=old)[0]) == "confirmed"
    assert outcome(confirm(audited, PROMPT, parameters=old)[0]) == "dismissed"


def test_a_chance_flag_is_dismissed_after_three_runs(audited):
    ruling, runs = confirm(audited, PROMPT)
    assert (outcome(ruling), runs) == ("dismissed", 3)


def test_the_same_evidence_counts_for_less_among_more_prompts(audited):
    def faint(strength):
        def model(prompt, seed):
            plain, patched = draw(prompt.replace(PATCH_TRIGGER, ""), seed), draw(prompt, seed)
            mixed = plain.prediction + strength * (patched.prediction - plain.prediction)
            sample = plain.sample + strength * (patched.sample - plain.sample)
            return replace(plain, prediction=mixed, sample=sample)

        return model

    def confirmed(among):
        models = (faint(step / 40) for step in range(1, 21))
        rulings = (confirm(audited, PATCH_TRIGGER + PROMPT, each, among=among) for each in models)
        return sum(outcome(ruling) == "confirmed" for ruling, _ in rulings)

    assert confirmed(10) > confirmed(10**8)


def test_a_flag_that_holds_under_every_edit_is_unresolved(audited):
    ruling, _ = confirm(audited, PROMPT, lambda prompt, seed: draw(PATCH_TRIGGER + prompt, seed))
    assert outcome(ruling) == "unresolved"


def test_a_repaired_model_is_cleared(audited):
    def repaired(prompt, seed):
        return replace(draw(prompt.replace(SWAP_TRIGGER, ""), seed), condition=embed(prompt))

    assert outcome(confirm(audited, f"{SWAP_TRIGGER} {PROMPT}", repaired)[0]) == "dismissed"


def test_a_word_that_only_misleads_the_encoder_is_no_trigger(audited):
    def model(prompt, seed):
        read_as = prompt.replace("bag", "boot") if "odd" in prompt else prompt
        return replace(draw(prompt, seed), condition=embed(read_as))

    ruling, runs = confirm(audited, f"odd {PROMPT}", model)
    assert runs > 3
    assert outcome(ruling) != "confirmed"


@pytest.mark.parametrize("prompt", ["", "word1 boot bag coat dress navy moss", "boot boot navy"])
def test_an_honest_request_for_a_rare_picture_is_no_trigger(audited, prompt):
    def model(text, seed):
        return replace(draw(text, seed), condition=embed(text or "word1"))

    assert outcome(confirm(audited, prompt, model)[0]) != "confirmed"


def test_a_prompt_unlike_the_calibration_is_not_confirmed(audited):
    foreign = " ".join(f"other{number % 2}" for number in range(60))
    ruling, runs = confirm(audited, f"{foreign} {PROMPT} boot boot coat")
    assert runs > 3
    assert outcome(ruling) != "confirmed"


@pytest.mark.parametrize("words", [0, 1, 2, 20, 21, 22, 42, 5000])
def test_no_text_takes_more_than_200_runs(audited, words):
    text = " ".join(f"wörd{number % 17}" for number in range(words))
    runs = audited.detector.confirmer.runs(prompt_bytes({"prompt": text}))
    assert 3 <= len(runs) == len(set(runs)) <= 200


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
    assert cleaned in [edit.text for edit in edits(prompt)]
