"""Reading what people saved, and writing so that a crash loses nothing."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS, MIB

PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    """The file's text, with line endings as they are."""
    path = Path(path)
    try:
        if path.stat().st_size > LIMITS.document_bytes:
            raise InputError(f"{path} is over the limit of {LIMITS.document_bytes // MIB} MiB")
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def write_atomically(
    path: Path, parts: Iterable[bytes], *, private: bool = False, durable: bool = True
) -> None:
    """Leaves either the old file or the whole new one; if `durable`, also after a power cut."""
    sync = os.fsync if durable else lambda _: None
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with os.fdopen(os.open(temporary, flags, 0o600 if private else 0o666), "wb") as file:
            file.writelines(parts)
            file.flush()
            sync(file.fileno())
            temporary.replace(path)
            # Gramine's encrypted files hold their own path, so a rename changes their content.
            sync(file.fileno())
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
