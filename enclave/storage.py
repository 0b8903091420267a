"""The enclave's two stores. The host can delete or roll back either, so neither is trusted."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from sentinel_core.crypto.cipher import decrypt, encrypt
from sentinel_core.encoding import sha256
from sentinel_core.errors import DamagedFileError, InputError, NoRoomError
from sentinel_core.files import write_atomically
from sentinel_core.limits import LIMITS, MIB


class SealedBaselines:
    """A cache: on a miss the provider supplies its recovery copy."""

    def __init__(self, folder: Path, key: bytes) -> None:
        self._folder = folder
        self._key = key

    def store(self, baseline: bytes) -> None:
        name = sha256(baseline)
        sealed = encrypt(self._key, _context(name), [baseline])
        write_atomically(self._folder / name, sealed, private=True)

    def load(self, name: str) -> bytes | None:
        """None only if nothing was stored under this id."""
        damaged = DamagedFileError(
            f"the sealed file of baseline {name[:16]} is corrupt, or was sealed under another key"
        )
        try:
            sealed = (self._folder / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError:
            # Under Gramine a tampered file gives EACCES, and Path.exists denies that it is there.
            raise damaged from None
        return b"".join(decrypt(self._key, _context(name), [sealed], damaged))


class Outbox:
    """Reports that wait for their auditor. They arrive here already encrypted to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def require_room(self, auditor: str, provider: str) -> None:
        waiting = sum(path.name.startswith(provider) for path in self._files(auditor).values())
        if waiting >= LIMITS.outbox_reports:
            raise NoRoomError(f"{waiting} reports await the auditor, who must receive them first")

    def put(self, auditor: str, provider: str, parcel: bytes) -> None:
        # One that the auditor cannot receive would block all that lie behind it.
        if len(parcel) > LIMITS.parcel_bytes:
            raise InputError(f"the report is over the limit of {LIMITS.parcel_bytes // MIB} MiB")
        path = self._folder / auditor / f"{provider}-{sha256(parcel)}.parcel"
        write_atomically(path, [parcel], private=True)

    def parcels(self, auditor: str) -> Iterator[bytes]:
        """A damaged one comes empty: the auditor must learn of it, and still get the others."""
        for path in self._files(auditor).values():
            try:
                yield path.read_bytes() if path.stat().st_size <= LIMITS.parcel_bytes else b""
            except FileNotFoundError:
                continue
            except OSError:
                yield b""

    def drop(self, auditor: str, names: Iterable[str]) -> None:
        files = self._files(auditor)
        for name in files.keys() & names:
            files[name].unlink(missing_ok=True)

    def _files(self, auditor: str) -> dict[str, Path]:
        try:
            paths = sorted((self._folder / auditor).iterdir())
        except FileNotFoundError:
            return {}
        return {path.stem.partition("-")[2]: path for path in paths if path.suffix == ".parcel"}


def _context(name: str) -> bytes:
    return f"sentinel/1 sealed baseline {name}".encode()
