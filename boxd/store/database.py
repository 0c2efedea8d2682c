"""The connection to SQLite, and the one thread that uses it."""

import asyncio
import contextlib
import logging
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from boxd.errors import BoxdError, ConflictError, DamagedError, DiskFullError, InvalidConfigError, is_disk_full
from boxd.store.rows import Row, Statement
from boxd.store.schema import MIGRATIONS, migrate
from boxd.tasks import run_uncancelled

logger = logging.getLogger("boxd")

T = TypeVar("T")

DATABASE_NAME = "boxd.db"
# What SQLite adds to a database's name for the files that belong to it.
SIDE_FILE_SUFFIXES = ("-wal", "-shm")
# What a write raises if the disk does not take it.
WRITE_FAILURES = (BoxdError, OSError)

# With less free space than this, any failure of SQLite's is put down to a full disk.
_LEAST_FREE_BYTES = 64 * 1024
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_ACCESS_CODES = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM)


def damaged_database_error(path: Path, cause: object) -> DamagedError:
    return DamagedError(
        f"The database {path} cannot be read: {cause}.",
        "Restore it from a backup with `boxd restore FILE`, or move it away to start empty.",
    )


class Database:
    """An open SQLite file, checked and migrated to the current schema.

    SQLite goes on writing to a file that has been deleted, and all of that would be lost. So each write makes sure that
    the files are still in place, and writes them again if they are not. It calls `reclaim_directory` before that, which
    must make their directory if it is gone, and raise if another daemon has it by now.

    The plain methods block. Call them before the event loop starts, after it has ended, or through `in_writer_thread`.
    """

    def __init__(
        self, path: Path, reclaim_directory: Callable[[], None] | None = None, *, shown_as: Path | None = None
    ) -> None:
        """`shown_as` is the file that errors name, if this one is only a copy of it."""
        # It is called when the files have been written again.
        self.on_rewritten: Callable[[], None] = lambda: None
        self._path = path
        self._shown_path = shown_as or path
        self._log = Path(f"{path}-wal")
        self._reclaim_directory = reclaim_directory or (lambda: path.parent.mkdir(0o700, parents=True, exist_ok=True))
        self._writer = ThreadPoolExecutor(1, "boxd-store")
        self._has_write_failed = False

        path.touch(mode=0o600)
        with self._refusing_a_damaged_file():
            self._connection = self._connect()
        self._inode = _inode_of(path)
        self._log_inode = _inode_of(self._log)

    async def write(self, statements: Iterable[Statement]) -> None:
        """Run the statements as one transaction, which is on the disk when this returns."""
        await self.in_writer_thread(self.commit, statements)

    async def in_writer_thread(self, function: Callable[..., T], *args: object) -> T:
        """Call a blocking function after all the writes that were asked for earlier."""
        return await run_uncancelled(asyncio.get_running_loop().run_in_executor(self._writer, function, *args))

    def read(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """The rows that a query gives."""
        with self._refusing_a_damaged_file():
            return self._connection.execute(query, parameters).fetchall()

    def read_rows(self, table: str, columns: Sequence[str]) -> Iterator[Row]:
        """All the rows of a table, each with the values of these columns. Do not write to it meanwhile."""
        with self._refusing_a_damaged_file():
            for row in self._connection.execute(f"SELECT rowid, checksum, {', '.join(columns)} FROM {table}"):
                yield Row(row[0], row[2:], checksum=row[1])

    def commit(self, statements: Iterable[Statement]) -> None:
        """Run the statements as one transaction."""
        with self._writing():
            self._keep_in_place()
            with self._connection:
                for statement in statements:
                    self._connection.execute(statement.sql, statement.all_parameters())
            self._keep_in_place()

    def check_writable(self) -> None:
        """Raise what a write would raise. It writes only if there is a reason for doubt."""
        is_read_only = not os.access(self._path, os.W_OK)
        if self._has_write_failed or is_read_only or not self.is_in_place() or self._is_nearly_full():
            self.commit([Statement(f"PRAGMA user_version = {len(MIGRATIONS)}", ())])
        # The log may have room for a few more pages, which is not enough to count on.
        if self._is_nearly_full():
            raise DiskFullError()

    def is_in_place(self) -> bool:
        """Tell whether the files that are open are those that the next daemon will find."""
        return _inode_of(self._path) == self._inode and _inode_of(self._log) == self._log_inode

    def drop_old_pages(self) -> None:
        """Empty the write-ahead log, where a key that was replaced or removed would otherwise stay."""
        # The change itself is on the disk already, so a failure here must not be reported as its failure.
        with contextlib.suppress(sqlite3.DatabaseError):
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._writer.shutdown()
        self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, check_same_thread=False)
        try:
            # One row that is not UTF-8 must not keep the others from being read.
            connection.text_factory = lambda text: text.decode(errors="surrogateescape")
            _check_structure(connection)
            migrate(connection, self._shown_path)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA secure_delete = ON")
            # SQLite makes the write-ahead log at the first read.
            connection.execute("PRAGMA user_version").fetchall()
        except BaseException:
            connection.close()
            raise
        return connection

    def _keep_in_place(self) -> None:
        """If the files were deleted, write them again from the open connection, which can still read all of them."""
        if self.is_in_place():
            return
        if _inode_of(self._path) not in (None, self._inode):
            raise ConflictError(
                f"{self._path} was replaced while the daemon ran, so nothing can be saved.",
                "Restart the daemon, and it uses the new file.",
            )
        self._reclaim_directory()

        draft = Path(f"{self._path}.new")
        draft.unlink(missing_ok=True)
        draft.touch(mode=0o600)
        with contextlib.closing(sqlite3.connect(draft)) as copy:
            self._connection.backup(copy)
        for suffix in SIDE_FILE_SUFFIXES:
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        draft.replace(self._path)
        self._inode = _inode_of(self._path)
        sync_directory(self._path.parent)

        # Until the new connection works, the old one has the only copy that can be trusted.
        old_connection = self._connection
        self._connection = self._connect()
        self._log_inode = _inode_of(self._log)
        old_connection.close()
        logger.warning("%s was deleted while the daemon ran, and has been written again", self._path)
        self.on_rewritten()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Give a failure of the block its cause and its fix, and remember it."""
        self._has_write_failed = True
        try:
            yield
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) in _DAMAGE_CODES:
                raise damaged_database_error(self._shown_path, error) from None
            if not isinstance(error, sqlite3.OperationalError):
                raise
            self._raise_if_disk_is_full(error)
            raise self._unwritable_error(error) from None
        except OSError as error:
            if is_disk_full(error):
                raise DiskFullError() from None
            raise self._unwritable_error(error.strerror) from None
        self._has_write_failed = False

    def _unwritable_error(self, cause: object) -> InvalidConfigError:
        return InvalidConfigError(
            f"Cannot write {self._path}: {cause}.",
            "Check that the daemon's user can write there, and that no other program has the file locked.",
        )

    @contextlib.contextmanager
    def _refusing_a_damaged_file(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            self._raise_if_disk_is_full(error)
            # The low byte of SQLite's code is the kind of failure.
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _ACCESS_CODES:
                raise self._unwritable_error(error) from None
            raise damaged_database_error(self._shown_path, error) from None
        except UnicodeDecodeError:  # SQLite's own message has quoted the damage.
            raise damaged_database_error(self._shown_path, "its schema is malformed") from None

    def _raise_if_disk_is_full(self, error: sqlite3.DatabaseError) -> None:
        # SQLite reports some failures to grow a file as errors of I/O, so its code alone does not tell.
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL or self._is_nearly_full():
            raise DiskFullError() from None

    def _is_nearly_full(self) -> bool:
        try:
            disk = os.statvfs(self._path.parent)
        except OSError:
            return False
        # A file system that makes inodes as it needs them says that it has none in all.
        lacks_inodes = disk.f_files > 0 and disk.f_favail == 0
        return lacks_inodes or disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES


def sync_directory(directory: Path) -> None:
    """Wait until a directory's entries are on the disk."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _check_structure(connection: sqlite3.Connection) -> None:
    """Raise if the file's pages are damaged. Where only an index disagrees with its table, the index is made again.

    With such an index, a deletion could miss its row and still succeed.
    """

    def is_sound() -> bool:
        return connection.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]

    if is_sound():
        return
    with connection:
        connection.execute("BEGIN")
        connection.execute("REINDEX")
        if not is_sound():
            raise sqlite3.DatabaseError("some of its pages are damaged")


def _inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None
