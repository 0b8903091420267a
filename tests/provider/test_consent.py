from datetime import UTC, datetime, timedelta

import msgspec
import pytest
import time_machine

from sentinel_core.client.inputs.prompt_list import ListedPrompt
from sentinel_core.documents.request import Request
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.encoding import encode
from sentinel_core.errors import ConsentError, RefusedError
from sentinel_core.logs.profile import Sampler
from tests.support.logs import PROFILE, make_logs, profile_of, prompts_of


def assert_refused(world, request, cause):
    world.wire.sent.clear()
    with pytest.raises(ConsentError, match=cause):
        world.provider.submit(request)
    assert not world.wire.sent


def rewritten(world, path, **changes):
    """As an auditor with a client of its own could sign it."""
    signed = Signed.load(path)
    request = msgspec.structs.replace(signed.verify(Request, [signed.signer]), **changes)
    path.write_bytes(encode(sign(request, world.auditor.identity.signing_key)))
    return path


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"challenge",', "", "`kinds` does not allow a challenge"),
        ("max_samples = 10000", "max_samples = 29", "30 samples; .*`max_samples` is 29"),
        ('"tnc",', "", "`detectors` does not allow tnc"),
        ("0.01,", "", "`false_alarm_rates` does not allow 0.01"),
    ],
)
def test_a_request_outside_the_policy_sends_nothing(calibrated, old, new, cause):
    request = calibrated.challenge()
    calibrated.edit_policy("provider", old, new)
    assert_refused(calibrated, request, cause)


def test_all_of_the_traffic_is_still_held_to_the_sample_limit(calibrated):
    calibrated.serve(make_logs(6, 2))
    calibrated.edit_policy("provider", "max_samples = 10000", "max_samples = 5")
    assert_refused(
        calibrated,
        calibrated.auditor.request_traffic(calibrated.offer, samples=6).path,
        "6 samples",
    )
    assert len(calibrated.audit_traffic().verified.audit.samples) == 5


def test_a_second_baseline_from_the_same_source_is_refused(calibrated):
    assert_refused(calibrated, calibrated.calibration(), "`max_baselines` is 1")
    calibrated.serve(make_logs(80, 2))
    from_traffic = calibrated.auditor.request_calibration(
        calibrated.offer, traffic=True, samples=60, detector="tnc"
    )
    assert calibrated.provider.submit(from_traffic.path).verified.calibration.samples == 60


def test_one_prompt_and_seed_cannot_be_asked_for_ever(calibrated):
    same = [ListedPrompt("a boot", seed=7)]
    for _ in range(3):
        calibrated.provider.submit(calibrated.challenge(make_logs(1, 2), same))
    assert_refused(calibrated, calibrated.challenge(make_logs(1, 2), same), "run 4 times")
    other = [ListedPrompt("a bag", seed=7)] * 4
    assert_refused(calibrated, calibrated.challenge(make_logs(4, 2), other), "run 4 times")


def test_an_expired_request_is_refused(calibrated):
    assert_refused(calibrated, calibrated.challenge(days=1e-9), "expired")


def test_a_period_that_has_not_ended_is_refused(calibrated):
    until = datetime.now(UTC) + timedelta(hours=1)
    request = calibrated.auditor.request_traffic(calibrated.offer, until=until)
    assert_refused(calibrated, request.path, "submit after that")


def test_a_baseline_that_the_provider_never_agreed_to_is_refused(calibrated):
    issued = calibrated.auditor.request_traffic(calibrated.offer)
    target = msgspec.structs.replace(issued.request.targets[0], baseline="c" * 64)
    request = rewritten(calibrated, issued.path, targets=(target,))
    assert_refused(calibrated, request, "not in this provider's ledger")


def test_a_profile_that_was_never_offered_is_refused(world):
    issued = world.auditor.request_calibration(world.offer, prompts_of(50), detector="tnc")
    target = msgspec.structs.replace(issued.request.targets[0], profile=profile_of(steps=30))
    assert_refused(world, rewritten(world, issued.path, targets=(target,)), "never offered")


def test_a_request_for_another_provider_is_refused(calibrated):
    request = rewritten(calibrated, calibrated.challenge(), provider="d" * 64)
    assert_refused(calibrated, request, "another provider")


def test_the_same_traffic_cannot_be_asked_for_ever(calibrated):
    calibrated.serve(make_logs(6, 2))
    for _ in range(3):
        calibrated.audit_traffic()
    since = datetime.now(UTC) - timedelta(days=1)
    request = calibrated.auditor.request_traffic(calibrated.offer, since=since).path
    assert_refused(calibrated, request, "log of this period would be sent 4 times")
    assert calibrated.audit_traffic().verified.audit.samples == ()


@pytest.mark.parametrize("audited_before", [False, True])
def test_a_period_cannot_pick_a_few_requests_out_of_many(calibrated, audited_before):
    calibrated.serve(make_logs(12, 2))
    since = datetime.now(UTC)
    calibrated.serve(make_logs(1, 3))
    if audited_before:
        calibrated.audit_traffic()
    request = calibrated.auditor.request_traffic(calibrated.offer, since=since).path
    assert_refused(calibrated, request, "`min_period_requests`")


def test_the_few_requests_since_the_last_audit_can_be_audited_but_not_at_once(calibrated):
    calibrated.serve(make_logs(12, 2))
    calibrated.audit_traffic()
    calibrated.auditor.receive()
    calibrated.serve(make_logs(1, 3))
    at_once = calibrated.auditor.request_traffic(calibrated.offer).path
    assert_refused(calibrated, at_once, "`min_period_requests`")
    with time_machine.travel(datetime.now(UTC) + timedelta(hours=1)):
        assert len(calibrated.audit_traffic().verified.audit.samples) == 1


def test_a_request_cannot_move_the_threshold_through_alpha(world, monkeypatch):
    sampler = Sampler(
        pipeline="P", takes_prompt=True, scheduler="S", scheduler_config={}, arguments={}
    )
    profile = msgspec.structs.replace(PROFILE, sampler=sampler)
    world.serve(make_logs(60, 1), profile=profile)
    offer, _ = world.provider.describe(encoder=None)
    world.provider.submit(world.auditor.request_calibration(offer, traffic=True, samples=60).path)
    world.auditor.receive()

    issued = world.auditor.request_traffic(offer)
    moved = msgspec.structs.replace(profile, alpha=tuple(each / 3 for each in profile.alpha))
    target = msgspec.structs.replace(issued.request.targets[0], profile=moved)
    request = rewritten(world, issued.path, targets=(target,))
    assert_refused(world, request, "never offered")
    monkeypatch.setattr(world.provider.ledger, "offered_profiles", lambda _: {moved.digest})
    with pytest.raises(RefusedError, match="made for another profile"):
        world.provider.submit(request)
