"""Keeps two commands from working on one request at once."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger("sentinel_core")


@contextmanager
def exclusively(home: Path, name: str) -> Iterator[None]:
    """The system frees the lock when its holder dies, so none is ever stale."""
    (home / "locks").mkdir(exist_ok=True)
    with (home / "locks" / name).open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info("waiting for another command that is at the same work")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
