"""Whether the provider's policy allows a request. Each answer tells the auditor a little."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from provider_client.ledger import ProviderLedger
from sentinel_core.client.scan_references import scan_settings
from sentinel_core.client.text import visible
from sentinel_core.documents.request import Request, Target
from sentinel_core.documents.scan import ScanSettings
from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import ConsentError
from sentinel_core.verify.consent_rules import ConsentRules
from sentinel_core.verify.policy import Policy


def consent_rules(policy: Policy) -> ConsentRules:
    return policy.consent or ConsentRules()


def require_consent(
    request: Request, digest: str, policy: Policy, ledger: ProviderLedger, now: datetime
) -> None:
    rules = consent_rules(policy)
    if request.inspection and request.kind not in rules.kinds:
        raise ConsentError(
            'an inspection sends your weights to the enclave. To agree, add "inspect" to the '
            "policy's `kinds`; `sentinel provider scan` first shows what the scan will find"
        )
    if request.kind not in rules.kinds:
        raise ConsentError(f"the policy's `kinds` does not allow a {request.kind} request")
    if now > request.deadline:
        raise ConsentError(
            f"the request expired on {request.deadline:%Y-%m-%d %H:%M %Z}; ask for a new one"
        )
    if request.period and now < request.period.until:
        raise ConsentError(
            f"the period runs until {request.period.until:%Y-%m-%d %H:%M:%S %Z}; submit after that"
        )
    require_sample_count(request.samples or 0, rules)
    require_few_repeats(request, digest, (), rules, ledger, keep=False)
    require_few_inspections(request, digest, policy, ledger, keep=False)
    if request.inspection and request.inspection.scan:
        _require_known_references(request.inspection.scan, rules)
    offered = ledger.offered_profiles(request.model_digest)
    if any(profile.digest not in offered for profile in request.profiles):
        raise ConsentError("the request names a model or profile that this provider never offered")
    for target in request.targets:
        _require_target(request, target, policy, ledger)


def require_few_repeats(
    request: Request,
    digest: str,
    traffic: Sequence[Path],
    rules: ConsentRules,
    ledger: ProviderLedger,
    *,
    keep: bool,
) -> None:
    """Logs of traffic count too: overlapping periods would single out one private request."""
    # torch's generators use only the low 32 bits of a seed.
    asked: list[object] = [(t.prompt_bytes(), t.seed % 2**32) for t in request.trials]
    asked += [each.commitment for each in request.finding.suspicions] if request.finding else []
    samples = [(request.model_digest, each) for each in asked] + [path.name for path in traffic]
    uses = ledger.count_uses(digest, samples, allowed=rules.max_repeats, keep=keep)
    if uses > rules.max_repeats:
        what = (
            "one log of this period would be sent"
            if traffic
            else "one prompt and seed would be run"
        )
        raise ConsentError(
            f"{what} {uses} times; the policy's `max_repeats` is {rules.max_repeats}"
        )


def require_few_inspections(
    request: Request, digest: str, policy: Policy, ledger: ProviderLedger, *, keep: bool
) -> None:
    """Each nonce is another search, and so another chance to accuse a clean model."""
    order, most = request.inspection, consent_rules(policy).max_repeats
    subjects: dict[str, tuple[str, str]] = {}
    if order and order.scan:
        subjects["this model would be scanned"] = ("scan", request.model_digest)
    if order and order.replay:
        subjects["one audit would be replayed"] = ("replay", order.replay.request_digest)
    for what, subject in subjects.items():
        if (uses := ledger.count_uses(digest, [subject], allowed=most, keep=keep)) > most:
            raise ConsentError(f"{what} {uses} times; the policy's `max_repeats` is {most}")


def require_sample_count(count: int, rules: ConsentRules) -> None:
    if count > rules.max_samples:
        raise ConsentError(
            f"the request covers {count} samples; the policy's `max_samples` is {rules.max_samples}"
        )


def _require_target(
    request: Request, target: Target, policy: Policy, ledger: ProviderLedger
) -> None:
    rules = consent_rules(policy)
    if target.detector.name not in rules.detectors:
        raise ConsentError(f"the policy's `detectors` does not allow {target.detector.name}")
    if (rate := target.detector.false_alarm_rate) not in rules.false_alarm_rates:
        raise ConsentError(f"the policy's `false_alarm_rates` does not allow {rate}")
    agreed = ledger.baselines(request, target.profile.id, simulated=policy.simulated is not None)
    if target.baseline is None:
        if list(agreed.values()).count(request.source) >= rules.max_baselines:
            raise ConsentError(
                f"this model and profile already have a baseline from {request.source} prompts, "
                f"and the policy's `max_baselines` is {rules.max_baselines}: each further "
                "threshold would reveal more of the logs"
            )
    elif target.baseline not in agreed:
        # A baseline of the auditor's own making would be a free threshold query.
        raise ConsentError(
            f"baseline {target.baseline[:16]} is not in this provider's ledger; if its calibration "
            "broke off, answer that request again"
        )


def _require_known_references(scan: ScanSettings, rules: ConsentRules) -> None:
    """A reference of the auditor's own making could accuse any model, or query its statistics."""
    shipped = scan_settings(scan.method).references
    for reference in scan.references:
        digest = sha256(encode(reference))
        if reference not in shipped and digest not in rules.references:
            raise ConsentError(
                "the request pins a scan reference that did not come with this installation "
                f"({visible(reference.measured_on)}); to accept it, add {digest} to the policy's "
                "`references`"
            )
