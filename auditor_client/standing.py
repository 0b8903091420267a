"""Where each request stands, and the rules by which later reports close or disprove it."""

import dataclasses
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

State = Literal[
    "open",
    "overdue",
    "conflict",
    "calibrated",
    "clean",
    "suspect",
    "incomplete",
    "closed",
    "disproved",
]


@dataclass(frozen=True, kw_only=True)
class Standing:
    """Where one request stands. `results` has more than one entry only in a conflict.

    A `suspect` audit is `closed` once a re-audit of repaired weights, `closed_by`, is clean.
    An audit is `disproved` once a replay has shown that its logs do not follow from the weights.
    `follows` is the digest of the request that this one re-audits or replays.
    """

    request: str
    digest: str
    follows: str | None
    kind: str
    provider: str
    model_digest: str
    deadline: datetime
    state: State
    simulated: bool
    results: list[str]
    result_digests: list[str]
    reports: list[Path]
    closed_by: str | None = None


class StoredAnswer(NamedTuple):
    """One result of a request. The stage is 0 for an audit, and 1 for its confirmation."""

    stage: int
    outcome: State
    simulated: bool
    file: str
    result: str
    reason: str | None


def decisive_answers(answers: list[StoredAnswer]) -> list[StoredAnswer]:
    """A confirmation supersedes its audit, but hides no conflict among the audit's reports."""
    audits = [answer for answer in answers if answer.stage == 0]
    confirmations = [answer for answer in answers if answer.stage == 1]
    return confirmations if confirmations and len(audits) == 1 else audits


def disprove(standings: dict[str, Standing], audit: str, replays: list[StoredAnswer]) -> None:
    """A finding stands, since nobody forges logs to be found out."""
    standing = standings[audit]
    if standing.state in ("clean", "incomplete") and any(
        each.reason == "replay_mismatch" and _may_overrule(each.simulated, standing)
        for each in replays
    ):
        standings[audit] = dataclasses.replace(standing, state="disproved")


def close_findings(standings: dict[str, Standing], reaudited: dict[str, str]) -> None:
    """Closes a finding, and with it the failed repairs that came before the one that worked."""
    for digest, finding in reaudited.items():
        repair = standings[digest]
        attempts = [other for other, found in reaudited.items() if found == finding]
        # The same weights must not have failed another re-audit.
        failed = {standings[a].model_digest for a in attempts if "suspect" in standings[a].results}
        if repair.state != "clean" or repair.model_digest in failed:
            continue
        for other in (finding, *attempts):
            standing = standings.get(other)
            if (
                standing
                and standing.state == "suspect"
                and _may_overrule(repair.simulated, standing)
            ):
                standings[other] = dataclasses.replace(
                    standing, state="closed", closed_by=repair.request
                )


def _may_overrule(simulated: bool, standing: Standing) -> bool:
    """A simulated report, which anybody can make, never overrules one from hardware."""
    return standing.simulated or not simulated
