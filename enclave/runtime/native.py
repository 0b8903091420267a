"""The runtime without Gramine: a plain process, for simulation."""

import hashlib
import secrets
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import enclave
import sentinel_core
from enclave.runtime.base import Runtime, claiming
from enclave.storage import Outbox, SealedBaselines
from sentinel_core.crypto.cipher import KEY_BYTES
from sentinel_core.errors import DamagedFileError
from sentinel_core.files import write_atomically


def native_runtime(state: Path, more_source: Sequence[ModuleType] = ()) -> Runtime:
    """A plain process. The host can read its memory and its sealing key."""
    measurement = source_measurement(more_source)
    sealed = state / "sealed"
    return Runtime(
        measurement=measurement,
        attest=claiming(measurement),
        # As on hardware, a new build does not see what the old one sealed.
        baselines=SealedBaselines(sealed / measurement, _simulated_sealing_key(sealed)),
        outbox=Outbox(state / "outbox"),
    )


def source_measurement(more_source: Sequence[ModuleType] = ()) -> str:
    digest = hashlib.sha256()
    for package in (enclave, sentinel_core, *more_source):
        folder = Path(package.__path__[0])
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.relative_to(folder.parent).as_posix().encode() + b"\0")
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _simulated_sealing_key(sealed: Path) -> bytes:
    path = sealed / "simulated.key"
    if not any(sealed.glob("[!.]*")):
        write_atomically(path, [secrets.token_bytes(KEY_BYTES)], private=True)
    key = path.read_bytes() if path.exists() else b""
    if len(key) != KEY_BYTES:
        raise DamagedFileError(
            f"the sealing key {path} is missing or corrupt. Restore it, or move {sealed} away: "
            "providers then supply their baselines again"
        )
    return key
