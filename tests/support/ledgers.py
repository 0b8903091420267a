"""An auditor's ledger of several providers, with reports that came on chosen days."""

from datetime import UTC, datetime, time, timedelta
from itertools import count

from msgspec.structs import replace

from auditor_client.ledger import AuditorLedger
from enclave.audit.verdict import conclude
from sentinel_core.documents.bundle import Receipt
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.model import ModelParts, Parent
from sentinel_core.documents.report import CountTest
from sentinel_core.documents.request import Finding, Period, Suspicion
from sentinel_core.documents.signing import sign
from sentinel_core.documents.withheld import withhold
from sentinel_core.encoding import sha256
from sentinel_core.verify.policy import Policy
from sentinel_core.verify.report import accept_bundle
from tests.support.reports import MODEL, TARGET, Notary, audit_of, sample

DAY = timedelta(days=1)
TODAY = datetime.combine(datetime.now(UTC), time(), UTC)
PARENT = Parent(digest=sha256(b"parent"), name="public/parent", dtype="float32", checked=True)
PROBE = replace(
    TARGET,
    profile=replace(TARGET.profile, prediction_type="sample"),
    detector=DetectorSettings(name="parent", parent=PARENT),
)


def adapted(number, base=MODEL):
    return ModelParts(base, (sha256(b"adapter %d" % number),))


def samples_of(*marks):
    return [sample(mark, number=number) for number, mark in enumerate(marks)]


def withheld_audit(request, samples, outcomes=(), **more):
    """An audit of traffic as the auditor gets it. `outcomes` are those of the first count tests."""
    outcomes = [*outcomes, *["within_chance"] * len(request.targets)]
    tests = [
        CountTest(baseline=target.baseline, false_alarm_rate=0.01, outcome=outcome)
        for target, outcome in zip(request.targets, outcomes, strict=False)
    ]
    return withhold(conclude(request, samples, tests, **more), bytes(32))[0]


class Office:
    """Makes the auditor's `home`. Providers go by their number, and times are days before today."""

    def __init__(self, home, names=("Aster", "Birch", "Cedar")):
        providers = [
            Identity(role="provider", name=name, secret=bytes([number]) * 32)
            for number, name in enumerate(names)
        ]
        Identity.create(home, "auditor", "The auditor")
        Policy.create(home, [each.card for each in providers], simulated=True)
        self.home, self.ledger, self._numbers = home, AuditorLedger(home), count()
        self.notaries = [Notary(home, each) for each in providers]

    def ask(self, provider, ago, kind="traffic", days=1, **fields):
        """Enters a request. One for traffic is about the `days` before it."""
        notary, issued = self.notaries[provider], TODAY - ago * DAY
        period = Period(issued - days * DAY, issued) if kind == "traffic" else None
        defaults = {"id": sha256(b"%d" % next(self._numbers))[:32], "period": period}
        request = notary.request(
            kind, issued=issued, deadline=issued + 7 * DAY, **defaults | fields
        )
        self.ledger.add_request(request, sign(request, notary.auditor.signing_key))
        return request

    def answer(self, request, result):
        """Enters a report that came when its request was issued. Returns it, with its file."""
        (notary,) = [each for each in self.notaries if each.provider.card.key == request.provider]
        bundle = notary.bundle(request, result)
        receipt = Receipt(report_digest=bundle.report.digest, time=request.issued)
        bundle = replace(bundle, receipt=sign(receipt, notary.auditor.signing_key))
        verified = accept_bundle(bundle, notary.policy, notary.auditor)
        self.ledger.add_report(verified, path := verified.save(self.home))
        return path, verified

    def audit(self, provider, ago, samples=None, **fields):
        request = self.ask(provider, ago, **fields)
        return self.answer(request, withheld_audit(request, samples or samples_of("clean")))

    def close(self, provider, ago, found, **fields):
        """A clean re-audit of other weights."""
        finding = Finding(found[1].report.request_digest, (Suspicion(MODEL, 0, True),))
        fields = {"finding": finding, "samples": 1, "model_digest": sha256(b"repaired")} | fields
        request = self.ask(provider, ago, "reaudit", **fields)
        return self.answer(request, audit_of(request, [sample()]))
