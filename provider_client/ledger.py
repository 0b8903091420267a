"""What a provider has offered and answered. Prompts, baselines and triggers in it are encrypted."""

import hmac
from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path

from sentinel_core.client.database import Database
from sentinel_core.crypto import cipher
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.report import Calibration, calls_for_repair
from sentinel_core.documents.request import Offer, Request
from sentinel_core.documents.scan import ReversedTrigger
from sentinel_core.encoding import Count, Record, decode, encode
from sentinel_core.errors import DamagedFileError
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
_MIGRATIONS = (_VERSION_1,)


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

    def remember_offer(self, offer: Offer) -> None:
        for profile in offer.profiles:
            self._database.execute(
                "INSERT OR IGNORE INTO offered VALUES (?, ?)", offer.model_digest, profile.digest
            )

    def offered_profiles(self, model: str) -> set[str]:
        rows = self._database.execute("SELECT profile FROM offered WHERE model = ?", model)
        return {profile for (profile,) in rows}

    def baselines(self, request: Request, profile: str, *, simulated: bool) -> dict[str, str]:
        """The id and prompt source of each baseline of this request's auditor and model."""
        query = (
            "SELECT id, source FROM baselines "
            "WHERE auditor = ? AND model = ? AND profile = ? AND simulated = ?"
        )
        values = (request.auditor, request.model_digest, profile, simulated)
        return dict(self._database.execute(query, *values))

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
        uses = Counter(hmac.digest(self._use_key, encode(each), "sha256")[:16] for each in samples)
        query = "SELECT total(uses) FROM uses WHERE sample = ? AND request != ?"
        with self._database.transaction() as connection:
            totals = (
                count + int(connection.execute(query, (sample, digest)).fetchone()[0])
                for sample, count in uses.items()
            )
            most = max(totals, default=0)
            if keep and most <= allowed:
                rows = [(sample, digest, count) for sample, count in uses.items()]
                connection.executemany("INSERT OR IGNORE INTO uses VALUES (?, ?, ?)", rows)
        return most

    def store_answer(
        self, verified: VerifiedReport, flagged: Iterable[Flagged], baseline: bytes
    ) -> None:
        request, result = verified.request, verified.report.result
        digest = verified.report.request_digest
        with self._database.transaction() as connection:
            connection.execute(
                # A confirmation takes the place of its audit, which it contains.
                "INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?)",
                (
                    digest,
                    encode(verified.bundle),
                    self._encrypt(encode(list(flagged)), f"flags of request {digest}"),
                    calls_for_repair(result),
                ),
            )
            if isinstance(result, Calibration):
                connection.execute(
                    "INSERT OR IGNORE INTO baselines VALUES (?, ?, ?, ?, ?, ?, ?)",
                    (
                        result.baseline,
                        request.auditor,
                        request.model_digest,
                        request.targets[0].profile.id,
                        request.source,
                        verified.report.simulated,
                        self._encrypt(baseline, f"copy of baseline {result.baseline}"),
                    ),
                )

    def answer(self, digest: str) -> tuple[Bundle, list[Flagged]] | None:
        query = "SELECT bundle, encrypted_flagged FROM answers WHERE request = ?"
        for bundle, flagged in self._database.execute(query, digest):
            return Bundle.parse(bundle, "the ledger's copy"), self._flagged(digest, flagged)
        return None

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

    def flagged_prompts(self) -> set[bytes]:
        rows = self._database.execute("SELECT request, encrypted_flagged FROM answers")
        return {flagged.prompt for row in rows for flagged in self._flagged(*row)} - {b""}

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

    def _flagged(self, digest: str, encrypted: bytes) -> list[Flagged]:
        data = self._decrypt(encrypted, f"flags of request {digest}")
        return decode(data, list[Flagged], "the flagged prompts")

    def _encrypt(self, data: bytes, what: str) -> bytes:
        return b"".join(cipher.encrypt(self._key, what.encode(), [data]))

    def _decrypt(self, data: bytes, what: str) -> bytes:
        damaged = DamagedFileError(f"the ledger's {what} is corrupt, or under another key")
        return b"".join(cipher.decrypt(self._key, what.encode(), [data], damaged))
