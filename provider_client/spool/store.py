"""Captured logs, encrypted under the provider's own key: one file per image."""

import hmac
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, TypeVar

from msgspec.structs import replace

from provider_client.spool.file import Entry, Label, OpenEntry, file_content
from provider_client.spool.retention import Bounds, Retention
from sentinel_core.crypto import cipher
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.request import Period
from sentinel_core.encoding import Hex256, Record, decode, encode, sha256
from sentinel_core.errors import DamagedFileError, InputError
from sentinel_core.files import PathLike, read_text, write_atomically

__all__ = ["Entry", "Label", "Spool", "damaged", "discarded"]

T = TypeVar("T")
_CONTEXT = b"sentinel/1 spool"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _Marker(Record, frozen=True, kw_only=True):
    format: Literal["sentinel-spool/1"] = "sentinel-spool/1"
    provider: Hex256
    bounds: Bounds


class Spool:
    """The folder `spool` in a provider's home. Threads and processes may share it.

    It remembers `max_gib` and `retention_days` for all who open it later; at first, 100 and 30.
    """

    def __init__(
        self,
        home: PathLike = ".",
        *,
        max_gib: float | None = None,
        retention_days: float | None = None,
    ) -> None:
        identity = Identity.load(home, "provider")
        self.folder = Path(home, "spool").resolve()
        self._key = identity.derive("spool")
        self._naming_key = identity.derive("spool names")
        self._clock_lock = threading.Lock()
        self._last_stamp = 0

        path = self.folder / "spool.json"
        stored = decode(read_text(path), _Marker, str(path)) if path.exists() else None
        marker = stored or _Marker(provider=identity.card.key, bounds=Bounds())
        if marker.provider != identity.card.key:
            raise InputError(f"{self.folder} was written under another key than provider.key")
        marker = replace(marker, bounds=marker.bounds.changed(max_gib, retention_days))
        if marker != stored:
            write_atomically(path, [encode(marker)])
        self.retention = Retention(self.folder, marker.bounds)

    def add_traffic(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.write(self._new_traffic_path(), entry)

    def add_imported(self, entries: Iterable[Entry], source: bytes) -> None:
        """After a crash, the same `source` adds only what is missing."""
        job = hmac.new(self._naming_key, source, "sha256").hexdigest()
        attempt = self.note(job, "import", str)
        present = {path.stem.partition("-")[2] for path in self.traffic()} if attempt else set()
        if attempt is None:
            attempt = secrets.token_hex(16)
            self.keep_note(job, "import", attempt)
        for position, entry in enumerate(entries):
            if (suffix := sha256(f"{attempt} {position}".encode())[:12]) not in present:
                self.write(self._new_traffic_path(suffix), entry)
        self.discard_request(job)

    def add_captured(self, entry: Entry) -> None:
        """Raises OSError if the disk or the spool is full."""
        self.retention.reserve(sum(map(len, entry.log.tensors())))
        self.add_traffic([entry])

    def add_gap(self) -> None:
        """Stands for a lost log. An empty file takes no space, and an audit shows it unchecked."""
        path = self._new_traffic_path()
        path.parent.mkdir(exist_ok=True)
        path.touch(mode=0o600)

    def traffic_path(self, name: str) -> Path:
        return self.folder.joinpath("traffic", name)

    def traffic(self, period: Period | None = None) -> list[Path]:
        """In order of capture."""
        paths: Iterable[Path] = (self.folder / "traffic").glob("*.log")
        if period:
            since, until = _stamp(period.since), _stamp(period.until)
            paths = (path for path in paths if since <= path.name < until)
        return sorted(paths, key=lambda path: path.name)

    def request_path(self, request_digest: str, position: int) -> Path:
        return self.folder.joinpath("requests", request_digest, f"{position}.log")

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
                self._key, self._context(path), [path.read_bytes()], damaged(path)
            )
            return decode(b"".join(pieces), kind, str(path))
        except (FileNotFoundError, DamagedFileError):
            return None

    def write(self, path: Path, entry: Entry) -> None:
        # A log that a power cut damages is reported as unchecked, which spares a sync per image.
        content = file_content(entry, self._key, self._context(path))
        write_atomically(path, content, private=True, durable=False)

    @contextmanager
    def open(self, path: Path) -> Iterator[OpenEntry]:
        try:
            file = path.open("rb", buffering=0)
        except FileNotFoundError:
            raise damaged(path) from None
        with file:
            yield OpenEntry(file, self._key, self._context(path), damaged(path))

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
        return b"%b %b" % (_CONTEXT, "/".join(path.parts[-2:]).encode())

    def _new_traffic_path(self, suffix: str = "") -> Path:
        with self._clock_lock:
            # Strictly rising, so that a batch keeps its order.
            stamp = self._last_stamp = max(time.time_ns() // 1000, self._last_stamp + 1)
        return self.traffic_path(f"{stamp:018d}-{suffix or secrets.token_hex(6)}.log")


def damaged(path: Path) -> DamagedFileError:
    return DamagedFileError(f"the spool file {path} is missing or damaged")


def discarded(path: Path, error: DamagedFileError) -> DamagedFileError:
    """For a log that can be made again: removes its damaged file, so that the next run does."""
    path.unlink(missing_ok=True)
    return DamagedFileError(f"{error}; answer the request again to remake it")


def _stamp(moment: datetime) -> str:
    return f"{max(0, (moment - _EPOCH) // timedelta(microseconds=1)):018d}"
