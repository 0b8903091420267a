"""What an auditor has asked, and what came back."""

import sqlite3
from collections import defaultdict
from collections.abc import Set
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from auditor_client.standing import (
    Standing,
    State,
    StoredAnswer,
    close_findings,
    decisive_answers,
    disprove,
)
from sentinel_core.client.database import Database
from sentinel_core.documents.report import Audit, Calibration, outcome_of
from sentinel_core.documents.request import Request, Target
from sentinel_core.documents.signing import Signed
from sentinel_core.encoding import decode, encode
from sentinel_core.logs.profile import Profile
from sentinel_core.verify.report import VerifiedReport

_VERSION_1 = """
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
_MIGRATIONS = (_VERSION_1,)


class AuditorLedger:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._database = Database(home / "auditor.sqlite", _MIGRATIONS)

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
        answers: defaultdict[str, list[StoredAnswer]] = defaultdict(list)
        for request, *answer in self._database.execute(
            """SELECT request, stage, outcome, max(simulated), min(file), result, reason
            FROM reports GROUP BY request, stage, result ORDER BY min(received)"""
        ):
            answers[request].append(StoredAnswer(*answer))

        standings = {}
        for digest, name, kind, provider, model, due, reaudits, replays in requests:
            deadline, decisive = datetime.fromisoformat(due), decisive_answers(answers[digest])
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
                disprove(standings, replays, answers[digest])
        close_findings(standings, reaudited)
        return list(standings.values())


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
