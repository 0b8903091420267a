"""Ways in which a party could move a verdict, or an honest one be stuck, without a forgery."""

from datetime import UTC, datetime, timedelta

import pytest

from auditor_client import watch_once
from provider_client.requests.logs import LogRequestHandler
from provider_client.requests.runs.confirmation import ConfirmationRuns
from provider_client.spool.store import Entry
from sentinel_core.client.inputs.prompt_list import ListedPrompt
from sentinel_core.errors import ConsentError
from tests.support.logs import PROFILE, make_logs, profile_of
from tests.support.toy_world import FIRST, SECOND, WITH_PARENT, ToyWorld, draw, prompts

CLEAN, TRIGGERED = prompts(60, 5), prompts(3, 6, " cf")


@pytest.fixture
def toy(tmp_path, monkeypatch):
    return ToyWorld(tmp_path, monkeypatch)


@pytest.fixture
def triggered(toy):
    toy.calibrate_model()
    toy.serve_prompts(CLEAN + TRIGGERED)
    return toy


@pytest.mark.parametrize("clean", [CLEAN, []])
def test_a_parent_with_the_same_backdoor_does_not_excuse_the_captured_runs(toy, clean):
    toy.calibrate_model(**WITH_PARENT)
    toy.serve_prompts(clean + prompts(30 if not clean else 3, 6, " cf"))
    audit = toy.audit()
    assert audit.verdict == "suspect"
    assert min(audit.findings()) >= len(clean)


def test_a_run_that_went_nan_is_examined_from_its_prompt(toy):
    toy.calibrate_model()
    toy.serve_prompts(CLEAN)
    toy.serve_prompts([CLEAN[0], *TRIGGERED], nan=True)
    audit = toy.audit()
    assert (audit.coverage, audit.findings()) == (1, [61, 62, 63])


def test_declaring_the_trigger_afterwards_closes_no_finding(triggered):
    assert triggered.audit().verdict == "suspect"
    triggered.calibrate_model(digest=SECOND, words=("cf",), replaces=FIRST)
    answer = triggered.run(triggered.auditor.request_reaudit(triggered.offer))
    assert answer.verified.audit.verdict == "suspect"


def test_a_word_that_was_declared_for_another_model_closes_no_finding(toy):
    toy.calibrate_model(digest="d" * 64, words=("cf",))
    toy.calibrate_model(words=("ohwx",))
    toy.serve_prompts(CLEAN + TRIGGERED)
    toy.audit()
    toy.calibrate_model(digest=SECOND, words=("ohwx", "cf"), replaces=FIRST)
    assert toy.run(toy.auditor.request_reaudit(toy.offer)).verified.audit.verdict == "suspect"


def test_a_confirmation_that_opens_nothing_becomes_overdue(triggered, monkeypatch):
    monkeypatch.setattr(ConfirmationRuns, "prepare", lambda *_: None)
    assert triggered.audit().reason == "awaiting_confirmation"
    later = datetime.now(UTC) + timedelta(days=8)
    assert triggered.auditor.ledger.standings(later)[-1].state == "overdue"


def test_answering_again_does_not_undo_a_finding(triggered, monkeypatch):
    issued, provider = triggered.auditor.request_traffic(triggered.offer), triggered.provider
    triggered.run(issued)
    provider.ledger._database.execute("DELETE FROM answers WHERE calls_for_repair")
    path = provider.spool.traffic()[0]
    provider.spool.write(path, Entry(provider.spool.label(path), draw(CLEAN[0], 1)))
    monkeypatch.setattr(LogRequestHandler, "_confirm", lambda _, answer: answer)
    triggered.run(issued)
    standing = triggered.auditor.status()[-1]
    assert (standing.state, standing.faults) == ("suspect", [FIRST])


def test_a_finding_by_count_spares_the_other_models(toy):
    for digest in (SECOND, FIRST):
        toy.offer_model(digest, profile=PROFILE)
        toy.calibrate()
    toy.serve(make_logs(20, 3, spike_at=3), model_digest=FIRST)
    toy.serve(make_logs(200, 4), model_digest=SECOND)
    assert max(toy.audit().positions("flagged")) >= 20
    assert toy.auditor.status()[-1].faults == [FIRST]


def test_chance_flags_do_not_accuse_with_spaces_added(toy):
    toy.calibrate_model(detector="tnc")
    issued = toy.auditor.request_challenge(toy.offer, prompts(500, 9), seed=2)
    flagged = toy.run(issued).verified.audit.positions("flagged")
    trials = [issued.request.trials[each] for each in flagged]
    again = [ListedPrompt(each.prompt + " " * n, each.seed) for each in trials for n in range(1, 6)]
    assert toy.run(toy.auditor.request_challenge(toy.offer, again)).verified.audit.reason == (
        "unexplained_flags"
    )


def test_a_model_that_cannot_be_calibrated_does_not_stop_the_audit(triggered):
    triggered.add_second_model()
    triggered.broken.add(SECOND)
    triggered.serve_prompts(CLEAN[:1], SECOND)
    audit = triggered.audit()
    assert (audit.verdict, audit.samples[-1].status) == ("suspect", "unchecked")


def test_a_baseline_that_the_provider_never_got_is_not_pinned(toy, monkeypatch):
    toy.calibrate_model()
    toy.add_second_model()
    toy.serve_prompts(CLEAN[:20], SECOND)
    with monkeypatch.context() as patch:
        patch.setattr(LogRequestHandler, "_store", lambda *_: {}["the outcome is lost"])
        with pytest.raises(KeyError):
            toy.audit()
    toy.auditor.receive()
    toy.serve_prompts(CLEAN[20:], SECOND)
    assert toy.audit().coverage == 1


def test_logs_that_never_fit_count_against_one_audit_only(calibrated):
    other = profile_of(steps=21)
    for day in range(3):
        calibrated.serve(make_logs(60, 10 + day))
        calibrated.serve(make_logs(2, day, other), profile=other)
        assert calibrated.audit_traffic().verified.audit.coverage == 60 / 62
        calibrated.auditor.receive()


def test_auditing_around_one_request_does_not_single_it_out(calibrated):
    times = [datetime.now(UTC)]
    for count in (30, 1, 30):
        calibrated.serve(make_logs(count, count))
        times.append(datetime.now(UTC))
    for start in (0, 2):
        calibrated.audit_traffic(since=times[start], until=times[start + 1])
    with pytest.raises(ConsentError, match="single out"):
        calibrated.audit_traffic(since=times[1], until=times[2])


def test_a_low_coverage_cannot_single_out_a_rare_model_s_user(calibrated):
    calibrated.serve(make_logs(40, 7), model_digest=SECOND)
    calibrated.serve(make_logs(1, 8))
    with pytest.raises(ConsentError, match="could decide the verdict"):
        calibrated.audit_traffic(min_coverage=0.01)


def test_an_audit_that_ends_undecided_is_announced_but_a_day_without_traffic_is_not(calibrated):
    calibrated.audit_traffic()
    assert watch_once(calibrated.auditor).announced == []
    calibrated.serve(make_logs(5, 2), model_digest=SECOND)
    calibrated.audit_traffic()
    assert [each.reason for each in watch_once(calibrated.auditor).announced] == ["low_coverage"]


def test_a_prompt_that_always_goes_nan_is_left_to_a_person(toy):
    toy.calibrate_model()
    toy.serve_prompts(CLEAN[:20])
    toy.serve_prompts(CLEAN[20:21], nan=True)
    toy.broken.add(FIRST)
    assert toy.audit().reason == "unresolved_flag"


def test_the_repair_of_what_only_captured_runs_showed_is_calibrated_with_its_parent(toy):
    toy.calibrate_model(**WITH_PARENT)
    toy.serve_prompts(CLEAN + TRIGGERED)
    toy.audit()
    toy.offer_model(SECOND, replaces=FIRST, **WITH_PARENT)
    targets = toy.auditor.repeat_calibration(toy.offer).request.targets
    assert [each.detector.name for each in targets] == ["parent", "tiles"]
