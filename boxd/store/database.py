"""The connection to SQLite, and the one thread that uses it."""

import asyncio
import contextlib
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from boxd.errors import DiskFullError, InvalidConfigError
from boxd.store.schema import migrate
from boxd.tasks import run_uncancelled

T = TypeVar("T")

# What a write raises if the disk does not take it.
WRITE_FAILURES = (DiskFullError, sqlite3.OperationalError, OSError)

# With less free space than this, any failure of SQLite's is put down to a full disk.
_LEAST_FREE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Statement:
    """One SQL statement with its parameters."""

    sql: str
    parameters: tuple[object, ...]


class Database:
    """An open SQLite file, migrated to the current schema.

    The plain methods block. Call them before the event loop starts, after it has ended, or through `in_writer_thread`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = ThreadPoolExecutor(1, "boxd-store")
        path.touch(mode=0o600)
        self._connection = sqlite3.connect(path, check_same_thread=False)
        with self._refusing_a_damaged_file():
            migrate(self._connection, path)
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = FULL")
            self._connection.execute("PRAGMA secure_delete = ON")

    async def write(self, *statements: Statement) -> None:
        """Run the statements as one transaction, which is on the disk when this returns."""
        await self.in_writer_thread(self.commit, statements)

    async def in_writer_thread(self, function: Callable[..., T], *args: object) -> T:
        """Call a blocking function after all the writes that were asked for earlier."""
        return await run_uncancelled(asyncio.get_running_loop().run_in_executor(self._writer, function, *args))

    def read(self, query: str) -> list[Any]:
        """The rows that a query gives."""
        with self._refusing_a_damaged_file():
            return self._connection.execute(query).fetchall()

    def commit(self, statements: Iterable[Statement]) -> None:
        """Run the statements as one transaction."""
        try:
            with self._connection:
                for statement in statements:
                    self._connection.execute(statement.sql, statement.parameters)
        except sqlite3.OperationalError as error:
            self._raise_if_disk_is_full(error)
            raise

    def drop_old_pages(self) -> None:
        """Empty the write-ahead log, where a key that was replaced or removed would otherwise stay."""
        # The change itself is on the disk already, so a failure here must not be reported as its failure.
        with contextlib.suppress(sqlite3.OperationalError):
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._writer.shutdown()
        self._connection.close()

    @contextlib.contextmanager
    def _refusing_a_damaged_file(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            self._raise_if_disk_is_full(error)
            raise InvalidConfigError(
                f"Cannot open {self._path}: {error}.", "Restore it from a backup, or move it away to start empty."
            ) from None

    def _raise_if_disk_is_full(self, error: sqlite3.DatabaseError) -> None:
        # SQLite reports some failures to grow a file as errors of I/O, so its code alone does not tell.
        is_nearly_full = shutil.disk_usage(self._path).free < _LEAST_FREE_BYTES
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL or is_nearly_full:
            raise DiskFullError() from None
