"""The ledger's findings by model, so that one follows its weights to every report about them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from auditor_client.ledger import AuditorLedger
from auditor_client.standing import Standing
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import Audit
from sentinel_core.verify.report import VerifiedReport


@dataclass(frozen=True, kw_only=True)
class ModelFinding:
    """The `requests` that found one model of one provider suspect, the oldest first.

    The first one's `report` came at the time `found`. The model has no name unless it was offered.
    A finding is closed for repaired weights, so one that is not open still holds for these.
    """

    provider: str
    model_digest: str
    model_name: str
    is_open: bool
    simulated: bool
    found: datetime
    age_days: int
    requests: list[str]
    report: Path


def model_findings(standings: Sequence[Standing], now: datetime) -> list[ModelFinding]:
    """The open ones first, and of those the oldest."""
    names = {key: model_names(standings, key) for key in {each.provider for each in standings}}
    groups = defaultdict(list)
    for each in standings:
        # A conflict leaves a finding open, or a second answer would be a way to be rid of it.
        is_open = each.state != "closed" and not each.settled
        for fault in each.faults:
            groups[each.provider, fault, is_open].append(each)
    findings = []
    for (provider, fault, is_open), group in groups.items():
        group.sort(key=answered_at)
        found = answered_at(first := group[0])
        findings.append(
            ModelFinding(
                provider=provider,
                model_digest=fault,
                model_name=names[provider].get(fault, ""),
                is_open=is_open,
                simulated=all(each.simulated for each in group),
                found=found,
                age_days=max(0, (now - found).days),
                requests=[each.request for each in group],
                report=first.reports[first.results.index("suspect")],
            )
        )
    return sorted(findings, key=lambda each: (not each.is_open, each.found))


def findings_about(
    verified: VerifiedReport, standings: Sequence[Standing], home: Path, now: datetime
) -> list[ModelFinding]:
    """What other requests, at any provider, have found in the weights that a report is about."""
    report, request = verified.report, verified.request
    findings = model_findings([s for s in standings if s.digest != report.request_digest], now)
    samples = report.result.samples if isinstance(report.result, Audit) else ()
    used = {each.target for each in samples}
    models = [ModelParts(report.model_digest)] + [
        model
        for at, model in enumerate(map(request.model_of, verified.targets))
        if at in used or model.digest == report.model_digest
    ]
    if findings and request.inspection:
        parts = calibrated_parts(home, report.provider, simulated=report.simulated)
        models += filter(None, [parts.get(report.model_digest)])
    within = contained(models)
    return [each for each in findings if each.model_digest in within]


def model_names(standings: Iterable[Standing], provider: str) -> dict[str, str]:
    """By digest, the name that this provider last gave each model."""
    named = (each for each in standings if each.provider == provider and each.model_name)
    return {each.model_digest: each.model_name for each in named}


def answered_at(standing: Standing) -> datetime:
    """When its report came, or else when it was issued."""
    return standing.received or standing.issued


def calibrated_parts(home: Path, provider: str, *, simulated: bool) -> dict[str, ModelParts]:
    """A provider's models as their calibrations name them. A digest does not tell its base."""
    known = AuditorLedger(home).calibrated(provider, simulated=simulated)
    return {each.model.digest: each.model for each in known}


def contained(models: Iterable[ModelParts]) -> dict[str, ModelParts]:
    """By digest. A finding about a base, or one adapter on it, holds for each model that has it."""
    return {each.digest: each for model in models for each in (model, *model.simpler())}
