"""Verifies a report offline, in the numbered steps below."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import msgspec

from sentinel_core.documents.bundle import Bundle, Receipt
from sentinel_core.documents.exchange.handshake import Consent
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import Audit, Calibration, Inspection, Report, calls_for_repair
from sentinel_core.documents.request import Request, Target
from sentinel_core.documents.signing import sign
from sentinel_core.documents.withheld import opened
from sentinel_core.encoding import encode_for_people
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.files import write_atomically
from sentinel_core.verify.attestation import Attestation
from sentinel_core.verify.evidence import verify_evidence
from sentinel_core.verify.policy import Policy


@dataclass(frozen=True, kw_only=True)
class VerifiedReport:
    """A report that has passed every check. Only `verify_bundle` makes one.

    The provider's copy of a report on traffic has the `opening` of its withheld statuses.
    """

    bundle: Bundle
    report: Report
    request: Request
    attestation: Attestation
    auditor_name: str
    provider_name: str
    verified_as_of: datetime
    # By the provider's clock. A report of format 1 has none.
    sent: datetime | None = None
    earlier: "VerifiedReport | None"
    opening: bytes = field(default=b"", repr=False)

    def save(self, home: Path) -> Path:
        """Writes the report into the home's `reports`, and returns its path."""
        path = self._path(home)
        write_atomically(path, [encode_for_people(self.bundle)])
        return path

    def saved_in(self, home: Path) -> Path:
        """The report's file in this home, written again if it has gone."""
        return self._path(home) if self._path(home).exists() else self.save(home)

    def _path(self, home: Path) -> Path:
        # Named by request and result, so that a conflicting report overwrites nothing.
        stage = "-confirm" if self.earlier else ""
        name = f"{self.request.name}{stage}-{self.report.result_digest[:8]}.report.json"
        return home / "reports" / name

    @property
    def targets(self) -> tuple[Target, ...]:
        """What a sample's `target` counts in: the request's, then those that the audit added."""
        result = self.report.result
        return (*self.request.targets, *(result.added if isinstance(result, Audit) else ()))

    def faulty_model(self, position: int) -> ModelParts:
        """The model to repair for a flagged sample: a base, or a base with adapters."""
        sample = self.audit.samples[position]
        return sample.fault or self.request.model_of(self.targets[sample.target_index])

    @property
    def faulty_models(self) -> list[ModelParts]:
        """The models that a finding is about, the one with the most samples first."""
        if not calls_for_repair(self.report.result):
            return []
        if isinstance(self.report.result, Inspection):
            return [ModelParts(self.report.model_digest)]
        counts = Counter(map(self.faulty_model, self.audit.findings()))
        return [model for model, _ in counts.most_common()]

    @property
    def opens_finding(self) -> bool:
        """Whether a finding starts here. After a failed re-audit, it is still the first one."""
        order = self.request.inspection
        repeats = self.request.finding or (order and order.repairs)
        return calls_for_repair(self.report.result) and not repeats

    @cached_property
    def audit(self) -> Audit:
        """With the statuses that the report withholds, if there is an `opening`."""
        if not isinstance(result := self.report.result, Audit):
            raise InputError(f"{self.request.name} is not an audit of logs")
        return opened(result, self.opening) if self.opening else result

    @property
    def calibration(self) -> Calibration:
        if not isinstance(self.report.result, Calibration):
            raise InputError(f"{self.request.name} is not a calibration")
        return self.report.result

    @property
    def inspection(self) -> Inspection:
        if not isinstance(self.report.result, Inspection):
            raise InputError(f"{self.request.name} is not an inspection")
        return self.report.result


def verify_bundle(bundle: Bundle, policy: Policy) -> VerifiedReport:
    """The report, if all of it holds under the policy. Raises VerificationError otherwise."""
    # 1. Only the policy's own side can vouch for the time. The other could backdate.
    at = datetime.now(UTC)
    if bundle.receipt:
        receipt = bundle.receipt.verify(Receipt, policy.names("auditor") | policy.names("provider"))
        if receipt.report_digest != bundle.report.digest:
            raise VerificationError("the report was altered: its receipt is for another one")
        if bundle.receipt.signer in policy.names(policy.role):
            at = receipt.time
    return _verify_at(bundle, policy, at)


def _verify_at(bundle: Bundle, policy: Policy, at: datetime) -> VerifiedReport:
    auditors, providers = policy.names("auditor"), policy.names("provider")

    # 2. A trusted auditor asked for it, and a trusted provider answered.
    request = bundle.request.verify(Request, auditors)
    consent = bundle.consent.verify(Consent, providers)

    # 3. An enclave that is accepted for this kind of request signed the report.
    attestation = verify_evidence(bundle.evidence, policy, at, request.traits.enclave)
    report = bundle.report.verify(Report, [attestation.enclave_key])

    # 4. All of them speak of the same thing.
    bindings: dict[str, set[object]] = {
        "request": {bundle.request.digest, report.request_digest, consent.request_digest},
        "consent": {bundle.consent.digest, report.consent_digest},
        "auditor": {bundle.request.signer, request.auditor, report.auditor},
        "provider": {bundle.consent.signer, request.provider, report.provider},
        "enclave key": {attestation.enclave_key, consent.enclave_key},
        "measurement": {attestation.measurement, report.measurement},
        "kind of evidence": {attestation.simulated, report.simulated},
        "model": {request.model_digest, report.model_digest},
        "kind of request": {"confirm" if bundle.earlier else request.kind, report.kind},
        "earlier report": {
            consent.follows,
            bundle.earlier.report.digest if bundle.earlier else None,
        },
    }
    for name, values in bindings.items():
        if len(values) != 1:
            raise VerificationError(f"the parts of this report disagree about the {name}")
    if not _answers(report, request):
        raise VerificationError("the report's result does not answer its request")
    if isinstance(report.result, Audit):
        used = [test.baseline for test in report.result.count_tests]
        if used != [target.baseline for target in (*request.targets, *report.result.added)]:
            raise VerificationError("the report used other baselines than its request pins")

    # 5. The enclave takes an earlier report on trust, so it is checked here.
    if bundle.earlier and (bundle.earlier.earlier or bundle.earlier.request != bundle.request):
        raise VerificationError("the confirmation does not follow an audit of its request")

    return VerifiedReport(
        earlier=_verify_at(bundle.earlier, policy, at) if bundle.earlier else None,
        bundle=bundle,
        report=report,
        request=request,
        attestation=attestation,
        auditor_name=auditors[request.auditor],
        provider_name=providers[request.provider],
        verified_as_of=at,
        sent=consent.time,
    )


def _answers(report: Report, request: Request) -> bool:
    result, order = report.result, request.inspection
    if isinstance(result, Inspection):
        done = (bool(result.scan), bool(result.replayed))
        return order is not None and done == (bool(order.scan), bool(order.replay))
    if isinstance(result, Audit) and not result.fits(request):
        return False
    if isinstance(result, Calibration) and len(result.by_target) != len(request.targets):
        return False
    return order is None and isinstance(result, Calibration) == (request.kind == "calibrate")


def accept_bundle(bundle: Bundle, policy: Policy, receiver: Identity) -> VerifiedReport:
    """Verifies a report that has just arrived, under a receipt that dates it."""
    if bundle.receipt is None or bundle.receipt.signer != receiver.card.key:
        receipt = Receipt(report_digest=bundle.report.digest, time=datetime.now(UTC))
        bundle = msgspec.structs.replace(bundle, receipt=sign(receipt, receiver.signing_key))
    return verify_bundle(bundle, policy)
