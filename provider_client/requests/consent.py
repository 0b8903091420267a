"""Whether the provider's policy allows a request. Each answer tells the auditor a little."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from provider_client.ledger import Flagged, ProviderLedger, offer_key
from sentinel_core.client.scan_references import scan_settings
from sentinel_core.client.text import visible
from sentinel_core.documents.request import Period, Request, Target
from sentinel_core.documents.weights.scan import ScanSettings
from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import ConsentError
from sentinel_core.verify.consent_rules import ConsentRules
from sentinel_core.verify.policy import Policy

if TYPE_CHECKING:
    from provider_client.requests.context import Answer, Context

_BEGINNING = datetime(1970, 1, 1, tzinfo=UTC)
_AROUND = timedelta(hours=1)
# The hours around a period are busy if they hold this many times `min_period_requests`.
_BUSY = 2


def consent_rules(policy: Policy) -> ConsentRules:
    """The policy's rules, or the default ones."""
    return policy.consent or ConsentRules()


def require_consent(
    request: Request, digest: str, policy: Policy, ledger: ProviderLedger, now: datetime
) -> None:
    """Raises ConsentError unless the policy allows this request now."""
    rules = consent_rules(policy)
    if request.inspection and request.kind not in rules.kinds:
        raise ConsentError(
            'an inspection sends your weights to the enclave. To agree, add "inspect" to the '
            "policy's `kinds`; `sentinel provider scan` first shows what the scan will find"
        )
    if request.kind not in rules.kinds:
        raise ConsentError(f"the policy's `kinds` does not allow a {request.kind} request")
    if ledger.is_called_off(request, digest):
        raise ConsentError("the request was withdrawn or declined; ask for a new one")
    if now > request.deadline:
        raise ConsentError(
            f"the request expired on {request.deadline:%Y-%m-%d %H:%M %Z}; ask for a new one"
        )
    if request.period and now < request.period.until:
        raise ConsentError(
            f"the period runs until {request.period.until:%Y-%m-%d %H:%M:%S %Z}; submit after that"
        )
    _require_sample_count(request.samples or 0, rules)
    require_few_repeats(request, digest, (), rules, ledger, keep=False)
    require_few_inspections(request, digest, policy, ledger, keep=False)
    if request.inspection and request.inspection.scan:
        _require_known_references(request.inspection.scan, rules)
    if request.inspection:
        _require_offered(request.model_digest, request.inspection.profile.digest, ledger)
    for target in request.targets:
        _require_target(request, target, policy, ledger)


def require_own_finding(request: Request, found: "Answer | None") -> dict[str, Flagged]:
    """What opens the commitments of a re-audit, if it follows up its own auditor's finding.

    Otherwise a re-audit would be a way to ask about users' prompts again and again.
    """
    assert request.finding
    verified = found.verified if found else None
    if found and verified and verified.opens_finding and verified.request.targets:
        audit = verified.audit
        askable = {audit.samples[position].commitment for position in audit.open_questions()}
        known = {each.commitment: each for each in found.flagged if each.commitment in askable}
        if verified.request.auditor != request.auditor:
            raise ConsentError("the re-audit is about a finding of another auditor")
        if request.model_digest in (each.digest for each in verified.faulty_models):
            raise ConsentError("the re-audit is about the very weights that were found suspect")
        if all(each.commitment in known for each in request.finding.suspicions):
            return known
    raise ConsentError("the re-audit names samples that no finding in this ledger has flagged")


def traffic_to_send(context: "Context", paths: Sequence[Path]) -> list[Path]:
    """A period's logs, without those that are no longer due where the request says so.

    A baseline that replaces a drifted one gets no log that was sent before it was made.
    """
    request, ledger = context.request, context.ledger
    most = consent_rules(context.policy).max_repeats
    start = ledger.usable_from([str(each.baseline) for each in request.targets])
    if not (request.only_due or start):
        return list(paths)
    earlier = set(context.spool.traffic(Period(_BEGINNING, start))) if start else set()
    uses = ledger.uses(context.signed.digest, [path.name for path in paths])
    counted = list(zip(paths, uses, strict=True))
    if request.only_due:
        return [path for path, used in counted if used < (1 if path in earlier else most)]
    if start and any(used and path in earlier for path, used in counted):
        raise ConsentError(
            "this baseline replaces one that had drifted, so it is for traffic from "
            f"{start:%Y-%m-%d %H:%M:%S %Z} on"
        )
    return list(paths)


def require_company(context: "Context", paths: Sequence[Path]) -> None:
    """Refuses a period that picks a few requests out of many: its verdict would be about them.

    Few requests are fine where there were no more, as on a quiet day.
    """
    request, least = context.request, consent_rules(context.policy).min_period_requests
    period = request.period
    if period is None or not paths:
        return
    if math.ceil(request.min_coverage * len(paths)) < least <= len(paths):
        raise ConsentError(
            f"at a coverage of {request.min_coverage:.0%}, fewer than {least} requests (the "
            "policy's `min_period_requests`) could decide the verdict; ask for a higher one"
        )
    if len(paths) >= least:
        return
    start = max(period.since, _BEGINNING + _AROUND) - _AROUND
    own = [path.name for path in paths]
    before, later = (
        {path.name for path in context.spool.traffic(Period(since, until))}
        for since, until in ((start, period.until), (period.until, period.until + _AROUND))
    )
    uses = partial(context.ledger.uses, context.signed.digest)
    # The end of a busy day may be left over for a later audit, but not be asked for again.
    if not any(uses(own)) and period.until - period.since >= _AROUND:
        before = {name for name, used in zip(before, uses(before), strict=True) if not used}
    if len({*own, *before, *later}) >= _BUSY * least:
        raise ConsentError(
            f"this period holds fewer than {least} requests (the policy's `min_period_requests`) "
            "although the hours around it were busier, so its verdict would single out those "
            "users; ask for a longer period"
        )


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


def _require_sample_count(count: int, rules: ConsentRules) -> None:
    if count > rules.max_samples:
        raise ConsentError(
            f"the request covers {count} samples; the policy's `max_samples` is {rules.max_samples}"
        )


def _require_offered(model: str, key: str, ledger: ProviderLedger) -> None:
    if key not in ledger.offered_profiles(model):
        raise ConsentError("the request names a model or profile that this provider never offered")


def _require_target(
    request: Request, target: Target, policy: Policy, ledger: ProviderLedger
) -> None:
    rules, detector = consent_rules(policy), target.detector
    model = request.model_of(target).digest
    _require_offered(model, offer_key(target.profile, detector.parent), ledger)
    if detector.name not in rules.detectors and not detector.traits.uses_parent:
        raise ConsentError(f"the policy's `detectors` does not allow {detector.name}")
    if (rate := detector.false_alarm_rate) not in rules.false_alarm_rates:
        raise ConsentError(f"the policy's `false_alarm_rates` does not allow {rate}")
    simulated = policy.simulated is not None
    agreed = ledger.baselines(request.auditor, model, target.profile.id, simulated=simulated)
    if target.baseline is None:
        # The second target of a calibration comes only with the first, which thus limits both.
        alike = [each for each in agreed.values() if each == (request.source, False)]
        if target == request.targets[0] and len(alike) >= rules.max_baselines:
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
