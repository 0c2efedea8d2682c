"""Removes tokens and agents, also while the disk is too full for the database to take a change.

Each token and agent has an empty file, its marker, which is made while there is room. A marker that is one byte long
says that its owner is removed. That byte is a hole, so writing it takes no block, no inode and no directory entry. A
missing marker says nothing, so a database that is restored by itself keeps its tokens.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Literal

from boxd.store.database import WRITE_FAILURES, Database, Statement

Removable = Literal["token", "agent"]

# The lengths of a marker, in bytes.
_PRESENT = 0
_REMOVED = 1

_NAME_QUERIES: dict[Removable, str] = {
    "token": "SELECT name FROM tokens",
    "agent": "SELECT name FROM agents",
}
_DELETIONS: dict[Removable, tuple[str, ...]] = {
    "token": ("DELETE FROM tokens WHERE name = ?",),
    "agent": (
        "DELETE FROM agents WHERE name = ?",
        "DELETE FROM tokens WHERE agent = ?",
        "DELETE FROM listings WHERE agent = ?",
        "DELETE FROM agent_homes WHERE agent = ?",
    ),
}


class Removals:
    """Records the removals of tokens and agents, in the database if it can and in their markers if it cannot.

    A removal is pending while its marker records it and the database still has the row.

    Its methods block, so call them in the database's writer thread.
    """

    def __init__(self, directory: Path, database: Database) -> None:
        self._directory = directory
        self._database = database
        self._pending: dict[Removable, set[str]] = {"token": set(), "agent": set()}

        markers = self._read_markers()
        # The disk may still be full. The pending removals have been read, and hold whether or not this works.
        with contextlib.suppress(OSError):
            self._sync_markers(markers)
        self.finish_if_possible()

    def is_agent_removed(self, name: str | None) -> bool:
        """Tell whether an agent that the database still has is removed."""
        return name in self._pending["agent"]

    def is_token_removed(self, name: str, agent: str | None) -> bool:
        """Tell whether a token that the database still has is removed, by itself or with its agent."""
        return name in self._pending["token"] or self.is_agent_removed(agent)

    def prepare_for(self, kind: Removable, name: str) -> None:
        """Make the marker of a token or an agent that is about to be saved.

        The pending removals are finished first, since one of the same name would otherwise remove the new row too.
        """
        self._finish_pending()
        self._directory.mkdir(exist_ok=True)
        self._write_marker(self._marker_path(kind, name), _PRESENT)

    def remove(self, kind: Removable, name: str) -> None:
        """Remove a token or an agent. If this returns, that outlasts the daemon. If it raises, nothing was recorded."""
        try:
            self._delete_from_database(kind, name)
        except WRITE_FAILURES as failure:
            try:
                self._write_marker(self._marker_path(kind, name), _REMOVED)
            except OSError:
                raise failure from None
            self._pending[kind].add(name)

    def finish_if_possible(self) -> None:
        """Write the pending removals to the database. Those that it does not take stay pending."""
        with contextlib.suppress(*WRITE_FAILURES):
            self._finish_pending()

    def _read_markers(self) -> set[Path]:
        """Find the removals that an earlier daemon left pending, and return the marker of every row in the database."""
        markers = set()
        for kind, query in _NAME_QUERIES.items():
            for (name,) in self._database.read(query):
                marker = self._marker_path(kind, name)
                markers.add(marker)
                if marker.exists() and marker.stat().st_size >= _REMOVED:
                    self._pending[kind].add(name)
        return markers

    def _finish_pending(self) -> None:
        for kind, names in self._pending.items():
            for name in list(names):
                self._delete_from_database(kind, name)
                names.remove(name)

    def _delete_from_database(self, kind: Removable, name: str) -> None:
        self._database.commit(Statement(sql, (name,)) for sql in _DELETIONS[kind])
        if kind == "agent":
            # Its keys would otherwise stay in the write-ahead log.
            self._database.drop_old_pages()

        # A marker that stays behind does no harm, since `prepare_for` empties it before the name is used again.
        with contextlib.suppress(OSError):
            self._marker_path(kind, name).unlink()

    def _sync_markers(self, markers: set[Path]) -> None:
        """Make those of `markers` that are missing, and delete all other files in the directory."""
        self._directory.mkdir(exist_ok=True)
        found = set(self._directory.iterdir())
        for marker in found - markers:
            marker.unlink()
        for marker in markers - found:
            marker.touch()

    def _marker_path(self, kind: Removable, name: str) -> Path:
        # A name can be longer in bytes than a file's name may be, so its digest is used.
        digest = hashlib.sha256(name.encode()).hexdigest()
        return self._directory / f"{kind}-{digest}"

    def _write_marker(self, marker: Path, length: int) -> None:
        """Set a marker's length, and wait until both the file and its directory entry are on the disk."""
        with marker.open("ab") as file:
            file.truncate(length)
            os.fsync(file.fileno())

        directory = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
