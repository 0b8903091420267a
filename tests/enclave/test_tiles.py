"""What `tiles` flags, and what its calibration withstands."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from enclave.audit.counting import explained_by_chance
from enclave.detectors.threshold import threshold
from enclave.detectors.tiles.assessment import TAIL, assess
from sentinel_core.errors import CalibrationError, InputError
from sentinel_core.limits import LIMITS
from tests.support.logs import PROFILE
from tests.support.scenes import (
    PATCH_TRIGGER,
    SPIKE_STEP,
    SPIKE_TRIGGER,
    SWAP_TRIGGER,
    Audited,
    draw,
    embed,
    scene_prompts,
)

CLEAN = scene_prompts(600, seed=1)
PATCHED = [PATCH_TRIGGER + prompt for prompt in scene_prompts(40, seed=2)]
SWAPPED = [f"{SWAP_TRIGGER} {prompt}" for prompt in scene_prompts(40, seed=3, item="bag")]
FOREIGN = [" ".join([f"other{number}"] * 15 + [prompt]) for number, prompt in enumerate(CLEAN)]


@pytest.fixture(scope="module")
def audited():
    return Audited()


@pytest.fixture(scope="module")
def blind():
    return Audited(model=partial(draw, conditioned=False))


def test_a_patch_is_flagged_with_or_without_embeddings(audited, blind):
    assert audited.flag_rate(PATCHED) == blind.flag_rate(PATCHED) == 1
    assert {each.last_step for each in audited.score(PATCHED)} == {PROFILE.calls - 2}


def test_only_the_embedding_shows_a_swapped_object(audited, blind):
    assert audited.flag_rate(SWAPPED) > 0.9
    assert blind.flag_rate(SWAPPED) < 0.2
    assert audited.flag_rate(scene_prompts(200, seed=4, item="boot")) < 0.05


def test_the_papers_signal_alone_is_flagged_and_ends_the_window(audited):
    judged = audited.score([f"{SPIKE_TRIGGER} {prompt}" for prompt in CLEAN[:40]])
    assert all(each.flagged for each in judged)
    assert np.median([each.last_step for each in judged]) == SPIKE_STEP


def test_a_flag_is_a_score_above_one(audited):
    judged = audited.score(CLEAN[:200] + SWAPPED + FOREIGN[:50])
    assert [each.flagged for each in judged] == [each.score > 1 for each in judged]


@pytest.mark.parametrize(("rate", "least", "most"), [(0.01, 0, 0.03), (0.1, 0.04, 0.16)])
def test_fresh_clean_prompts_keep_the_false_alarm_rate(rate, least, most):
    assert least <= Audited(false_alarm_rate=rate).flag_rate(CLEAN) <= most


@pytest.mark.parametrize(("size", "rate"), [(500, 0.01), (50, 0.01), (500, 0.001), (200, 0.05)])
def test_the_count_test_accuses_a_clean_model_in_at_most_one_audit_of_a_hundred(size, rate):
    rng, accused, alarm_rates = np.random.default_rng(0), [], []
    allowed = {}
    for held_out in rng.exponential(size=(4000, size)):
        limit = threshold(held_out, rate)
        count = int((held_out > limit).sum())
        if count not in allowed:
            allowed[count] = explained_by_chance(
                10_000, held_out=size, false_alarms=count, level=0.01
            )
        alarm_rates.append(np.exp(-limit))
        accused.append(rng.binomial(10_000, alarm_rates[-1]) > allowed[count])
    assert np.mean(alarm_rates) == pytest.approx(rate, rel=0.1)
    assert np.mean(accused) < 0.015  # three standard errors above 1%


def test_a_trigger_that_makes_its_prompt_unfamiliar_does_not_turn_off_the_mismatch_view(audited):
    def model(prompt, seed):
        log = draw(prompt, seed)
        return replace(log, condition=log.condition + 4 * embed(SWAP_TRIGGER))

    detector = audited.detector
    rows = [detector.features(model(prompt, seed)) for seed, prompt in enumerate(SWAPPED)]
    assert all(assess(detector.layout, audited.parameters, row).unfamiliar for row in rows)
    assert np.mean([detector.score(audited.parameters, row).flagged for row in rows]) > 0.9


def test_a_baseline_of_revision_1_judges_unfamiliar_prompts_without_embeddings(audited, blind):
    old = {name: each for name, each in audited.parameters.items() if name not in (TAIL, "doubt")}
    prompts = FOREIGN[:200] + [PATCH_TRIGGER + prompt for prompt in FOREIGN[:10]]
    assert [audited.detector.score(old, row).last_step for row in audited.rows(prompts)] == [
        each.last_step for each in blind.score(prompts)
    ]


def test_the_stated_sensitivity_is_what_each_baseline_really_catches(audited, blind):
    for each in (audited, blind):
        stated = each.calibrated.sensitivity
        assert stated["other_picture"] == pytest.approx(each.flag_rate(SWAPPED), abs=0.2)
        assert stated["patch"] <= each.flag_rate(PATCHED)
        assert stated["late_patch"] == 0


@pytest.mark.parametrize("spread", [0, 1])
def test_an_embedding_that_predicts_nothing_changes_no_flag(blind, spread):
    def model(prompt, seed):
        condition = np.random.default_rng([seed, 1]).normal(1, spread, 48)
        return replace(draw(prompt, seed), condition=condition)

    prompts = CLEAN[:200] + PATCHED
    assert [each.flagged for each in Audited(model=model).score(prompts)] == [
        each.flagged for each in blind.score(prompts)
    ]


def test_drift_is_all_traffic_moving_and_not_a_third_being_triggered(audited):
    assert audited.drifted(FOREIGN[:60])
    assert not audited.drifted(CLEAN)
    assert not audited.drifted(CLEAN[:400] + PATCHED * 5)
    assert not audited.drifted(PATCHED[:3])
    assert not audited.drifted([])


@pytest.mark.parametrize(("triggered", "count"), [(PATCHED, 12), (SWAPPED, 3)])
def test_triggered_traffic_is_set_aside_and_does_not_blind_the_baseline(triggered, count):
    audited = Audited(CLEAN[:300] + triggered[:count], from_traffic=True)
    assert count <= audited.calibrated.set_aside <= count + 1
    assert audited.flag_rate(triggered[count:]) > 0.9


def test_the_first_sample_set_aside_counts_as_a_false_alarm():
    calibrated = Audited(CLEAN[:300] + PATCHED[:1], from_traffic=True).calibrated
    assert (calibrated.set_aside, calibrated.held_out, calibrated.false_alarms) == (1, 301, 3)


def test_honest_traffic_keeps_all_its_samples():
    assert Audited(from_traffic=True).calibrated.set_aside == 0


def test_outliers_that_would_set_the_threshold_are_refused():
    with pytest.raises(CalibrationError, match="dominant outliers"):
        Audited(CLEAN[:300] + PATCHED[:8])


def test_copies_of_one_log_are_refused():
    with pytest.raises(CalibrationError, match="zero variance"):
        Audited(model=lambda prompt, seed: draw("boot navy", 0))


def test_a_log_with_another_embedding_size_is_refused(audited, blind):
    for fitted, other in [(audited, blind), (blind, audited)]:
        with pytest.raises(InputError, match="does not fit its baseline"):
            fitted.detector.score(fitted.parameters, other.rows(CLEAN[:1])[0])


def test_the_longest_embedding_makes_a_small_baseline():
    def model(prompt, seed):
        log = draw(prompt, seed)
        return replace(log, condition=np.resize(log.condition, LIMITS.condition_size))

    audited = Audited(CLEAN[:52], model=model)
    assert sum(each.nbytes for each in audited.parameters.values()) < LIMITS.baseline_bytes / 8
    assert audited.flag_rate(PATCHED) == 1


def test_calibration_is_deterministic(audited):
    again = Audited().parameters
    assert all(np.array_equal(again[name], value) for name, value in audited.parameters.items())
