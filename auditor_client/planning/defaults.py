"""What the auditor works out from the ledger where an argument is left out."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from auditor_client.planning.reaudit import reaudit_detector
from auditor_client.standing import Standing
from sentinel_core.client.inputs.prompt_list import ListedPrompt
from sentinel_core.documents.kinds import KINDS
from sentinel_core.documents.request import Offer, Target
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike

if TYPE_CHECKING:
    from auditor_client.auditor import Auditor

logger = logging.getLogger("auditor_client")
_AUDITS = [kind for kind, traits in KINDS.items() if traits.audits_logs]
_WITH_FINDINGS = [kind for kind, traits in KINDS.items() if traits.opens_finding]


def open_finding(auditor: "Auditor", offer: PathLike) -> Path:
    """The report of the provider's latest finding that is not closed, and about other weights."""
    for standing in _findings(auditor, auditor.open_offer(offer)):
        logger.info("this is about the finding of %s", standing.request)
        return standing.reports[0]
    raise InputError(
        "the ledger has no open finding about other weights of this provider; is the offer that "
        "of the repaired model?"
    )


def latest_audit(auditor: "Auditor", offer: PathLike) -> Path:
    """The report of the latest challenge or traffic audit of the offered weights."""
    offered = auditor.open_offer(offer)
    for standing in _answered(auditor, offered, *_AUDITS):
        if standing.model_digest in offered.digests:
            logger.info("this replays the logs of %s", standing.request)
            return standing.reports[0]
    raise InputError("the ledger has no audit of the offered weights to replay")


def repeated_calibration(
    auditor: "Auditor", offer: PathLike, given: dict[str, Any]
) -> dict[str, Any]:
    """The `given` arguments, filled in from the provider's last calibration on prompts.

    With an open finding, the detector is set as that finding's re-audit needs it.
    """
    offered = auditor.open_offer(offer)
    if not any(each.sampler is None or each.sampler.takes_prompt for each in offered.profiles):
        return given
    for standing in _answered(auditor, offered, "calibrate"):
        request = auditor.verify(standing.reports[0]).request
        if any(trial.prompt for trial in request.trials):
            break
    else:
        return given
    logger.info("this takes the prompts of %s", request.name)
    targets = request.targets
    for finding in _findings(auditor, offered):
        found = auditor.verify(finding.reports[0])
        if found.request.targets:
            # The parent's target brings along that of the own runs.
            sample = found.audit.samples[found.audit.findings()[0]]
            target = found.targets[sample.target_index]
            rest = (found.targets[sample.own_run.target],) if sample.own_run else targets[1:]
            targets = (replace(target, detector=reaudit_detector(target.detector)), *rest)
            break
    prompts = [
        ListedPrompt(each.prompt, None, each.negative_prompt, each.prompt_2)
        for each in request.trials
    ]
    settings = _settings(targets, offered, for_finding=targets is not request.targets)
    # A detector's settings go together, so they are taken whole or not at all.
    kept = settings if given.keys().isdisjoint(("detector", "false_alarm_rate", "short")) else {}
    return {"prompts": prompts, "samples": request.samples, **kept, **given}


def _settings(targets: Sequence[Target], offer: Offer, *, for_finding: bool) -> dict[str, Any]:
    """The arguments of `request_calibration` that give these targets again."""
    first, last = targets[0].detector, targets[-1]
    settings: dict[str, Any] = {"false_alarm_rate": first.false_alarm_rate}
    # Otherwise the default applies, so that a parent is used as soon as one is offered.
    if for_finding or not first.traits.can_confirm:
        settings["detector"] = first.name
    served = last if first.parent else targets[0]
    settings["short"] = served.detector.short
    numbers = [n for n, each in enumerate(offer.profiles, start=1) if each.id == served.profile.id]
    if numbers:
        settings["profile"] = numbers[0]
    if first.parent and first.parent.checked:
        settings["parent"] = first.parent.digest
    return settings


def _findings(auditor: "Auditor", offer: Offer) -> Iterator[Standing]:
    for standing in _answered(auditor, offer, *_WITH_FINDINGS):
        is_open = standing.state == "suspect" and set(standing.faults).isdisjoint(offer.digests)
        if is_open and auditor.verify(standing.reports[0]).opens_finding:
            yield standing


def _answered(auditor: "Auditor", offer: Offer, *kinds: str) -> Iterator[Standing]:
    """The latest first."""
    for standing in reversed(auditor.status()):
        if standing.provider == offer.provider and standing.kind in kinds and standing.reports:
            yield standing
