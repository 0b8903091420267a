"""What a provider has offered and answered. Prompts, baselines and triggers in it are encrypted."""

import hmac
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from sqlite3 import Connection

from sentinel_core.client.database import Database, time_text
from sentinel_core.crypto import cipher
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.model import Parent
from sentinel_core.documents.report import Audit, calls_for_repair
from sentinel_core.documents.request import Offer, Request, Target
from sentinel_core.documents.weights.scan import ReversedTrigger
from sentinel_core.encoding import Count, Record, decode, encode, sha256
from sentinel_core.errors import DamagedFileError
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import commitment, prompt_texts
from sentinel_core.verify.report import VerifiedReport

_VERSION_1 = """
CREATE TABLE models (
    digest TEXT PRIMARY KEY, location TEXT NOT NULL, dtype TEXT NOT NULL, lora TEXT
);
CREATE TABLE offered (model TEXT NOT NULL, profile TEXT NOT NULL, PRIMARY KEY (model, profile));
CREATE TABLE baselines (
    id TEXT PRIMARY KEY, auditor TEXT NOT NULL, model TEXT NOT NULL, profile TEXT NOT NULL,
    source TEXT NOT NULL, simulated INTEGER NOT NULL, encrypted BLOB NOT NULL
);
CREATE TABLE uses (
    sample BLOB NOT NULL, request TEXT NOT NULL, uses INTEGER NOT NULL,
    PRIMARY KEY (sample, request)
) WITHOUT ROWID;
CREATE TABLE answers (
    request TEXT PRIMARY KEY, bundle BLOB NOT NULL, encrypted_flagged BLOB NOT NULL,
    calls_for_repair INTEGER NOT NULL
);
CREATE TABLE triggers (model TEXT PRIMARY KEY, encrypted BLOB NOT NULL);
CREATE TABLE repairs (request TEXT PRIMARY KEY, ending BLOB NOT NULL, announced INTEGER NOT NULL)
"""
_VERSION_2 = """
CREATE TABLE offers (model TEXT PRIMARY KEY, offer BLOB NOT NULL, encrypted_words BLOB NOT NULL);
CREATE TABLE refusals (request TEXT PRIMARY KEY, time TEXT NOT NULL, count INTEGER NOT NULL);
CREATE TABLE notices (request TEXT NOT NULL, signer TEXT NOT NULL, PRIMARY KEY (request, signer));
CREATE TABLE sent (offer TEXT NOT NULL, auditor TEXT NOT NULL, PRIMARY KEY (offer, auditor));
CREATE INDEX uses_by_request ON uses (request);
ALTER TABLE baselines ADD COLUMN drifted INTEGER NOT NULL DEFAULT 0;
ALTER TABLE baselines ADD COLUMN usable_from TEXT;
ALTER TABLE baselines ADD COLUMN request TEXT;
ALTER TABLE answers ADD COLUMN until TEXT;
ALTER TABLE answers ADD COLUMN encrypted_opening BLOB;
ALTER TABLE answers ADD COLUMN prompts_since TEXT;
UPDATE answers SET prompts_since = strftime('%Y-%m-%dT%H:%M:%f000+00:00', 'now')
"""
_MIGRATIONS = (_VERSION_1, _VERSION_2)
_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(minutes=1), timedelta(hours=6)
_SAME_SUBJECT = "auditor = ? AND model = ? AND profile = ? AND simulated = ?"


class Flagged(Record, frozen=True):
    """A flagged sample's private side, which opens its commitment."""

    position: Count
    prompt: bytes
    seed: int | None
    salt: bytes

    @property
    def text(self) -> str | None:
        return prompt_texts(self.prompt).get("prompt")

    @property
    def commitment(self) -> str:
        return commitment(self.salt, self.prompt, self.seed)


@dataclass(frozen=True)
class ModelLocation:
    """Where a model was loaded from, and how."""

    location: str
    dtype: str
    lora: str | None = None


class RepairEnding(Record, frozen=True, kw_only=True):
    """How the repair for one report ended: with a `model`, or with an `error`."""

    request: str
    report: str
    simulated: bool
    model: str | None = None
    offer: str | None = None
    picture: str | None = None
    model_digest: str | None = None
    converged: bool | None = None
    error: str | None = None


class ProviderLedger:
    """The file provider.sqlite in a provider's home."""

    def __init__(self, home: Path, identity: Identity) -> None:
        self._database = Database(home / "provider.sqlite", _MIGRATIONS)
        self._key = identity.derive("ledger")
        self._use_key = identity.derive("uses")

    def remember_model(self, digest: str, where: ModelLocation) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO models VALUES (?, ?, ?, ?)", digest, *astuple(where)
        )

    def model_location(self, digest: str) -> ModelLocation | None:
        query = "SELECT location, dtype, lora FROM models WHERE digest = ?"
        rows = self._database.execute(query, digest)
        return ModelLocation(*rows[0]) if rows else None

    def remember_offer(self, offer: Offer, trigger_words: Sequence[str] = ()) -> None:
        keys = [offer_key(profile) for profile in offer.profiles]
        if offer.probe:
            keys.append(offer_key(offer.probe, offer.parent))
        words = self._encrypt(encode(trigger_words), f"trigger words of {offer.model_digest}")
        with self._database.transaction() as connection:
            rows = [(digest, key) for digest in offer.digests for key in keys]
            connection.executemany("INSERT OR IGNORE INTO offered VALUES (?, ?)", rows)
            connection.execute(
                "INSERT OR REPLACE INTO offers VALUES (?, ?, ?)",
                (offer.model_digest, encode(offer), words),
            )

    def offer(self, model: str) -> Offer | None:
        """The latest offer of this model."""
        rows = self._database.execute("SELECT offer FROM offers WHERE model = ?", model)
        return decode(rows[0][0], Offer, "the ledger's offer") if rows else None

    def trigger_words(self, model: str) -> tuple[str, ...]:
        """Those that the latest offer of this model declares."""
        query = "SELECT encrypted_words FROM offers WHERE model = ?"
        for (encrypted,) in self._database.execute(query, model):
            data = self._decrypt(encrypted, f"trigger words of {model}")
            return decode(data, tuple[str, ...], "the ledger's trigger words")
        return ()

    def offered_profiles(self, model: str) -> set[str]:
        """The `offer_key` of everything that this model was offered with."""
        rows = self._database.execute("SELECT profile FROM offered WHERE model = ?", model)
        return {profile for (profile,) in rows}

    def baselines(
        self, auditor: str, model: str, profile: str, *, simulated: bool
    ) -> dict[str, tuple[str, bool]]:
        """By its id, each such baseline's source of prompts and whether it has drifted."""
        query = f"SELECT id, source, drifted FROM baselines WHERE {_SAME_SUBJECT}"
        rows = self._database.execute(query, auditor, model, profile, simulated)
        return {name: (source, bool(drifted)) for name, source, drifted in rows}

    def usable_from(self, baselines: Sequence[str]) -> datetime | None:
        """Where the traffic ends that was audited before these baselines replaced drifted ones."""
        query = (
            "SELECT max(usable_from) FROM baselines WHERE id IN (SELECT value FROM json_each(?))"
        )
        [(start,)] = self._database.execute(query, encode(baselines).decode())
        return datetime.fromisoformat(start) if start else None

    def recovery_copy(self, baseline: str) -> bytes:
        rows = self._database.execute("SELECT encrypted FROM baselines WHERE id = ?", baseline)
        return self._decrypt(rows[0][0] if rows else b"", f"copy of baseline {baseline}")

    def count_uses(
        self, digest: str, samples: Iterable[object], *, allowed: int, keep: bool
    ) -> int:
        """How often the most used of these samples has been asked for, this request included.

        With `keep`, the request's uses are entered if they are allowed: in the same transaction,
        so that two requests cannot both slip under the limit.
        """
        uses = Counter(map(self._use_name, samples))
        with self._database.transaction() as connection:
            totals = (n + _uses(connection, sample, digest) for sample, n in uses.items())
            most = max(totals, default=0)
            if keep and most <= allowed:
                rows = [(sample, digest, count) for sample, count in uses.items()]
                connection.executemany("INSERT OR IGNORE INTO uses VALUES (?, ?, ?)", rows)
        return most

    def uses(self, digest: str, samples: Iterable[object]) -> list[int]:
        """How often other requests than this one have used each sample."""
        with self._database.transaction() as connection:
            return [_uses(connection, self._use_name(each), digest) for each in samples]

    def has_uses(self, digest: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM uses WHERE request = ? LIMIT 1", digest))

    def forget_uses(self, digest: str) -> None:
        """For a request of which the enclave has provably made no report."""
        self._database.execute("DELETE FROM uses WHERE request = ?", digest)

    def note_refusal(self, digest: str) -> None:
        now = time_text(datetime.now(UTC))
        query = """INSERT INTO refusals VALUES (?1, ?2, 1)
            ON CONFLICT DO UPDATE SET time = ?2, count = count + 1"""
        self._database.execute(query, digest, now)

    def is_pausing(self, digest: str) -> bool:
        """Whether it is too soon to try again: each failure doubles the wait, up to a limit."""
        query = "SELECT time, count FROM refusals WHERE request = ?"
        for time, count in self._database.execute(query, digest):
            pause = min(_FIRST_PAUSE * 2 ** min(count - 1, 20), _LONGEST_PAUSE)
            return bool(abs(datetime.now(UTC) - datetime.fromisoformat(time)) < pause)
        return False

    def add_notice(self, digest: str, signer: str) -> None:
        """Enters that a request's auditor has withdrawn it, or its provider declined it."""
        self._database.execute("INSERT OR IGNORE INTO notices VALUES (?, ?)", digest, signer)

    def sent_offers(self) -> set[tuple[str, str]]:
        """The digests of the offers that the relay has taken, each with its auditor."""
        return set(self._database.execute("SELECT offer, auditor FROM sent"))

    def note_sent(self, offer: str, auditor: str) -> None:
        self._database.execute("INSERT OR IGNORE INTO sent VALUES (?, ?)", offer, auditor)

    def is_called_off(self, request: Request, digest: str) -> bool:
        query = "SELECT 1 FROM notices WHERE request = ? AND signer IN (?, ?)"
        return bool(self._database.execute(query, digest, request.auditor, request.provider))

    def refusals(self) -> dict[str, datetime]:
        """When each request that could not be answered was last tried."""
        rows = self._database.execute("SELECT request, time FROM refusals")
        return {digest: datetime.fromisoformat(time) for digest, time in rows}

    def store_answer(
        self, verified: VerifiedReport, flagged: Sequence[Flagged], baselines: Sequence[bytes] = ()
    ) -> None:
        """Enters a report, what opens its flags, and the copies of the baselines that it made."""
        request, result = verified.request, verified.report.result
        digest = verified.report.request_digest
        with self._database.transaction() as connection:
            connection.execute(
                # A confirmation takes the place of its audit, which it contains.
                "INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?)",
                (
                    digest,
                    encode(verified.bundle),
                    self._encrypt(encode(list(flagged)), f"flags of request {digest}"),
                    calls_for_repair(result),
                    time_text(request.period.until) if request.period else None,
                    self._encrypt(verified.opening, f"statuses of request {digest}"),
                    time_text(datetime.now(UTC)) if flagged else None,
                ),
            )
            connection.execute("DELETE FROM refusals WHERE request = ?", (digest,))
            targets = result.added if isinstance(result, Audit) else request.targets
            for target, baseline in zip(targets, baselines, strict=False):
                self._insert_baseline(connection, verified, target, baseline)
            if isinstance(result, Audit):
                drifted = [(t.baseline,) for t in result.count_tests if t.outcome == "drift"]
                connection.executemany("UPDATE baselines SET drifted = 1 WHERE id = ?", drifted)
            replay = request.inspection.replay if request.inspection else None
            if replay and verified.inspection.reason == "replay_mismatch":
                # The auditor no longer uses what a disproved request made, and needs another.
                connection.execute(
                    "UPDATE baselines SET drifted = 1 WHERE request = ?", (replay.request_digest,)
                )

    def _insert_baseline(
        self, connection: Connection, verified: VerifiedReport, target: Target, baseline: bytes
    ) -> None:
        request, name, simulated = verified.request, sha256(baseline), verified.report.simulated
        model = request.model_of(target).digest
        subject = (request.auditor, model, target.profile.id, simulated)
        [(start,)] = connection.execute(
            f"""SELECT max(until) FROM answers WHERE request != ?
            AND EXISTS (SELECT 1 FROM baselines WHERE drifted AND {_SAME_SUBJECT})""",
            (verified.report.request_digest, *subject),
        )
        source = request.source if request.kind == "calibrate" else "addition"
        copy = self._encrypt(baseline, f"copy of baseline {name}")
        connection.execute(
            """INSERT OR IGNORE INTO baselines
            (id, auditor, model, profile, simulated, source, encrypted, usable_from, request)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)""",
            (name, *subject, source, copy, start, verified.report.request_digest),
        )
        # A provider that adds a model has thereby offered it.
        key = offer_key(target.profile, target.detector.parent)
        connection.execute("INSERT OR IGNORE INTO offered VALUES (?, ?)", (model, key))

    def answer(self, digest: str) -> tuple[Bundle, list[Flagged], bytes] | None:
        """The report, what opens its flags, and the opening of its withheld statuses."""
        query = "SELECT bundle, encrypted_flagged, encrypted_opening FROM answers WHERE request = ?"
        for bundle, flagged, encrypted in self._database.execute(query, digest):
            opening = (
                self._decrypt(encrypted, f"statuses of request {digest}") if encrypted else b""
            )
            return (
                Bundle.parse(bundle, "the ledger's copy"),
                self._flagged(digest, flagged),
                opening,
            )
        return None

    def holding_prompts(self, before: datetime) -> list[str]:
        """The requests that were answered before this time, and whose flagged prompts are kept."""
        query = "SELECT request FROM answers WHERE prompts_since < ?"
        return [digest for (digest,) in self._database.execute(query, time_text(before))]

    def keep_only(self, digest: str, flagged: Sequence[Flagged]) -> None:
        """Forgets the request's other flagged prompts, and overwrites them in the file."""
        encrypted = self._encrypt(encode(flagged), f"flags of request {digest}")
        with self._database.transaction() as connection:
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute(
                """UPDATE answers SET encrypted_flagged = ?,
                prompts_since = iif(?, prompts_since, NULL) WHERE request = ?""",
                (encrypted, bool(flagged), digest),
            )

    def with_findings(self) -> list[str]:
        """The requests whose answer calls for a repair."""
        rows = self._database.execute("SELECT request FROM answers WHERE calls_for_repair")
        return [digest for (digest,) in rows]

    def answered(self) -> list[str]:
        """The digests of the answered requests, the latest answer first."""
        rows = self._database.execute("SELECT request FROM answers ORDER BY rowid DESC")
        return [digest for (digest,) in rows]

    def store_trigger(self, trigger: ReversedTrigger, *models: str) -> None:
        """Only a `suspect` scan gives one. A repair asks by digest, the guard by fingerprint."""
        rows = [
            (model, self._encrypt(encode(trigger), f"trigger of model {model}")) for model in models
        ]
        with self._database.transaction() as connection:
            connection.executemany("INSERT OR REPLACE INTO triggers VALUES (?, ?)", rows)

    def trigger(self, model: str) -> ReversedTrigger | None:
        query = "SELECT encrypted FROM triggers WHERE model = ?"
        for (encrypted,) in self._database.execute(query, model):
            data = self._decrypt(encrypted, f"trigger of model {model}")
            return decode(data, ReversedTrigger, "the ledger's trigger")
        return None

    def unrepaired(self) -> list[str]:
        """The requests whose answer calls for a repair, and for which no repair has ended."""
        query = (
            "SELECT request FROM answers WHERE calls_for_repair EXCEPT SELECT request FROM repairs"
        )
        return [digest for (digest,) in self._database.execute(query)]

    def repair_ending(self, digest: str) -> RepairEnding | None:
        rows = self._database.execute("SELECT ending FROM repairs WHERE request = ?", digest)
        return decode(rows[0][0], RepairEnding, "the ledger") if rows else None

    def end_repair(self, digest: str, ending: RepairEnding, *, announced: bool) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO repairs VALUES (?, ?, ?)", digest, encode(ending), announced
        )

    def unannounced(self) -> dict[str, RepairEnding]:
        rows = self._database.execute("SELECT request, ending FROM repairs WHERE NOT announced")
        return {digest: decode(ending, RepairEnding, "the ledger") for digest, ending in rows}

    def _use_name(self, sample: object) -> bytes:
        return hmac.digest(self._use_key, encode(sample), "sha256")[:16]

    def _flagged(self, digest: str, encrypted: bytes) -> list[Flagged]:
        data = self._decrypt(encrypted, f"flags of request {digest}")
        return decode(data, list[Flagged], "the flagged prompts")

    def _encrypt(self, data: bytes, what: str) -> bytes:
        return b"".join(cipher.encrypt(self._key, what.encode(), [data]))

    def _decrypt(self, data: bytes, what: str) -> bytes:
        damaged = DamagedFileError(f"the ledger's {what} is corrupt, or under another key")
        return b"".join(cipher.decrypt(self._key, what.encode(), [data], damaged))


def offer_key(profile: Profile, parent: Parent | None = None) -> str:
    """What a request must match exactly: an offered profile, or a probe with its parent."""
    if parent is None:
        return profile.digest
    return sha256(encode([profile.digest, parent.digest, parent.name, parent.dtype]))


def _uses(connection: Connection, sample: bytes, except_request: str) -> int:
    query = "SELECT total(uses) FROM uses WHERE sample = ? AND request != ?"
    return int(connection.execute(query, (sample, except_request)).fetchone()[0])
