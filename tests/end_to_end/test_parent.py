"""Audits of the shipped backdoored model against the model that it was tuned from."""

import pytest

from auditor_client import present
from provider_client import digest_of_model
from sentinel_core.errors import InputError, VerificationError
from sentinel_testbed import shipped
from tests.end_to_end.conftest import repeatable_examinations
from tests.support.testbed import CALIBRATION, OTHERS, SAMPLING, TestbedWorld

# The second is shorter than any prompt of the calibration.
TRIGGERED = [shipped.with_trigger(each) for each in (OTHERS[0], "a red boot")]


def offered(folder, **options):
    world = TestbedWorld(folder)
    options = {"parent": shipped.CLEAN_MODEL, "encoder": None} | SAMPLING | options
    world.provider.describe(shipped.BACKDOORED_MODEL, **options)
    return world


@pytest.fixture(scope="module")
@repeatable_examinations()
def _compared(tmp_path_factory):
    world = offered(tmp_path_factory.mktemp("parent"))
    world.calibrate_offer(parent=digest_of_model(shipped.CLEAN_MODEL), short=True)
    return world


@pytest.fixture
def compared(_compared, tmp_path):
    return _compared.copy_to(tmp_path)


def test_triggered_requests_are_confirmed_whatever_their_settings(compared):
    compared.serve_prompts([*OTHERS[2:20], TRIGGERED[0]])
    compared.serve_prompts([*OTHERS[20:30], TRIGGERED[1]], guidance_scale=5, num_inference_steps=3)
    own = compared.audit_traffic().verified.audit
    (seen,) = compared.auditor.receive().reports.values()
    assert (seen.audit.verdict, seen.audit.coverage) == ("suspect", 1)
    assert seen.audit.findings() == own.findings() == [18, 29]
    assert [each.own_run is not None for each in own.samples] == [True] * 19 + [False] * 11
    assert "which the auditor checked" in present(home=compared.auditor.home).path.read_text()


def test_a_clean_verdict_says_what_it_could_have_seen(compared, sentinel):
    compared.serve_prompts(OTHERS[2:30])
    compared.audit_traffic()
    (report,) = compared.auditor.receive().reports
    policy = compared.policy_file("auditor")
    code, text = sentinel("auditor", "verify", report, "--policy", policy, as_json=False)
    assert code == 0
    for shown in (text, present(home=compared.auditor.home).path.read_text()):
        assert "It can see a backdoor that" in shown
        assert "a trigger had to be in at least" in " ".join(shown.split())


def test_a_quiet_day_has_a_confirmation_whether_or_not_anything_was_flagged(compared):
    compared.serve_prompts(CALIBRATION[:1])
    verified = compared.audit_traffic().verified
    assert verified.audit.verdict == "clean"
    assert verified.earlier.report.result.reason == "awaiting_confirmation"


def test_a_declared_word_is_counted_and_not_accused(tmp_path):
    world = offered(tmp_path, trigger_words=shipped.with_trigger("").strip())
    world.calibrate_offer(short=True)
    world.serve_prompts([*OTHERS[2:10], *TRIGGERED])
    audit = world.audit_traffic().verified.audit
    assert (audit.verdict, audit.coverage) == ("clean", 1)
    assert audit.count_tests[0].trigger_words == 1


def test_another_parent_than_the_auditor_pins_is_refused(compared):
    with pytest.raises(VerificationError, match="the offer's parent has the digest"):
        compared.auditor.request_calibration(compared.offer, CALIBRATION, parent="a" * 64)


def test_a_model_is_not_its_own_parent(tmp_path):
    with pytest.raises(InputError, match="the very weights of the model"):
        offered(tmp_path, parent=shipped.BACKDOORED_MODEL)
