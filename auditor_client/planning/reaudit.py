"""What a re-audit may rest on, so that a new baseline cannot hide a failed repair."""

from collections.abc import Sequence

from auditor_client.ledger import KnownBaseline
from auditor_client.planning.targets import as_target
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.request import Finding, Offer, Suspicion, Target
from sentinel_core.errors import InputError
from sentinel_core.verify.report import VerifiedReport


def repaired_model(found: VerifiedReport, offer: Offer) -> ModelParts:
    """The model of a finding that the offered one replaces."""
    if not found.opens_finding:
        raise InputError(
            "a re-audit starts from the `suspect` report of a challenge, of traffic or of a scan"
        )
    if found.request.provider != offer.provider:
        raise InputError("the offer and the report are from different providers")
    faulty = found.faulty_models
    if any(each.digest in offer.digests for each in faulty):
        raise InputError("the offer is for the very weights that the report found suspect")
    named = [each for each in faulty if each.digest == offer.replaces] or faulty
    if len(named) > 1:
        raise InputError(
            f"the report is about {len(faulty)} models, and the offer does not say which one it "
            "replaces; use the offer that `sentinel provider detox` wrote"
        )
    return named[0]


def plan_reaudit(
    found: VerifiedReport, offer: Offer, calibrated: Sequence[KnownBaseline]
) -> tuple[list[Target], Finding]:
    """The targets and the finding of a re-audit. `calibrated` has the oldest first."""
    audit, fault = found.audit, repaired_model(found, offer)
    findings = set(audit.findings())
    samples = [
        audit.samples[position]
        for position in audit.open_questions()
        # What another model is at fault for takes a repair of its own.
        if position not in findings or found.faulty_model(position) == fault
    ]
    counterparts = {
        index: as_target(_counterpart(found.targets[index], offer, calibrated), offer)
        for index in sorted({each.flag_target for each in samples})
    }
    targets = list({each.baseline: each for each in counterparts.values()}.values())
    suspicions = (
        Suspicion(
            each.commitment,
            targets.index(counterparts[each.flag_target]),
            each.confirmation == "confirmed",
        )
        for each in samples
    )
    words = sorted({word for at in counterparts for word in audit.count_tests[at].word_digests})
    digest = found.report.request_digest
    return targets, Finding(digest, tuple(suspicions), fault.digest, tuple(words))


def reaudit_detector(found: DetectorSettings) -> DetectorSettings:
    """How the detector must be set to re-audit a finding that it made."""
    # The paper's rule cannot confirm a flag, as a re-audit must.
    return found if found.traits.can_confirm else DetectorSettings(name="tiles")


def _counterpart(old: Target, offer: Offer, calibrated: Sequence[KnownBaseline]) -> KnownBaseline:
    if not old.profile.follows_from_prompt:
        raise InputError("these samples cannot be made again from prompts; audit the model anew")
    for each in reversed(calibrated):
        # Traffic is the provider's choice, and could be filled with the trigger.
        is_own = each.model.digest in offer.digests and each.source == "auditor"
        if is_own and each.target.profile.id == old.profile.id and _as_keen(each.target, old):
            return each
    raise InputError(
        "the repaired model needs a baseline from your own unflagged prompts, for the report's "
        f"profile ({old.profile}), with the detector {reaudit_detector(old.detector).name} set as "
        "in the report"
    )


def _as_keen(new: Target, old: Target) -> bool:
    if not old.detector.traits.can_confirm:
        return new.detector.name == "tiles" and not new.detector.short
    ours, theirs = (
        (
            each.name,
            each.false_alarm_rate,
            each.short,
            each.encoder,
            each.parent and each.parent.digest,
        )
        for each in (new.detector, old.detector)
    )
    return ours == theirs
