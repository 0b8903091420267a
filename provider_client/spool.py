"""Captured logs, encrypted under the provider's own key: one file per image."""

import hmac
import logging
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, TypeVar

from provider_client.upkeep import Upkeep
from sentinel_core import cipher
from sentinel_core.encoding import Hex256, Record, decode, encode
from sentinel_core.errors import DamagedFileError, InputError
from sentinel_core.files import PathLike, read_text, write_atomically
from sentinel_core.identity import Identity
from sentinel_core.log import Extent, Log, read_log
from sentinel_core.profile import Profile
from sentinel_core.request import Period
from sentinel_core.v1 import log_pb2

logger = logging.getLogger("provider_client")
T = TypeVar("T")
_CONTEXT = b"sentinel/1 spool"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_READ_BYTES = 128 * 1024


class _Owner(Record, frozen=True, kw_only=True):
    format: Literal["sentinel-spool/1"] = "sentinel-spool/1"
    provider: Hex256


@dataclass(frozen=True, repr=False)
class Label:
    """What is known of a log besides its tensors."""

    model_digest: str
    profile: Profile
    prompt: bytes
    seed: int | None


@dataclass(frozen=True, repr=False)
class Entry:
    label: Label
    log: Log


class Spool:
    """The folder `spool` in a provider's home. Threads and processes may share it.

    While `capture` writes to it, traffic is held to `max_gib` and `retention_days`.
    """

    def __init__(
        self, home: PathLike = ".", *, max_gib: float = 100, retention_days: float = 30
    ) -> None:
        identity = Identity.load(home, "provider")
        self.folder = Path(home, "spool").resolve()
        self._key = identity.derive("spool")
        self._naming_key = identity.derive("spool names")
        self._upkeep = Upkeep(self.folder / "traffic", max_gib, retention_days)
        self._clock_lock = threading.Lock()
        self._last_stamp = 0
        marker, owner = self.folder / "spool.json", _Owner(provider=identity.card.key)
        if not marker.exists():
            write_atomically(marker, [encode(owner)])
        if decode(read_text(marker), _Owner, str(marker)) != owner:
            raise InputError(f"{self.folder} was written under another key than provider.key")

    def add_traffic(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.write(self._new_traffic_path(), entry)

    def add_or_mark_lost(self, entries: Iterable[Entry]) -> None:
        """For a live server, where a full disk must not cost a user's image."""
        for entry in entries:
            path = self._new_traffic_path()
            try:
                self._upkeep.reserve(sum(map(len, entry.log.tensors())))
                self.write(path, entry)
            except OSError as error:
                logger.error("a log is lost and will show as unchecked: %s", error)
                # An empty file takes no space, and reads as damaged.
                with suppress(OSError):
                    path.parent.mkdir(exist_ok=True)
                    path.touch(mode=0o600)

    def traffic_path(self, name: str) -> Path:
        return self.folder / "traffic" / name

    def traffic(self, period: Period | None = None) -> list[Path]:
        """In order of capture."""
        paths = sorted((self.folder / "traffic").glob("*.log"), key=lambda path: path.name)
        if period is None:
            return paths
        since, until = _stamp(period.since), _stamp(period.until)
        return [path for path in paths if since <= path.name < until]

    def request_path(self, request_digest: str, position: int) -> Path:
        return self.folder / "requests" / request_digest / f"{position}.log"

    def run_path(self, request_digest: str, run: bytes) -> Path:
        """Named under a key, so that the name does not confirm a guess at the prompt."""
        name = hmac.new(self._naming_key, run, "sha256").hexdigest()
        return self.folder / "runs" / request_digest / f"{name}.log"

    def discard_runs(self, request_digest: str) -> None:
        shutil.rmtree(self.folder / "runs" / request_digest, ignore_errors=True)

    def discard_request(self, request_digest: str) -> None:
        shutil.rmtree(self.folder / "requests" / request_digest, ignore_errors=True)

    def keep_note(self, request_digest: str, name: str, content: object) -> None:
        path = self._note_path(request_digest, name)
        pieces = cipher.encrypt(self._key, self._context(path), [encode(content)])
        write_atomically(path, pieces, private=True)

    def note(self, request_digest: str, name: str, kind: type[T]) -> T | None:
        """None if it is missing or damaged."""
        path = self._note_path(request_digest, name)
        try:
            pieces = cipher.decrypt(
                self._key, self._context(path), [path.read_bytes()], DamagedFileError()
            )
            return decode(b"".join(pieces), kind, str(path))
        except (FileNotFoundError, DamagedFileError):
            return None

    def write(self, path: Path, entry: Entry) -> None:
        label = entry.label
        header = log_pb2.SpoolHeader(
            prompt=label.prompt,
            seed=label.seed,
            model_digest=label.model_digest,
            profile=encode(label.profile),
            condition=entry.log.condition_bytes(),
        )
        parts = [cipher.framed(header), *entry.log.tensors()]
        # A log that a power cut damages is reported as unchecked, which spares a sync per image.
        pieces = cipher.encrypt(self._key, self._context(path), parts)
        write_atomically(path, pieces, private=True, durable=False)

    @contextmanager
    def open(self, path: Path) -> Iterator["OpenEntry"]:
        """Decrypts only as much of the file as is asked for."""
        damaged = DamagedFileError(f"the spool file {path} is missing or damaged")
        try:
            with path.open("rb", buffering=0) as file:
                pieces = iter(partial(file.read, _READ_BYTES), b"")
                yield OpenEntry(
                    cipher.Reader(cipher.decrypt(self._key, self._context(path), pieces, damaged))
                )
        except FileNotFoundError:
            raise damaged from None

    def label(self, path: Path) -> Label | None:
        """None if the file is missing or damaged."""
        try:
            with self.open(path) as entry:
                return entry.label
        except DamagedFileError:
            return None

    def _note_path(self, request_digest: str, name: str) -> Path:
        return self.folder / "requests" / request_digest / f"{name}.note"

    def _context(self, path: Path) -> bytes:
        # The name holds the time or the position, so it is authenticated too.
        return b"%b %b/%b" % (_CONTEXT, path.parent.name.encode(), path.name.encode())

    def _new_traffic_path(self) -> Path:
        with self._clock_lock:
            # Strictly rising, so that a batch keeps its order.
            stamp = self._last_stamp = max(time.time_ns() // 1000, self._last_stamp + 1)
        return self.folder / "traffic" / f"{stamp:018d}-{secrets.token_hex(6)}.log"


class OpenEntry:
    def __init__(self, reader: cipher.Reader) -> None:
        self._reader = reader
        header = reader.message(log_pb2.SpoolHeader)
        self._condition = header.condition
        seed = header.seed if header.HasField("seed") else None
        self.label = Label(header.model_digest, _profile(header.profile), header.prompt, seed)

    def log(self, extent: Extent) -> Log:
        profile = self.label.profile
        # The samples lie behind all the predictions.
        stored = replace(extent, calls=profile.calls) if extent.sample else extent
        return extent.cut(read_log(self._reader, profile, stored, self._condition))


def discarded(path: Path, error: DamagedFileError) -> DamagedFileError:
    """For a log that can be made again: removes its damaged file, so that the next run does."""
    path.unlink(missing_ok=True)
    return DamagedFileError(f"{error}; answer the request again to remake it")


@lru_cache(maxsize=256)
def _profile(data: bytes) -> Profile:
    return decode(data, Profile, "a profile in the spool")


def _stamp(moment: datetime) -> str:
    return f"{max(0, (moment - _EPOCH) // timedelta(microseconds=1)):018d}"
