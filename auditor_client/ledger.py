"""What an auditor has asked, and what came back."""

import dataclasses
import sqlite3
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from sentinel_core.bundle import VerifiedReport
from sentinel_core.database import Database
from sentinel_core.encoding import decode, encode
from sentinel_core.profile import Profile
from sentinel_core.report import Audit, Calibration, outcome_of
from sentinel_core.request import Request, Target
from sentinel_core.signing import Signed

_SCHEMA = """
CREATE TABLE requests (
    digest TEXT PRIMARY KEY, name TEXT NOT NULL, kind TEXT NOT NULL, provider TEXT NOT NULL,
    model TEXT NOT NULL, issued TEXT NOT NULL, deadline TEXT NOT NULL,
    since TEXT, until TEXT, reaudits TEXT, replays TEXT, scans INTEGER NOT NULL,
    signed BLOB NOT NULL
);
CREATE TABLE reports (
    digest TEXT PRIMARY KEY, request TEXT NOT NULL REFERENCES requests, stage INTEGER NOT NULL,
    result TEXT NOT NULL, outcome TEXT NOT NULL, reason TEXT, baseline TEXT,
    simulated INTEGER NOT NULL, received TEXT NOT NULL, file TEXT NOT NULL, bundle BLOB NOT NULL
);
CREATE TABLE suspect (provider TEXT NOT NULL, prompt BLOB NOT NULL, PRIMARY KEY (provider, prompt));
CREATE INDEX reports_by_request ON reports (request)
"""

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


class _Answer(NamedTuple):
    stage: int
    outcome: State
    simulated: bool
    file: str
    result: str
    reason: str | None


class AuditorLedger:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._database = Database(home / "auditor.sqlite", version=1, schema=_SCHEMA)

    def add_request(self, request: Request, signed: Signed) -> None:
        with self._database.transaction() as connection:
            _insert_request(connection, request, signed)

    def add_report(self, verified: VerifiedReport, file: Path) -> None:
        name = file.relative_to(self._home).as_posix()
        with self._database.transaction() as connection:
            # The request bears our signature, so it may refill a ledger that was lost.
            _insert_request(connection, verified.request, verified.bundle.request)
            for each in filter(None, (verified.earlier, verified)):
                _insert_report(connection, each, name)
            request, result = verified.request, verified.report.result
            if request.trials and isinstance(result, Audit) and result.verdict == "suspect":
                # Flags that await confirmation are entered when that report comes.
                settled = set(result.findings()) - set(result.with_confirmation("awaited"))
                prompts = {request.trials[position].prompt_bytes() for position in settled}
                connection.executemany(
                    "INSERT OR IGNORE INTO suspect VALUES (?, ?)",
                    [(request.provider, prompt) for prompt in prompts - {b""}],
                )

    def targets(
        self, provider: str, model: str, *, simulated: bool, without: Set[bytes] = frozenset()
    ) -> list[tuple[str, Target]]:
        """The calibrated targets with their prompt sources, oldest first.

        Leaves out those in conflict, and those calibrated on one of the prompts `without`.
        """
        rows = self._database.execute(
            """SELECT signed, min(baseline) FROM requests
            JOIN reports ON reports.request = requests.digest
            WHERE kind = 'calibrate' AND provider = ? AND model = ? AND simulated = ?
            GROUP BY requests.digest HAVING count(DISTINCT result) = 1 ORDER BY issued""",
            provider,
            model,
            simulated,
        )
        found = []
        for data, baseline in rows:
            request = _stored_request(data)
            if without.isdisjoint(trial.prompt_bytes() for trial in request.trials):
                found.append((str(request.source), replace(request.targets[0], baseline=baseline)))
        return found

    def suspect_prompts(self, provider: str) -> set[bytes]:
        """The auditor's own prompts that were confirmed, or stand behind a `suspect` count."""
        rows = self._database.execute("SELECT prompt FROM suspect WHERE provider = ?", provider)
        return {prompt for (prompt,) in rows}

    def scanned(self, provider: str, model: str, *, simulated: bool) -> list[Profile]:
        """The profiles under which these weights have had a scan."""
        query = """SELECT signed FROM requests JOIN reports ON reports.request = requests.digest
            WHERE scans AND provider = ? AND model = ? AND simulated = ?"""
        rows = self._database.execute(query, provider, model, simulated)
        orders = (_stored_request(data).inspection for (data,) in rows)
        return [order.profile for order in orders if order]

    def audited_until(self, provider: str, model: str) -> datetime | None:
        """Where the answered periods of traffic end or first have a gap.

        A model without any takes over from the provider's earlier models. A disproved audit
        is a gap.
        """
        rows = self._database.execute(
            """SELECT model, since, until FROM requests WHERE kind = 'traffic' AND provider = ?
            AND digest IN (SELECT request FROM reports) AND digest NOT IN (
                SELECT replays FROM requests JOIN reports ON reports.request = requests.digest
                WHERE reason = 'replay_mismatch'
            ) ORDER BY since""",
            provider,
        )
        end = None
        for _, since, until in [row for row in rows if row[0] == model] or rows:
            if end is None or since <= end:
                end = max(end or until, until)
        return datetime.fromisoformat(end) if end else None

    def standings(self, now: datetime) -> list[Standing]:
        requests = self._database.execute(
            "SELECT digest, name, kind, provider, model, deadline, reaudits, replays "
            "FROM requests ORDER BY issued"
        )
        answers: defaultdict[str, list[_Answer]] = defaultdict(list)
        for request, *answer in self._database.execute(
            """SELECT request, stage, outcome, max(simulated), min(file), result, reason
            FROM reports GROUP BY request, stage, result ORDER BY min(received)"""
        ):
            answers[request].append(_Answer(*answer))

        standings = {}
        for digest, name, kind, provider, model, due, reaudits, replays in requests:
            deadline, decisive = datetime.fromisoformat(due), _decisive(answers[digest])
            state: State = "overdue" if now > deadline else "open"
            if decisive:
                state = "conflict" if len(decisive) > 1 else decisive[0].outcome
            standings[digest] = Standing(
                request=name,
                digest=digest,
                follows=reaudits or replays,
                kind=kind,
                provider=provider,
                model_digest=model,
                deadline=deadline,
                state=state,
                simulated=any(answer.simulated for answer in decisive),
                results=[answer.outcome for answer in decisive],
                result_digests=[answer.result for answer in decisive],
                reports=[self._home / answer.file for answer in decisive],
            )
        reaudited = {digest: reaudits for digest, *_, reaudits, _ in requests if reaudits}
        for digest, *_, replays in requests:
            if replays in standings:
                _disprove(standings, replays, answers[digest])
        _close_findings(standings, reaudited)
        return list(standings.values())


def _decisive(answers: list[_Answer]) -> list[_Answer]:
    """A confirmation supersedes its audit, but hides no conflict among the audit's reports."""
    audits = [answer for answer in answers if answer.stage == 0]
    confirmations = [answer for answer in answers if answer.stage == 1]
    return confirmations if confirmations and len(audits) == 1 else audits


def _disprove(standings: dict[str, Standing], audit: str, replays: list[_Answer]) -> None:
    """A finding stands, since nobody forges logs to be found out."""
    standing = standings[audit]
    if standing.state in ("clean", "incomplete") and any(
        each.reason == "replay_mismatch" and standing.simulated >= each.simulated
        for each in replays
    ):
        standings[audit] = dataclasses.replace(standing, state="disproved")


def _close_findings(standings: dict[str, Standing], reaudited: dict[str, str]) -> None:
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
            if standing and standing.state == "suspect" and standing.simulated >= repair.simulated:
                standings[other] = dataclasses.replace(
                    standing, state="closed", closed_by=repair.request
                )


def _insert_report(connection: sqlite3.Connection, verified: VerifiedReport, file: str) -> None:
    report, result = verified.report, verified.report.result
    connection.execute(
        "INSERT OR IGNORE INTO reports VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            verified.bundle.report.digest,
            report.request_digest,
            report.kind == "confirm",
            report.result_digest,
            outcome_of(result),
            None if isinstance(result, Calibration) else result.reason,
            result.baseline if isinstance(result, Calibration) else None,
            report.simulated,
            _text(verified.verified_as_of),
            file,
            encode(verified.bundle),
        ),
    )


def _stored_request(data: bytes) -> Request:
    signed = decode(data, Signed, "the ledger")
    return signed.verify(Request, [signed.signer])


def _insert_request(connection: sqlite3.Connection, request: Request, signed: Signed) -> None:
    order = request.inspection
    repairs = order.repairs if order else None
    connection.execute(
        "INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            signed.digest,
            request.name,
            request.kind,
            request.provider,
            request.model_digest,
            _text(request.issued),
            _text(request.deadline),
            _text(request.period.since) if request.period else None,
            _text(request.period.until) if request.period else None,
            request.finding.request_digest if request.finding else repairs,
            order.replay.request_digest if order and order.replay else None,
            bool(order and order.scan),
            encode(signed),
        ),
    )


def _text(moment: datetime) -> str:
    """Sorts as time does."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds")
