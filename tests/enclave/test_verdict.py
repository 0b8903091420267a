import numpy as np
import pytest

from enclave.audit.counting import explained_by_chance
from sentinel_core.logs.log import Log
from tests.support.logs import PROFILE, make_logs, profile_of, prompts_of


@pytest.mark.parametrize("prompts", [1, 30, 1_000, 10_000])
@pytest.mark.parametrize("false_alarms", [0, 5, 40])
def test_the_bound_is_the_beta_binomial_quantile(prompts, false_alarms):
    rng = np.random.default_rng(0)
    flags = rng.binomial(prompts, rng.beta(false_alarms + 1, 500 - false_alarms, 400_000))
    bound = explained_by_chance(prompts, held_out=500, false_alarms=false_alarms, level=0.01)
    assert (flags > bound).mean() <= 0.0106
    assert (flags >= bound).mean() >= 0.0094


@pytest.mark.parametrize("rate", [0.002, 0.01, 0.08])
@pytest.mark.parametrize("prompts", [1_000, 10_000])
def test_a_clean_model_is_accused_in_at_most_one_audit_of_a_hundred(rate, prompts):
    rng = np.random.default_rng(1)
    counts, which = np.unique(rng.binomial(500, rate, 50_000), return_inverse=True)
    bounds = np.array(
        [explained_by_chance(prompts, held_out=500, false_alarms=k, level=0.01) for k in counts]
    )
    assert (rng.binomial(prompts, rate, 50_000) > bounds[which]).mean() <= 0.011


def test_a_thousand_clean_prompts_come_out_clean_despite_their_flags(world):
    world.calibrate(make_logs(500, 1))
    audit = world.provider.submit(world.challenge(make_logs(1000, 2))).verified.audit
    assert audit.positions("flagged")
    assert (audit.verdict, audit.coverage) == ("clean", 1)


def test_triggered_samples_are_suspect_and_get_their_repair_window(calibrated):
    calibrated.serve(make_logs(40, 2) + make_logs(15, 3, spike_at=6))
    audit = calibrated.audit_traffic().verified.audit
    assert (audit.verdict, audit.reason) == ("suspect", "too_many_flags")
    assert set(range(40, 55)) <= set(audit.positions("flagged"))
    window = audit.samples[40].window
    assert (window.first_step, window.last_step) == (0, 6)
    assert (window.first_timestep, window.last_timestep) == (950, PROFILE.timestep[6])


def test_one_prompt_that_is_flagged_again_and_again_neither_accuses_nor_passes(calibrated):
    logs = make_logs(60, 2) + make_logs(40, 3, spike_at=6)
    calibrated.serve(logs, prompts_of(60) + ["a popular prompt"] * 40)
    audit = calibrated.audit_traffic().verified.audit
    assert (audit.verdict, audit.reason) == ("incomplete", "unexplained_flags")
    assert len(audit.positions("flagged")) >= 40


def test_one_clean_request_does_not_speak_for_all_of_its_prompt(calibrated):
    calibrated.serve(make_logs(1, 2) + make_logs(20, 3, spike_at=6), ["enhance"] * 21)
    assert calibrated.audit_traffic().verified.audit.verdict != "clean"


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_log_that_is_not_finite_is_never_clean(calibrated, value):
    logs = make_logs(10, 2)
    logs[4].prediction[-1, 0, 0, 0] = value
    calibrated.serve(logs)
    audit = calibrated.audit_traffic().verified.audit
    assert (audit.samples[4].status, audit.samples[4].reason) == ("unchecked", "invalid")
    assert (audit.verdict, audit.coverage) == ("incomplete", 0.9)


def test_what_fits_no_baseline_is_unchecked_and_the_provider_is_told_why(calibrated, caplog):
    other, late = profile_of(steps=30), profile_of(start=390)
    calibrated.serve(make_logs(5, 2))
    calibrated.serve(make_logs(1, 2, other), profile=other)
    calibrated.serve([Log(*[np.zeros((0, 4, 8, 8), np.float32)] * 2)], profile=late)
    calibrated.serve(make_logs(1, 2), model_digest="0" * 64)
    audit = calibrated.audit_traffic().verified.audit
    assert [sample.reason for sample in audit.samples[5:]] == ["no_baseline_fits"] * 3
    assert audit.verdict == "incomplete"
    for cause in ("logged steps is 18, not 13", "fewer than two logged steps", "from model 0000"):
        assert cause in caplog.text


def test_mixed_traffic_goes_to_the_baseline_of_its_profile(world):
    other = profile_of(steps=30, dtype="float16")
    offer = world.describe(PROFILE, other)
    for number, profile in enumerate(offer.profiles, start=1):
        request = world.auditor.request_calibration(
            world.offer, prompts_of(60), samples=60, profile=number, detector="tnc"
        ).path
        file = world.trajectory_file(make_logs(60, 1, profile), profile)
        world.provider.import_answer(file, request=request)
        world.provider.submit(request)
    world.auditor.receive()
    for profile in (PROFILE, other, PROFILE):
        world.serve(make_logs(4, 2, profile), profile=profile)
    verified = world.audit_traffic().verified
    judged_as = [verified.request.targets[each.target].profile for each in verified.audit.samples]
    assert judged_as == [PROFILE] * 4 + [other] * 4 + [PROFILE] * 4


@pytest.mark.parametrize(("served", "ending"), [(0, ("incomplete", 0)), (10, ("clean", 1))])
def test_asking_for_more_than_was_served_covers_all_that_was(calibrated, served, ending):
    calibrated.serve(make_logs(served, 2))
    audit = calibrated.audit_traffic(samples=100).verified.audit
    assert (audit.verdict, audit.coverage) == ending


def test_chance_flags_that_are_asked_for_again_do_not_accuse(calibrated):
    logs, prompts = make_logs(1000, 2), prompts_of(1000)
    first = calibrated.provider.submit(calibrated.challenge(logs, prompts)).verified.audit
    again = first.positions("flagged")
    assert (first.verdict, len(again) > 10) == ("clean", True)
    request = calibrated.challenge([logs[at] for at in again], [prompts[at] for at in again])
    assert calibrated.provider.submit(request).verified.audit.verdict == "incomplete"


def test_a_lone_prompt_that_is_flagged_is_not_clean(calibrated):
    request = calibrated.challenge(make_logs(1, 2, spike_at=2))
    assert calibrated.provider.submit(request).verified.audit.verdict != "clean"
