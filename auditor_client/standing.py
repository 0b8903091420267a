"""Where each request stands, and the rules by which later reports close or disprove it."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
    "declined",
    "withdrawn",
]
_FINDINGS = ("suspect", "disproved")
_UNDECIDED = ("overdue", "conflict", "incomplete", "declined")
_DECIDED = ("calibrated", "clean", "suspect", "closed")
_SEVERITY: dict[State, int] = {"incomplete": 1, "suspect": 2}


@dataclass(frozen=True, kw_only=True)
class Standing:
    """Where one request stands. `results` has more than one entry only in a conflict.

    A `suspect` audit is `closed` once a re-audit of repaired weights, `closed_by`, is clean.
    An audit is `disproved` once a replay has shown that its logs do not follow from the weights.
    `follows` is the digest of the request that this one re-audits or replays. `faults` are the
    digests of the models that a finding is about.
    An undecided request is `settled` once a later one has done its job, or the auditor has
    withdrawn it. `why` is the reason for a withdrawal, or the provider's for declining.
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
    faults: list[str] = dataclasses.field(default_factory=list)
    model_name: str = ""
    issued: datetime
    received: datetime | None = None
    # The period of an audit of traffic.
    since: datetime | None = None
    until: datetime | None = None
    coverage: float | None = None
    served: int | None = None
    reason: str | None = None
    why: str = ""
    settled: bool = False

    @property
    def needs_attention(self) -> bool:
        return self.state in _FINDINGS or (self.state in _UNDECIDED and not self.settled)


class StoredRequest(NamedTuple):
    """A request as the ledger lists it. A re-audit has the `fault` that it is about."""

    digest: str
    name: str
    kind: str
    provider: str
    model: str
    deadline: str
    reaudits: str | None
    replays: str | None
    fault: str | None
    model_name: str
    issued: str
    since: str | None
    until: str | None
    # The reasons that came with either notice.
    withdrawn: str | None
    declined: str | None


class StoredAnswer(NamedTuple):
    """One result of a request. The stage is 0 for an audit, and 1 for its confirmation."""

    stage: int
    outcome: State
    simulated: bool
    file: str
    result: str
    reason: str | None
    awaits: bool
    # Digests with spaces between them. Format 1 has None, which stands for the request's model.
    faults: str | None
    # Another result of the request is from other logs.
    disputed: bool
    # A confirmation has taken its place.
    superseded: bool
    received: str
    coverage: float | None
    served: int | None


def standings_of(
    requests: Sequence[StoredRequest],
    answers: Mapping[str, list[StoredAnswer]],
    home: Path,
    now: datetime,
) -> list[Standing]:
    """Where each request stands at this time, in the order given."""
    standings = {
        each.digest: _standing(each, _decisive(answers.get(each.digest, [])), home, now)
        for each in requests
    }
    for each in requests:
        if each.replays in standings:
            _disprove(standings, str(each.replays), answers.get(each.digest, []))
    attempts = defaultdict(list)
    for each in requests:
        if each.reaudits:
            attempts[each.reaudits].append(each)
    for finding, reaudits in attempts.items():
        _close(standings, finding, reaudits)
    return _with_settled(list(standings.values()))


def _standing(
    request: StoredRequest, decisive: Sequence[StoredAnswer], home: Path, now: datetime
) -> Standing:
    deadline = datetime.fromisoformat(request.deadline)
    state: State = "open"
    if decisive:
        state = "conflict" if len(decisive) > 1 else decisive[0].outcome
    # A host could drop just the confirmation that says `suspect`.
    if now > deadline and (not decisive or (state == "incomplete" and decisive[0].awaits)):
        state = "overdue"
    if not decisive and request.declined is not None:
        state = "declined"
    if not decisive and request.withdrawn is not None:
        state = "withdrawn"
    faults = [
        request.model if each.faults is None else each.faults
        for each in decisive
        if each.outcome == "suspect"
    ]
    return Standing(
        request=request.name,
        digest=request.digest,
        follows=request.reaudits or request.replays,
        kind=request.kind,
        provider=request.provider,
        model_digest=request.model,
        deadline=deadline,
        state=state,
        simulated=any(answer.simulated for answer in decisive),
        results=[answer.outcome for answer in decisive],
        result_digests=[answer.result for answer in decisive],
        reports=[home / answer.file for answer in decisive],
        faults=list(dict.fromkeys(" ".join(faults).split())),
        model_name=request.model_name,
        issued=datetime.fromisoformat(request.issued),
        received=_time(decisive[-1].received) if decisive else None,
        since=_time(request.since),
        until=_time(request.until),
        coverage=decisive[-1].coverage if decisive else None,
        served=decisive[-1].served if decisive else None,
        reason=decisive[-1].reason if decisive else None,
        why=request.withdrawn or (request.declined if state == "declined" else None) or "",
        settled=request.withdrawn is not None and state in _UNDECIDED,
    )


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _with_settled(standings: list[Standing]) -> list[Standing]:
    decided: defaultdict[tuple[str, str], list[Standing]] = defaultdict(list)
    for position, each in reversed(list(enumerate(standings))):
        later = decided[each.provider, each.kind]
        if each.state in _DECIDED:
            later.append(each)
        # No later report explains a conflict, and another challenge has other prompts.
        elif each.state != "conflict" and each.kind != "challenge" and each.state in _UNDECIDED:
            settled = each.settled or any(_does_job_of(each, other) for other in later)
            standings[position] = dataclasses.replace(each, settled=settled)
    return standings


def _does_job_of(earlier: Standing, later: Standing) -> bool:
    if earlier.reports and not _may_overrule(later.simulated, earlier):
        return False
    if (
        earlier.kind == "traffic"
        and earlier.since
        and earlier.until
        and later.since
        and later.until
    ):
        return later.since <= earlier.since and earlier.until <= later.until
    is_same_job = later.follows == earlier.follows
    return is_same_job and (earlier.kind == "reaudit" or later.model_digest == earlier.model_digest)


def _decisive(answers: list[StoredAnswer]) -> list[StoredAnswer]:
    """Those that contradict each other, or else the worst, and of equally bad ones the last."""
    # Answering again must not undo a finding.
    if found := [each for each in answers if each.outcome == "suspect" and each.stage == 1]:
        return [max(found, key=lambda each: len(each.faults or ""))]
    for stage in (0, 1):
        if disputed := [each for each in answers if each.disputed and each.stage == stage]:
            return disputed
    current = [each for each in answers if not each.superseded]
    return sorted(current, key=lambda each: _SEVERITY.get(each.outcome, 0))[-1:]


def _disprove(standings: dict[str, Standing], audit: str, replays: list[StoredAnswer]) -> None:
    """A finding stands, since nobody forges logs to be found out."""
    standing = standings[audit]
    if standing.state in ("clean", "incomplete", "calibrated") and any(
        each.reason == "replay_mismatch" and _may_overrule(each.simulated, standing)
        for each in replays
    ):
        standings[audit] = dataclasses.replace(standing, state="disproved")


def _close(standings: dict[str, Standing], finding: str, reaudits: Sequence[StoredRequest]) -> None:
    """Closes a finding once each of its models is repaired, and with it the failed repairs."""
    tried = [standings[each.digest] for each in reaudits]
    # The same weights must not have failed another re-audit.
    failed = {each.model_digest for each in tried if "suspect" in each.results}
    repairs = [
        (request.fault, repair)
        for request, repair in zip(reaudits, tried, strict=True)
        if repair.state == "clean" and repair.model_digest not in failed
    ]
    faults = set(standings[finding].faults) if finding in standings else set()
    for standing in filter(None, (standings.get(finding), *tried)):
        valid = [(f, each) for f, each in repairs if _may_overrule(each.simulated, standing)]
        # Only a finding about one model has re-audits that name no fault.
        cleared = {fault for fault, _ in valid}
        if (
            standing.state == "suspect"
            and valid
            and (faults <= cleared or (None in cleared and len(faults) <= 1))
        ):
            closed = dataclasses.replace(standing, state="closed", closed_by=valid[-1][1].request)
            standings[standing.digest] = closed


def _may_overrule(simulated: bool, standing: Standing) -> bool:
    """A simulated report, which anybody can make, never overrules one from hardware."""
    return standing.simulated or not simulated
