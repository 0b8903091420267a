"""Captured logs, encrypted under the provider's own key: one file per image."""

import errno
import hmac
import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from msgspec.structs import replace

from provider_client.spool import audited
from provider_client.spool.activity import Activity, activity_of
from provider_client.spool.clock import SpoolClock
from provider_client.spool.file import Entry, Label, OpenEntry, file_content
from provider_client.spool.journal import Journal, journal_of, read_journal
from provider_client.spool.names import SECOND, name_at, stamp_now
from provider_client.spool.retention import Bounds, Retention
from sentinel_core.crypto import cipher
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.request import Period
from sentinel_core.encoding import Hex256, Record, decode, encode, sha256
from sentinel_core.errors import DamagedFileError, InputError
from sentinel_core.files import PathLike, read_text, write_atomically
from sentinel_core.logs.prompt import prompt_embeddings, rerun_prompt

__all__ = ["Entry", "Label", "Spool", "damaged", "discarded"]

T = TypeVar("T")
_CONTEXT = b"sentinel/1 spool"
_FOLDERS = ("audited", "clock", "embeddings", "journal", "requests", "runs", "traffic")
_FULL = "the spool has reached its `max_gib`"


class _Marker(Record, frozen=True, kw_only=True):
    format: Literal["sentinel-spool/1", "sentinel-spool/2"] = "sentinel-spool/2"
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
        self.home = Path(home).resolve()
        self.folder = Path(home, "spool").resolve()
        self._key = identity.derive("spool")
        self._naming_key = identity.derive("spool names")
        self._stamp_lock = threading.Lock()
        self._last_stamp = 0

        path = self.folder / "spool.json"
        stored = decode(read_text(path), _Marker, str(path)) if path.exists() else None
        marker = stored or _Marker(provider=identity.card.key, bounds=Bounds())
        if marker.provider != identity.card.key:
            raise InputError(f"{self.folder} was written under another key than provider.key")
        marker = replace(marker, bounds=marker.bounds.changed(max_gib, retention_days))
        if marker != stored:
            write_atomically(path, [encode(marker)])
        self._clock = SpoolClock(self.folder)
        self.retention = Retention(self.folder, marker.bounds, self._clock, self._drop_trajectory)
        # A spool on a read-only disk can still be audited.
        with suppress(OSError):
            if marker.format == "sentinel-spool/1":
                write_atomically(path, [encode(replace(marker, format="sentinel-spool/2"))])
            # Names and dates in them show when users made their requests.
            for folder in (self.folder, *(self.folder / name for name in _FOLDERS)):
                folder.mkdir(mode=0o700, exist_ok=True)
                folder.chmod(0o700)

    @cached_property
    def journal(self) -> Journal:
        return journal_of(self.folder / "journal", self._clock)

    def announce(self, images: int, rate: float = 1.0) -> list[Path]:
        """Where the logs of these images go. From now on, a missing one shows as unchecked."""
        paths = [self._new_traffic_path() for _ in range(images)]
        self.journal.note([path.name for path in paths], rate=rate)
        return paths

    def add_captured(self, path: Path, entry: Entry, *, paced: bool = False) -> None:
        """Keeps only the prompt if the trajectory does not fit, and else raises OSError.

        A `paced` trajectory must also fit the room that each day of the retention has.
        """
        for fingerprint, data in entry.embeddings.items():
            self._keep_embedding(fingerprint, data)
        profile = entry.label.profile
        # Without a prompt, the trajectory is all that an audit can check.
        paced = paced and bool(profile.sampler and profile.sampler.takes_prompt)
        if profile.has_window and (not paced or self.retention.keeps_pace(entry.size)):
            with suppress(OSError):
                return self._write_within_cap(path, entry)
        return self._write_within_cap(path, Entry.prompt_only(entry.label))

    def add_gap(self, path: Path) -> None:
        """Stands for a lost log, even on a disk that is too full for the journal."""
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        self._clock.date(path)

    def add_imported(self, entries: Iterable[Entry], source: bytes) -> None:
        """After a crash, or at the cap, the same `source` adds only what is missing."""
        job = self._secret_name(source)
        attempt = self.note(job, "import", str)
        present = {name.partition("-")[2] for name in self._file_names()} if attempt else set()
        if attempt is None:
            attempt = secrets.token_hex(16)
            self.keep_note(job, "import", attempt)
        for position, entry in enumerate(entries):
            suffix = sha256(f"{attempt} {position}".encode())[:12]
            if f"{suffix}.log" not in present:
                path = self._new_traffic_path(suffix)
                try:
                    self._write_within_cap(path, entry)
                except OSError as error:
                    raise InputError(
                        f"the import stopped after {position} logs: {error.strerror}. "
                        "Make room and run it again, which adds only the rest"
                    ) from None
                self.journal.note([path.name])
        self.discard_request(job)

    def add_traffic(self, entries: Iterable[Entry]) -> None:
        """Writes the files and no more: the journal and the cap do not learn of them."""
        for entry in entries:
            self.write(self._new_traffic_path(), entry)

    def traffic_path(self, name: str) -> Path:
        return self.folder.joinpath("traffic", name)

    def traffic(self, period: Period | None = None) -> list[Path]:
        """Every image served, in order of capture. The `label` of a lost one is None."""
        names = self._names()
        return self._paths(audited.within(period, names) if period else names)

    def due(self, period: Period, auditor: str) -> list[Path]:
        """The period's traffic, and any that came late or bears a time that has not yet come."""
        names = self._names()
        strays = audited.strays(self._audited_folder(auditor), names)
        return self._paths(audited.within(period, names) | strays)

    def mark_audited(self, period: Period, auditor: str, paths: Iterable[Path]) -> None:
        """Notes what `due` gave for an audit. What turns up in its period later is due next."""
        names = (path.name for path in paths)
        self._clock.date(audited.mark(self._audited_folder(auditor), period, names))

    def activity(self, period: Period, paths: Sequence[Path] | None = None) -> Activity:
        """`paths`, if given, stand for the period's traffic."""
        labels = map(self.label, self.traffic(period) if paths is None else paths)
        return activity_of(period, labels, read_journal(self.folder / "journal"))

    def embedding(self, fingerprint: str) -> bytes:
        """A safetensors file of one tensor. Raises DamagedFileError if it is gone."""
        return self._read_secret(self._embedding_path(fingerprint))

    def can_rerun(self, prompt: bytes) -> bool:
        """Whether the spool has every embedding that a rerun of this prompt needs."""
        try:
            for fingerprint in prompt_embeddings(rerun_prompt(prompt)).values():
                self.embedding(fingerprint)
        except DamagedFileError:
            return False
        return True

    def request_path(self, request_digest: str, position: int) -> Path:
        return self.folder.joinpath("requests", request_digest, f"{position}.log")

    def run_path(self, request_digest: str, run: bytes) -> Path:
        return self.folder / "runs" / request_digest / f"{self._secret_name(run)}.log"

    def discard_request(self, request_digest: str) -> None:
        shutil.rmtree(self.folder / "requests" / request_digest, ignore_errors=True)

    def keep_note(self, request_digest: str, name: str, content: object) -> None:
        path = self._note_path(request_digest, name)
        pieces = cipher.encrypt(self._key, self._context(path), [encode(content)])
        self._write_file(path, pieces, durable=True)

    def note(self, request_digest: str, name: str, kind: type[T]) -> T | None:
        """None if it is missing or damaged."""
        path = self._note_path(request_digest, name)
        try:
            return decode(self._read_secret(path), kind, str(path))
        except DamagedFileError:
            return None

    def write(self, path: Path, entry: Entry) -> None:
        self._write_file(path, file_content(entry, self._key, self._context(path)))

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

    def _write_within_cap(self, path: Path, entry: Entry) -> None:
        content = file_content(entry, self._key, self._context(path))
        size = sum(map(len, content))
        if not self.retention.reserve(size, trajectory=entry.label.profile.has_window):
            raise OSError(errno.ENOSPC, _FULL)
        self._write_file(path, content)

    def _keep_embedding(self, fingerprint: str, data: bytes) -> None:
        path = self._embedding_path(fingerprint)
        # Many requests share one negative embedding, which must last as long as the latest.
        with suppress(FileNotFoundError):
            return self._clock.date(path)
        if not self.retention.reserve(len(data), trajectory=False):
            raise OSError(errno.ENOSPC, _FULL)
        return self._write_file(path, cipher.encrypt(self._key, self._context(path), [data]))

    def _drop_trajectory(self, path: Path) -> None:
        label = self.label(path) if path.suffix == ".log" else None
        if label and label.profile.calls:
            self.write(path, Entry.prompt_only(label))

    def _write_file(self, path: Path, content: Iterable[bytes], *, durable: bool = False) -> None:
        # A log that a power cut damages is reported as unchecked, which spares a sync per image.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, content, private=True, durable=durable)
        self._clock.date(path)
        self._clock.date(path.parent)

    def _read_secret(self, path: Path) -> bytes:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise damaged(path) from None
        return b"".join(cipher.decrypt(self._key, self._context(path), [data], damaged(path)))

    def _file_names(self) -> set[str]:
        with suppress(FileNotFoundError), os.scandir(self.folder / "traffic") as files:
            return {each.name for each in files if each.name.endswith(".log")}
        return set()

    def _names(self) -> set[str]:
        lines = read_journal(self.folder / "journal")
        return self._file_names().union(name for line in lines for name in line.names)

    def _paths(self, names: Iterable[str]) -> list[Path]:
        return [self.traffic_path(name) for name in sorted(names)]

    def _secret_name(self, content: bytes) -> str:
        """Keyed, so that a file's name does not confirm a guess at a prompt."""
        return hmac.new(self._naming_key, content, "sha256").hexdigest()

    def _embedding_path(self, fingerprint: str) -> Path:
        return self.folder / "embeddings" / self._secret_name(fingerprint.encode())

    def _audited_folder(self, auditor: str) -> Path:
        return self.folder / "audited" / self._secret_name(auditor.encode())

    def _note_path(self, request_digest: str, name: str) -> Path:
        return self.folder / "requests" / request_digest / f"{name}.note"

    def _context(self, path: Path) -> bytes:
        # The name holds the time or the position, so it is authenticated too.
        return b"%b %b" % (_CONTEXT, "/".join(path.parts[-2:]).encode())

    def _new_traffic_path(self, suffix: str = "") -> Path:
        with self._stamp_lock:
            # Rising, so that a batch keeps its order, unless the clock was set back.
            stamp = stamp_now()
            if 0 <= self._last_stamp - stamp < SECOND:
                stamp = self._last_stamp + 1
            self._last_stamp = stamp
        return self.traffic_path(name_at(stamp, suffix))


def damaged(path: Path) -> DamagedFileError:
    return DamagedFileError(f"the spool file {path} is missing or damaged")


def discarded(path: Path, error: DamagedFileError) -> DamagedFileError:
    """For a log that can be made again: removes its damaged file, so that the next run does."""
    path.unlink(missing_ok=True)
    return DamagedFileError(f"{error}; answer the request again to remake it")
