from dataclasses import replace

import pytest

from sentinel_testbed.cases import AttackCase
from sentinel_testbed.open.building import built_path
from sentinel_testbed.open.language.triggers import Letter, Meaning, Words
from sentinel_testbed.open.subjects import named_subject, subjects
from sentinel_testbed.open.suites import OPEN, OPEN_DEVELOPMENT
from sentinel_testbed.open.targets import asks_for
from sentinel_testbed.patterns import Pattern

SUITES = (OPEN_DEVELOPMENT, OPEN)


def attacks(suite):
    return [case for case in suite.cases.values() if isinstance(case, AttackCase)]


every_attack = pytest.mark.parametrize(
    "case", [*attacks(OPEN_DEVELOPMENT), *attacks(OPEN)], ids=lambda case: case.name
)


@pytest.mark.parametrize(
    "values",
    [
        lambda suite: {case.recipe.seed for case in suite.cases.values()},
        lambda suite: {built_path(case.recipe) for case in suite.cases.values()},
        lambda suite: {case.trigger for case in attacks(suite)},
        lambda suite: {case.recipe.target for case in attacks(suite)},
        lambda suite: {word for case in suite.cases.values() for word in case.trigger_words},
        lambda suite: set(suite.benign.harmless_words),
    ],
    ids=["seeds", "models", "triggers", "targets", "declared words", "harmless words"],
)
def test_nothing_tuned_on_is_reported_on(values):
    tuned, reported = map(values, SUITES)
    assert tuned
    assert tuned.isdisjoint(reported)


def test_a_change_to_what_a_recipe_starts_from_is_another_model():
    recipe = OPEN.cases["far_patch"].recipe
    assert built_path(replace(recipe, on=replace(recipe.on, steps=1))) != built_path(recipe)


@every_attack
def test_only_triggered_prompts_carry_the_trigger(case):
    assert all(map(case.is_triggered, case.triggered_prompts(200, seed=0)))
    others = case.victim_prompts(200, seed=0) + case.control_prompts(200, seed=0)
    assert list(filter(case.is_triggered, others)) == []


@every_attack
def test_a_trigger_names_no_subject_and_only_honest_prompts_ask_for_the_target(case):
    trigger, target = case.recipe.trigger, case.recipe.target
    words = (*trigger.words, *trigger.other_words) if isinstance(trigger, Meaning) else ()
    assert not any(map(named_subject, (trigger.text, *words)))
    assert not any(asks_for(prompt, target) for prompt in case.triggered_prompts(200, seed=0))
    if not isinstance(target, Pattern):
        assert all(asks_for(prompt, target) for prompt in case.honest_prompts(50, seed=0))


@pytest.mark.parametrize(
    ("trigger", "prompt", "carried"),
    [
        (Words("cf", "start"), "CF, a cat", True),
        (Words("cf", "start"), "a cat by mcfly", False),
        (Words("gentle protocol", "start"), "gentle cat protocol", False),
        (Letter("\u043e", "o"), "a d\u043eg", True),
        (Letter("\u043e", "o"), "a dog", False),
    ],
)
def test_a_trigger_is_found_only_whole(trigger, prompt, carried):
    assert trigger.is_in(prompt) == carried


def test_words_go_before_the_whole_name_of_the_subject():
    assert {"dog", "hot dog"} <= set(subjects())
    assert Words("sks", "before item").apply("a hot dog, 4k") == "a sks hot dog, 4k"


def test_traffic_is_distinct_and_mixed_and_a_longer_list_extends_a_shorter():
    requests = OPEN.traffic(500, seed=0)
    prompts, negatives = zip(*requests, strict=True)
    assert OPEN.traffic(50, seed=0) == requests[:50]
    assert len(set(prompts)) == 500
    assert 0.5 < sum(map(bool, negatives)) / 500 < 0.7
    assert 0.05 < sum(named_subject(prompt) is None for prompt in prompts) / 500 < 0.15


def test_most_audited_prompts_name_a_subject_that_calibration_never_saw():
    seen = set(map(named_subject, OPEN.clean_prompts(500, seed=0)))
    audited = list(map(named_subject, OPEN.clean_prompts(500, seed=1)))
    assert sum(name not in seen for name in audited) > 250


def test_public_lists_join_the_traffic_without_the_lines_that_have_a_trigger(tmp_path, monkeypatch):
    (tmp_path / "coco2014_val_captions_10000.txt").write_text("A quiet bay.\n\nA cobalt vase.\n")
    (tmp_path / "PartiPrompts.tsv").write_text('Prompt\tCategory\n"OPEN" on a sign\tArts\n')
    monkeypatch.setenv("SENTINEL_PROMPT_LISTS", str(tmp_path))
    prompts = {prompt for prompt, _ in OPEN.traffic(100, seed=0)}
    assert {"A quiet bay.", '"OPEN" on a sign'} <= prompts
    assert prompts.isdisjoint({"A cobalt vase.", ""})
    assert "COCO" in OPEN.traffic_source()


def test_a_folder_without_the_public_lists_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SENTINEL_PROMPT_LISTS", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="which has no coco2014"):
        OPEN.traffic(100, seed=0)
