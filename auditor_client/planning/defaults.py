"""What the auditor works out from the ledger where an argument is left out."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from auditor_client.standing import Standing
from sentinel_core.client.prompt_list import ListedPrompt
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.documents.kinds import KINDS
from sentinel_core.documents.request import Offer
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
        if standing.model_digest == offered.model_digest:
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
    detector = request.targets[0].detector
    for finding in _findings(auditor, offered):
        found = auditor.verify(finding.reports[0])
        if found.request.targets:
            target = found.audit.samples[found.audit.findings()[0]].target or 0
            detector = found.request.targets[target].detector
            # The paper's rule cannot confirm a flag, as a re-audit must.
            detector = detector if detector.traits.can_confirm else DetectorSettings(name="tiles")
            break
    prompts = [ListedPrompt(each.prompt, None, each.negative_prompt) for each in request.trials]
    settings = {
        "detector": detector.name,
        "false_alarm_rate": detector.false_alarm_rate,
        "short": detector.short,
    }
    # A detector's settings go together, so they are taken whole or not at all.
    kept = settings if given.keys().isdisjoint(settings) else {}
    return {"prompts": prompts, "samples": request.samples, **kept, **given}


def _findings(auditor: "Auditor", offer: Offer) -> Iterator[Standing]:
    for standing in _answered(auditor, offer, *_WITH_FINDINGS):
        is_open = standing.state == "suspect" and standing.model_digest != offer.model_digest
        if is_open and auditor.verify(standing.reports[0]).opens_finding:
            yield standing


def _answered(auditor: "Auditor", offer: Offer, *kinds: str) -> Iterator[Standing]:
    """The latest first."""
    for standing in reversed(auditor.status()):
        if standing.provider == offer.provider and standing.kind in kinds and standing.reports:
            yield standing
