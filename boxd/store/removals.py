"""Removes records, also while the disk is too full for the database to take a change.

Each server, agent, secret and token has an empty file, its marker, which is made while there is room. A marker that is
one byte long says that its owner is removed. That byte is a hole, so writing it takes no block, no inode and no
directory entry. A missing marker says nothing, so a database that is restored by itself keeps its records.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from boxd.store.damage import RecordKind
from boxd.store.database import WRITE_FAILURES, Database, sync_directory
from boxd.store.records import TABLES, delete_records

MARKERS_NAME = "removals"

# The lengths of a marker, in bytes.
_PRESENT = 0
_REMOVED = 1


def find_pending(directory: Path, database: Database) -> dict[RecordKind, set[str]]:
    """Find the records that the database still has, and that the markers in `directory` say are removed."""
    removed_markers = set()
    with contextlib.suppress(FileNotFoundError), os.scandir(directory) as markers:
        for marker in markers:
            with contextlib.suppress(FileNotFoundError):
                if marker.stat().st_size >= _REMOVED:
                    removed_markers.add(marker.name)

    pending: dict[RecordKind, set[str]] = {kind: set() for kind in TABLES}
    if removed_markers:
        for kind, names in pending.items():
            names.update(name for name in _names(database, kind) if _marker_name(kind, name) in removed_markers)
    return pending


def marks_as_removed(directory: Path, kind: RecordKind, name: str) -> bool:
    """Tell whether the markers in `directory` say that a record is removed."""
    marker = directory / _marker_name(kind, name)
    return marker.exists() and marker.stat().st_size >= _REMOVED


class Removals:
    """Records removals, in the database if it can and in the markers if it cannot.

    A removal is pending while its marker records it and the database still has the row.

    Its methods block, so call them in the database's writer thread.
    """

    def __init__(self, directory: Path, database: Database) -> None:
        self._directory = directory
        self._database = database
        self.pending = find_pending(directory, database)

        database.on_rewritten = self._sync_markers
        self._sync_markers()
        self.finish_if_possible()

    def prepare_for(self, kind: RecordKind, names: Iterable[str]) -> None:
        """Make the markers of records that are about to be saved.

        The pending removals are finished first, since one of the same name would otherwise remove the new row too.
        """
        if not self._database.is_in_place():
            # The markers' directory may be gone with it.
            self._database.check_writable()
        self._finish_pending()

        self._directory.mkdir(exist_ok=True)
        for name in names:
            marker = self._marker_path(kind, name)
            # A new marker need not be on the disk at once, since a missing one says nothing.
            marker.touch()
            if marker.stat().st_size != _PRESENT:
                self._write_marker(marker, _PRESENT)

    def remove(self, kind: RecordKind, name: str) -> None:
        """Remove a record. If this returns, that outlasts the daemon. If it raises, nothing was recorded."""
        try:
            self._delete_from_database(kind, {name})
        except WRITE_FAILURES as failure:
            # A marker beside another database, or beside none, says nothing about this one.
            if not self._database.is_in_place():
                raise
            try:
                self._write_marker(self._marker_path(kind, name), _REMOVED)
            except OSError:
                raise failure from None
            self.pending[kind].add(name)

    def forget(self, kind: RecordKind, names: Iterable[str]) -> None:
        """Delete the markers of records that the database no longer has."""
        for name in names:
            # A marker that stays behind does no harm, since `prepare_for` empties it before the name is used again.
            with contextlib.suppress(OSError):
                self._marker_path(kind, name).unlink()

    def finish_if_possible(self) -> None:
        """Write the pending removals to the database. Those that it does not take stay pending."""
        with contextlib.suppress(*WRITE_FAILURES):
            self._finish_pending()

    def _finish_pending(self) -> None:
        for kind, names in self.pending.items():
            if names:
                self._delete_from_database(kind, names)
                names.clear()

    def _delete_from_database(self, kind: RecordKind, names: set[str]) -> None:
        self._database.commit(delete_records(self._database, kind, names))
        if kind != "token":
            # Its keys would otherwise stay in the write-ahead log.
            self._database.drop_old_pages()
        self.forget(kind, names)

    def _sync_markers(self) -> None:
        """Make the markers that are missing, and delete all other files in the directory."""
        wanted = {_marker_name(kind, name) for kind in TABLES for name in _names(self._database, kind)}
        # The disk may be full. The pending removals hold whether or not this works.
        with contextlib.suppress(OSError):
            self._directory.mkdir(exist_ok=True)
            found = set(os.listdir(self._directory))
            for kind, names in self.pending.items():
                for name in names:
                    self._write_marker(self._marker_path(kind, name), _REMOVED)
            for marker in found - wanted:
                (self._directory / marker).unlink()
            for marker in wanted - found:
                (self._directory / marker).touch()

    def _marker_path(self, kind: RecordKind, name: str) -> Path:
        return self._directory / _marker_name(kind, name)

    def _write_marker(self, marker: Path, length: int) -> None:
        """Set a marker's length, and wait until both the file and its directory entry are on the disk."""
        with marker.open("ab") as file:
            file.truncate(length)
            os.fsync(file.fileno())
        sync_directory(self._directory)


def _names(database: Database, kind: RecordKind) -> list[str]:
    return [str(name) for (name,) in database.read(f"SELECT name FROM {TABLES[kind]}")]


def _marker_name(kind: RecordKind, name: str) -> str:
    # A name can be longer in bytes than a file's name may be, so its digest is used.
    digest = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()
    return f"{kind}-{digest}"
