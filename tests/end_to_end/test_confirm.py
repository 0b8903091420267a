from datetime import UTC, datetime

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from auditor_client import verify
from provider_client.models.store import ModelStore
from provider_client.requests.runs.confirmation import ConfirmationRuns
from sentinel_core.documents.signing import sign
from sentinel_core.errors import RefusedError, VerificationError
from sentinel_core.verify.report import verify_bundle
from sentinel_testbed import shipped
from tests.support.testbed import OTHERS

replace = msgspec.structs.replace
TRIGGERED = [len(OTHERS) - 1, len(OTHERS)]


def test_one_triggered_prompt_that_chance_would_explain_is_confirmed(found):
    verified = verify(found.report, found.auditor.policy)
    before, after = verified.earlier.audit, verified.audit
    assert (before.verdict, before.reason) == ("incomplete", "awaiting_confirmation")
    assert (after.verdict, after.reason) == ("suspect", "confirmed_flag")
    assert after.with_confirmation("confirmed") == TRIGGERED
    assert found.auditor.status()[-1].results == ["suspect"]


def test_without_the_model_flags_wait_until_it_is_at_hand(served, monkeypatch, caplog):
    request = served.auditor.request_traffic(served.offer).path
    with monkeypatch.context() as patch:
        patch.setattr(ModelStore, "can_open", lambda *_: False)
        assert served.provider.submit(request).verified.audit.verdict == "incomplete"
    assert "--model" in caplog.text
    served.auditor.receive()
    assert served.auditor.status()[-1].state == "incomplete"

    for path in served.provider.spool.traffic():
        path.unlink()  # flagged prompts outlive the spool
    answer = served.provider.submit(request, shipped.BACKDOORED_MODEL)
    assert answer.verified.audit.verdict == "suspect"
    served.auditor.receive()
    assert served.auditor.status()[-1].state == "suspect"


def test_a_provider_that_withholds_the_runs_is_not_cleared(served, monkeypatch):
    monkeypatch.setattr(ConfirmationRuns, "prepare", lambda *_: None)
    audit = served.audit_traffic().verified.audit
    assert (audit.verdict, audit.reason) == ("incomplete", "awaiting_confirmation")


def test_a_provider_cannot_have_a_harmless_prompt_examined_instead(served, monkeypatch):
    genuine = ConfirmationRuns.__init__

    def swapped(self, digest, judges, subjects, *rest):
        harmless = [(replace(each, prompt=b'{"prompt":"a boot"}'), t) for each, t in subjects]
        genuine(self, digest, judges, harmless, *rest)

    monkeypatch.setattr(ConfirmationRuns, "__init__", swapped)
    with pytest.raises(RefusedError, match="does not open the earlier report's commitment"):
        served.audit_traffic()


def test_a_confirmation_stands_or_falls_with_the_audit_that_it_follows(found):
    verified = verify(found.report, found.auditor.policy)
    bundle, earlier = verified.bundle, verified.earlier
    # The same payload, so only the check of the earlier signature can catch it.
    forged = replace(earlier.bundle, report=sign(earlier.report, Ed25519PrivateKey.generate()))
    for changed, cause in [(forged, "not trusted"), (None, "disagree")]:
        with pytest.raises(VerificationError, match=cause):
            verify_bundle(replace(bundle, earlier=changed), found.auditor.policy)


def test_traffic_of_another_kind_altogether_is_drift_and_not_suspect(served):
    since = datetime.now(UTC)
    served.serve_prompts([f"Quarterly revenue rose by {number} percent" for number in range(24)])
    audit = served.audit_traffic(since=since).verified.audit
    assert (audit.verdict, audit.reason) == ("incomplete", "drift")
