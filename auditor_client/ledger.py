"""What an auditor has asked, and what came back."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from auditor_client.attempts import contradicts, supersedes
from auditor_client.standing import (
    Standing,
    StoredAnswer,
    StoredRequest,
    standings_of,
)
from sentinel_core.client.database import Database, time_text
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import Audit, Calibration, Report, new_baselines, outcome_of
from sentinel_core.documents.request import PromptSource, Request, Target
from sentinel_core.documents.signing import Signed
from sentinel_core.encoding import Record, decode, encode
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
_VERSION_2 = """
ALTER TABLE requests ADD COLUMN fault TEXT;
ALTER TABLE requests ADD COLUMN model_name TEXT NOT NULL DEFAULT '';
ALTER TABLE reports ADD COLUMN coverage REAL;
ALTER TABLE reports ADD COLUMN served INTEGER;
ALTER TABLE reports ADD COLUMN covered INTEGER NOT NULL DEFAULT 1;
ALTER TABLE reports ADD COLUMN awaits INTEGER NOT NULL DEFAULT 0;
ALTER TABLE reports ADD COLUMN faults TEXT;
ALTER TABLE reports ADD COLUMN sent TEXT;
ALTER TABLE reports ADD COLUMN disputed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE reports ADD COLUMN superseded INTEGER NOT NULL DEFAULT 0;
UPDATE reports SET disputed = 1 WHERE (request, stage) IN (
    SELECT request, stage FROM reports GROUP BY request, stage HAVING count(DISTINCT result) > 1
);
UPDATE reports SET superseded = 1
    WHERE NOT stage AND request IN (SELECT request FROM reports WHERE stage);
UPDATE reports SET covered = 0 WHERE reason = 'low_coverage';
UPDATE reports SET awaits = 1 WHERE reason = 'awaiting_confirmation';
CREATE TABLE added (
    baseline TEXT PRIMARY KEY, request TEXT NOT NULL REFERENCES requests,
    calibration TEXT NOT NULL, simulated INTEGER NOT NULL, sent TEXT, target BLOB NOT NULL
);
CREATE TABLE drifted (baseline TEXT PRIMARY KEY);
CREATE TABLE notices (
    request TEXT NOT NULL REFERENCES requests, kind TEXT NOT NULL, why TEXT NOT NULL,
    PRIMARY KEY (request, kind)
);
CREATE TABLE orders (provider TEXT PRIMARY KEY, terms BLOB NOT NULL);
CREATE TABLE announced (request TEXT NOT NULL, state TEXT NOT NULL, PRIMARY KEY (request, state))
"""
_MIGRATIONS = (_VERSION_1, _VERSION_2)
FILE_NAME = "auditor.sqlite"
_DISPROVED = """SELECT replays FROM requests JOIN reports ON reports.request = requests.digest
    WHERE reason = 'replay_mismatch'"""


@dataclass(frozen=True, kw_only=True)
class KnownBaseline:
    """A baseline that the auditor can pin, and the request for the `calibration` behind it.

    One that `was_added` is of a model that turned up in an audit of traffic.
    """

    target: Target
    model: ModelParts
    source: PromptSource
    calibration: str
    drifted: bool
    was_added: bool = False


class StandingOrder(Record, frozen=True, kw_only=True):
    """Audits of traffic at this interval, or with None no more. The rest goes to each request."""

    every: timedelta | None
    options: dict[str, int | float] = msgspec.field(default_factory=dict)


class AuditorLedger:
    """The file auditor.sqlite in an auditor's home."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._database = Database(home / FILE_NAME, _MIGRATIONS)

    def is_empty(self) -> bool:
        return not self._database.execute("SELECT 1 FROM requests LIMIT 1")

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
            # The provider chooses a calibration's traffic, so another choice proves nothing.
            if not (verified.request.kind == "calibrate" and verified.request.period):
                _compare_attempts(connection, verified.report.request_digest)
            request, result = verified.request, verified.report.result
            if isinstance(result, Audit):
                _insert_baseline_news(connection, verified)
            if request.trials and isinstance(result, Audit) and result.verdict == "suspect":
                # Flags that await confirmation are entered when that report comes.
                settled = set(result.findings()) - set(result.with_confirmation("awaited"))
                prompts = {request.trials[position].prompt_bytes() for position in settled}
                connection.executemany(
                    "INSERT OR IGNORE INTO suspect VALUES (?, ?)",
                    [(request.provider, prompt) for prompt in prompts - {b""}],
                )

    def add_notice(self, digest: str, kind: Literal["withdrawn", "declined"], why: str) -> None:
        self._database.execute("INSERT OR REPLACE INTO notices VALUES (?, ?, ?)", digest, kind, why)

    def set_order(self, provider: str, order: StandingOrder) -> None:
        """`provider` is a key, or empty for all providers, those that are added later too."""
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM orders WHERE ? IN (provider, '')", (provider,))
            connection.execute("INSERT INTO orders VALUES (?, ?)", (provider, encode(order)))

    def order(self, provider: str) -> StandingOrder | None:
        query = "SELECT terms FROM orders WHERE provider IN (?, '') ORDER BY provider DESC"
        rows = self._database.execute(query, provider)
        return decode(rows[0][0], StandingOrder, "the ledger") if rows else None

    def announced(self) -> set[tuple[str, str]]:
        """The digests of requests, each with a state that the hook has been told of."""
        return set(self._database.execute("SELECT request, state FROM announced"))

    def add_announced(self, digest: str, state: str) -> None:
        self._database.execute("INSERT OR IGNORE INTO announced VALUES (?, ?)", digest, state)

    def calibrated(
        self, provider: str, *, simulated: bool, without: Set[bytes] = frozenset()
    ) -> list[KnownBaseline]:
        """The baselines of all of a provider's models, oldest first.

        Leaves out those in conflict, and those calibrated on one of the prompts `without`.
        """
        drifted = {name for (name,) in self._database.execute("SELECT baseline FROM drifted")}
        found: list[tuple[str, KnownBaseline]] = []
        for digest, issued, data, baselines, _ in self._database.execute(
            # Of several attempts from equal inputs, the provider holds the last one's baselines.
            f"""SELECT requests.digest, issued, signed, baseline, max(sent) FROM requests
            JOIN reports ON reports.request = requests.digest
            WHERE kind = 'calibrate' AND provider = ? AND simulated = ?
                AND requests.digest NOT IN ({_DISPROVED})
            GROUP BY requests.digest HAVING NOT total(disputed)""",
            provider,
            simulated,
        ):
            request = _stored_request(data)
            if without and not without.isdisjoint(each.prompt_bytes() for each in request.trials):
                continue
            for target, name in zip(request.targets, baselines.split(), strict=True):
                entry = KnownBaseline(
                    target=replace(target, baseline=name),
                    model=request.model_of(target),
                    source=request.source,
                    calibration=digest,
                    drifted=name in drifted,
                )
                found.append((issued, entry))
        sources = {each.calibration: each.source for _, each in found}
        for issued, calibration, data in self._database.execute(
            f"""SELECT issued, calibration, target FROM added JOIN requests ON request = digest
            WHERE provider = ? AND simulated = ? AND digest NOT IN ({_DISPROVED}) ORDER BY sent""",
            provider,
            simulated,
        ):
            target = decode(data, Target, "the ledger")
            if target.model and calibration in sources:
                entry = KnownBaseline(
                    target=target,
                    model=target.model,
                    source=sources[calibration],
                    calibration=calibration,
                    drifted=target.baseline in drifted,
                    was_added=True,
                )
                found.append((issued, entry))
        return [entry for _, entry in sorted(found, key=lambda each: each[0])]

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

    def audited_until(
        self, provider: str, models: Collection[str], *, simulated: bool
    ) -> datetime | None:
        """Where the checked periods of traffic end or first have a gap.

        A model without any takes over from the provider's earlier models. An audit is a gap if it
        checked too little, was disproved, or was simulated although the policy wants hardware.
        """
        rows = self._database.execute(
            f"""SELECT model, since, until, max(covered AND (? OR NOT simulated))
                AND requests.digest NOT IN ({_DISPROVED})
            FROM requests JOIN reports ON reports.request = requests.digest
            WHERE kind = 'traffic' AND provider = ? GROUP BY requests.digest ORDER BY since""",
            simulated,
            provider,
        )
        rows = [row for row in rows if row[0] in models] or rows
        if not rows:
            return None
        end = rows[0][1]
        for _, since, until, checked in rows:
            if checked and since <= end:
                end = max(end, until)
        return datetime.fromisoformat(end)

    def standings(self, now: datetime) -> list[Standing]:
        answers: defaultdict[str, list[StoredAnswer]] = defaultdict(list)
        for request, *answer in self._database.execute(
            """SELECT request, stage, outcome, max(simulated), min(file), result, reason, awaits,
            faults, disputed, superseded, min(received), coverage, served
            FROM reports GROUP BY request, stage, result
            ORDER BY max(sent), min(received)"""
        ):
            answers[request].append(StoredAnswer(*answer))
        requests = self._database.execute(
            """SELECT digest, name, kind, provider, model, deadline, reaudits, replays, fault,
            model_name, issued, since, until,
            (SELECT why FROM notices WHERE request = digest AND notices.kind = 'withdrawn'),
            (SELECT why FROM notices WHERE request = digest AND notices.kind = 'declined')
            FROM requests ORDER BY issued"""
        )
        return standings_of([StoredRequest(*row) for row in requests], answers, self._home, now)


def _insert_baseline_news(connection: sqlite3.Connection, verified: VerifiedReport) -> None:
    audit, report = verified.audit, verified.report
    origin = (
        report.request_digest,
        verified.request.calibration,
        report.simulated,
        _sent(verified),
    )
    is_final = verified.earlier or not audit.needs_confirmation
    # Only a confirmation shows that the provider got its copies of the added baselines.
    added = [(each.baseline, *origin, encode(each)) for each in audit.added if is_final]
    connection.executemany("INSERT OR IGNORE INTO added VALUES (?, ?, ?, ?, ?, ?)", added)
    drifted = [(each.baseline,) for each in audit.count_tests if each.outcome == "drift"]
    connection.executemany("INSERT OR IGNORE INTO drifted VALUES (?)", drifted)


def _insert_report(connection: sqlite3.Connection, verified: VerifiedReport, file: str) -> None:
    report, result = verified.report, verified.report.result
    connection.execute(
        f"INSERT OR IGNORE INTO reports VALUES ({'?, ' * 17}0, 0)",
        (
            verified.bundle.report.digest,
            report.request_digest,
            report.kind == "confirm",
            report.result_digest,
            outcome_of(result),
            None if isinstance(result, Calibration) else result.reason,
            " ".join(new_baselines(result)) if isinstance(result, Calibration) else None,
            report.simulated,
            time_text(verified.verified_as_of),
            file,
            encode(verified.bundle),
            result.coverage if isinstance(result, Audit) else None,
            _served(result) if isinstance(result, Audit) else None,
            not isinstance(result, Audit) or result.coverage >= verified.request.min_coverage,
            isinstance(result, Audit)
            and (
                result.reason == "awaiting_confirmation"
                or (result.needs_confirmation and not verified.earlier)
            ),
            " ".join(each.digest for each in verified.faulty_models),
            _sent(verified),
        ),
    )


def _served(audit: Audit) -> int:
    return max(len(audit.samples), audit.traffic.served if audit.traffic else 0)


def _sent(verified: VerifiedReport) -> str | None:
    sent = (verified.earlier or verified).sent
    return time_text(sent) if sent else None


def _compare_attempts(connection: sqlite3.Connection, request: str) -> None:
    """Marks a request's reports that contradict each other, and those that are followed up."""
    query = "SELECT result, bundle FROM reports WHERE request = ? GROUP BY result, stage"
    rows = connection.execute(query, (request,)).fetchall()
    if len(rows) < 2:
        return
    reports = [_stored_report(data) for _, data in rows]
    for report in reports:
        disputed = any(contradicts(report, other) for other in reports)
        superseded = any(supersedes(other, report) for other in reports)
        connection.execute(
            """UPDATE reports SET disputed = ?, superseded = ?
            WHERE request = ? AND result = ? AND stage = ?""",
            (disputed, superseded, request, report.result_digest, report.kind == "confirm"),
        )


def _stored_report(data: bytes) -> Report:
    signed = Bundle.parse(data, "the ledger's report").report
    return signed.verify(Report, [signed.signer])


def _stored_request(data: bytes) -> Request:
    signed = decode(data, Signed, "the ledger")
    return signed.verify(Request, [signed.signer])


def _insert_request(connection: sqlite3.Connection, request: Request, signed: Signed) -> None:
    order = request.inspection
    repairs = order.repairs if order else None
    connection.execute(
        "INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            signed.digest,
            request.name,
            request.kind,
            request.provider,
            request.model_digest,
            time_text(request.issued),
            time_text(request.deadline),
            time_text(request.period.since) if request.period else None,
            time_text(request.period.until) if request.period else None,
            request.finding.request_digest if request.finding else repairs,
            order.replay.request_digest if order and order.replay else None,
            bool(order and order.scan),
            encode(signed),
            request.finding.fault if request.finding else None,
            request.model_name,
        ),
    )
