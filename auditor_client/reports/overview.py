"""Where all providers stand, from the auditor's ledger, so that no report is read again."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from auditor_client.reports.daily import Day, daily_coverage
from auditor_client.reports.findings import (
    ModelFinding,
    answered_at,
    calibrated_parts,
    contained,
    model_findings,
    model_names,
)
from auditor_client.standing import Standing, State
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.model import ModelParts
from sentinel_core.errors import SentinelError
from sentinel_core.verify.policy import Policy
from sentinel_core.verify.report import verify_bundle

ProviderState = State | Literal["unaudited"]
# What needs attention first comes first.
URGENCY: tuple[ProviderState, ...] = (
    "suspect",
    "disproved",
    "conflict",
    "overdue",
    "declined",
    "incomplete",
    "unaudited",
    "closed",
    "clean",
)


@dataclass(frozen=True, kw_only=True)
class ModelOverview:
    """An offered model, with the number of its answered `audits` and the `latest` of them.

    `findings` are about these weights or a part of them, at any provider.
    """

    digest: str
    name: str
    audits: int
    latest: Standing | None
    findings: list[ModelFinding]


@dataclass(frozen=True, kw_only=True)
class ProviderOverview:
    """One provider. Its `standing` is the most urgent state in `attention`, or else `latest`'s.

    It is also `suspect` if the weights of that latest audit have an open finding elsewhere.
    `waiting` counts the requests that are not due yet. The latest of the `models` comes first.
    """

    name: str
    key: str
    standing: ProviderState
    simulated: bool
    latest: Standing | None
    attention: list[Standing]
    waiting: int
    models: list[ModelOverview]
    coverage: list[Day]

    @property
    def needs_attention(self) -> bool:
        return bool(self.attention) or self.standing == "suspect"


@dataclass(frozen=True, kw_only=True)
class Overview:
    """Every provider at one `time`, the most urgent first, and their findings, the oldest first."""

    time: datetime
    simulated: bool
    open_findings: list[ModelFinding]
    providers: list[ProviderOverview]


def overview_of(
    standings: Sequence[Standing], home: Path, policy: Policy, now: datetime
) -> Overview:
    """Has each provider that the policy or the ledger knows."""
    standings = [_with_coverage(each, policy) for each in standings]
    names = policy.names("provider")
    findings = model_findings(standings, now)
    by_provider: dict[str, list[Standing]] = {key: [] for key in names}
    for each in standings:
        by_provider.setdefault(each.provider, []).append(each)
    simulated = policy.simulated is not None
    providers = [
        _provider(
            names.get(key, f"key {key[:16]}, not in the policy"),
            key,
            own,
            _models(own, findings, home, simulated),
            daily_coverage(own, now, simulated=simulated),
        )
        for key, own in by_provider.items()
    ]
    return Overview(
        time=now,
        simulated=simulated or any(each.simulated for each in standings),
        open_findings=[each for each in findings if each.is_open],
        providers=sorted(providers, key=_urgency),
    )


def _with_coverage(standing: Standing, policy: Policy) -> Standing:
    """A ledger of format 1 kept no coverage. A report that no longer verifies counts as none."""
    if standing.kind == "traffic" and standing.reports and standing.coverage is None:
        with suppress(SentinelError):
            audit = verify_bundle(Bundle.load(standing.reports[-1]), policy).audit
            return replace(standing, coverage=audit.coverage)
    return standing


def _provider(
    name: str, key: str, own: Sequence[Standing], models: list[ModelOverview], coverage: list[Day]
) -> ProviderOverview:
    attention = [each for each in own if each.needs_attention]
    attention.sort(key=lambda each: URGENCY.index(each.state))
    latest = next(reversed(_audits(own)), None)
    standing: ProviderState = "unaudited"
    # A simulated finding, which anybody can make, does not outweigh an audit on hardware.
    if latest and any(
        each.is_open and (latest.simulated or not each.simulated) for each in models[0].findings
    ):
        standing = "suspect"
    elif attention:
        standing = attention[0].state
    elif latest:
        standing = "closed" if latest.faults else latest.state
    return ProviderOverview(
        name=name,
        key=key,
        standing=standing,
        simulated=any(each.simulated for each in (*attention, latest) if each),
        latest=latest,
        attention=attention,
        waiting=sum(each.state == "open" for each in own),
        models=models,
        coverage=coverage,
    )


def _models(
    own: Sequence[Standing], findings: Sequence[ModelFinding], home: Path, simulated: bool
) -> list[ModelOverview]:
    if not own:
        return []
    audits = defaultdict(list)
    for each in reversed(_audits(own)):
        audits[each.model_digest].append(each)
    models, names = [], model_names(own, own[0].provider)
    digests = dict.fromkeys([*audits, *(each.model_digest for each in reversed(own))])
    # Without a finding, a model's parts do not matter, and no calibration needs to be read.
    parts = calibrated_parts(home, own[0].provider, simulated=simulated) if findings else {}
    for digest in digests:
        within = contained([parts.get(digest, ModelParts(digest))])
        models.append(
            ModelOverview(
                digest=digest,
                name=names.get(digest, ""),
                audits=len(audits[digest]),
                latest=next(iter(audits[digest]), None),
                findings=[each for each in findings if each.model_digest in within],
            )
        )
    return models


def _audits(standings: Sequence[Standing]) -> list[Standing]:
    """Those that have a verdict, the oldest first."""
    return [each for each in standings if each.results and each.kind != "calibrate"]


def _urgency(provider: ProviderOverview) -> tuple[int, float, str]:
    """Of providers that stand alike, the one whose trouble is older comes first."""
    since = answered_at(provider.attention[0]).timestamp() if provider.attention else float("inf")
    return URGENCY.index(provider.standing), since, provider.name
