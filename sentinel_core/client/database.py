"""The SQLite files that hold both parties' ledgers."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sentinel_core.errors import DamagedFileError, SentinelError

_LOCK_SECONDS = 60


class Database:
    """A ledger's file, brought up to date when it is opened.

    Each of the `migrations` is the SQL that makes one version of the format from the one before,
    starting with an empty file. They run in one transaction, so a crash leaves the old version.
    """

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        self._path = path
        path.touch(mode=0o600)
        with self.transaction() as connection:
            (found,) = connection.execute("PRAGMA user_version").fetchone()
            if not 0 <= found <= len(migrations):
                raise DamagedFileError(
                    f"{path} has format {found}; this release reads up to {len(migrations)}"
                )
            for version, migration in enumerate(migrations[found:], start=found + 1):
                for statement in migration.split(";"):
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {version}")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = sqlite3.connect(self._path, timeout=_LOCK_SECONDS, isolation_level=None)
            with closing(connection), connection:
                # Takes the write lock at once, so that a check and its update are one step.
                connection.execute("BEGIN IMMEDIATE")
                yield connection
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise SentinelError(
                    f"another command has locked the ledger {self._path} for {_LOCK_SECONDS} "
                    "seconds; try again. A network disk needs working file locks"
                ) from error
            raise DamagedFileError(f"cannot use the ledger {self._path}: {error}") from error

    def execute(self, statement: str, *values: object) -> list[Any]:
        with self.transaction() as connection:
            return connection.execute(statement, values).fetchall()


def time_text(moment: datetime) -> str:
    """A moment as a ledger holds it, which sorts as time does."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds")
