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

_NAMES: dict[Removable, str] = {"token": "SELECT name FROM tokens", "agent": "SELECT name FROM agents"}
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
    """The removals of tokens and agents. One is pending while its marker has it and the database does not.

    Its methods block, so call them in the database's writer thread.
    """

    def __init__(self, directory: Path, database: Database) -> None:
        self._directory = directory
        self._database = database
        self._pending: dict[Removable, set[str]] = {"token": set(), "agent": set()}

        markers = set()
        for kind, query in _NAMES.items():
            for (name,) in database.read(query):
                marker = self._marker(kind, name)
                markers.add(marker)
                if marker.exists() and marker.stat().st_size > 0:
                    self._pending[kind].add(name)
        # The disk may still be full. What is pending has been read, and holds whether or not this works.
        with contextlib.suppress(OSError):
            self._keep_only(markers)
        self.finish_if_possible()

    def has_agent(self, name: str | None) -> bool:
        """Tells whether an agent that the database still has is removed."""
        return name in self._pending["agent"]

    def has_token(self, name: str, agent: str | None) -> bool:
        """Tells whether a token that the database still has is removed, by itself or with its agent."""
        return name in self._pending["token"] or self.has_agent(agent)

    def prepare_for(self, kind: Removable, name: str) -> None:
        """Call this before saving a token or an agent, so that an earlier removal of its name cannot take it along."""
        self._finish()
        self._directory.mkdir(exist_ok=True)
        self._set_length(self._marker(kind, name), 0)

    def remove(self, kind: Removable, name: str) -> None:
        """If this returns, the removal outlasts the daemon. If it raises, nothing was recorded."""
        try:
            self._delete(kind, name)
        except WRITE_FAILURES as failure:
            try:
                self._set_length(self._marker(kind, name), 1)
            except OSError:
                raise failure from None
            self._pending[kind].add(name)

    def finish_if_possible(self) -> None:
        """Write the pending removals to the database. Those that it does not take stay pending."""
        with contextlib.suppress(*WRITE_FAILURES):
            self._finish()

    def _finish(self) -> None:
        for kind, names in self._pending.items():
            for name in list(names):
                self._delete(kind, name)
                names.remove(name)

    def _delete(self, kind: Removable, name: str) -> None:
        self._database.commit(Statement(sql, (name,)) for sql in _DELETIONS[kind])
        if kind == "agent":
            # Its keys would otherwise stay in the write-ahead log.
            self._database.drop_old_pages()
        # A marker that stays behind does no harm, since `prepare_for` empties it before the name is used again.
        with contextlib.suppress(OSError):
            self._marker(kind, name).unlink()

    def _keep_only(self, markers: set[Path]) -> None:
        self._directory.mkdir(exist_ok=True)
        found = set(self._directory.iterdir())
        for marker in found - markers:
            marker.unlink()
        for marker in markers - found:
            marker.touch()

    def _marker(self, kind: Removable, name: str) -> Path:
        # A name can be longer in bytes than a file's name may be.
        return self._directory / f"{kind}-{hashlib.sha256(name.encode()).hexdigest()}"

    def _set_length(self, marker: Path, length: int) -> None:
        with marker.open("ab") as file:
            file.truncate(length)
            os.fsync(file.fileno())
        directory = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
