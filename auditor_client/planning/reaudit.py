"""What a re-audit may rest on, so that a new baseline cannot hide a failed repair."""

from collections.abc import Sequence

from sentinel_core.documents.request import Finding, Offer, Suspicion, Target
from sentinel_core.errors import InputError
from sentinel_core.verify.report import VerifiedReport


def require_repaired(found: VerifiedReport, offer: Offer) -> None:
    request = found.request
    if not found.opens_finding:
        raise InputError(
            "a re-audit starts from the `suspect` report of a challenge, of traffic or of a scan"
        )
    if request.provider != offer.provider:
        raise InputError("the offer and the report are from different providers")
    if request.model_digest == offer.model_digest:
        raise InputError("the offer is for the very weights that the report found suspect")


def plan_reaudit(
    found: VerifiedReport, offer: Offer, calibrated: Sequence[tuple[str, Target]]
) -> tuple[list[Target], Finding]:
    """`calibrated` holds the offered model's usable targets and prompt sources, oldest first."""
    audit, request = found.audit, found.request
    require_repaired(found, offer)
    samples = [audit.samples[position] for position in audit.open_questions()]
    used = sorted({sample.target or 0 for sample in samples})
    targets = [_counterpart(request.targets[index], calibrated) for index in used]
    suspicions = (
        Suspicion(each.commitment, used.index(each.target or 0), each.confirmation == "confirmed")
        for each in samples
    )
    return targets, Finding(found.report.request_digest, tuple(suspicions))


def _counterpart(old: Target, calibrated: Sequence[tuple[str, Target]]) -> Target:
    if not old.profile.follows_from_prompt:
        raise InputError("these samples cannot be made again from prompts; audit the model anew")
    for source, new in reversed(calibrated):
        # Traffic is the provider's choice, and could be filled with the trigger.
        if source == "auditor" and new.profile.id == old.profile.id and _as_keen(new, old):
            return new
    raise InputError(
        "the repaired model needs a baseline from your own unflagged prompts, for the report's "
        f"profile ({old.profile}), with the detector tiles set as in the report"
    )


def _as_keen(new: Target, old: Target) -> bool:
    if not old.detector.traits.can_confirm:
        return new.detector.name == "tiles" and not new.detector.short
    return new.detector == old.detector
