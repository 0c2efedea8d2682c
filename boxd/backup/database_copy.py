"""Copies a database that may be in use, and keeps the tokens of an old copy from coming back."""

import contextlib
import sqlite3
from dataclasses import dataclass, field
from pathlib import Path

from boxd.errors import DiskFullError
from boxd.store import DamagedRecord, Store
from boxd.store.database import DATABASE_NAME, Database, damaged_database_error
from boxd.store.records import delete_records
from boxd.store.removals import MARKERS_NAME, find_pending, marks_as_removed


@dataclass
class RestoredTokens:
    """The names of a backup's tokens that the home does not have as valid ones."""

    # The home has revoked these.
    dropped: list[str] = field(default_factory=list)
    # It has no record of these, so they are valid after the restore.
    unknown: list[str] = field(default_factory=list)


def copy_database(state: Path, target: Path) -> list[DamagedRecord]:
    """Write a checked copy of a home's database as it is at one moment, without what was removed on a full disk.

    Gives the records that are damaged in it.
    """
    path = state / DATABASE_NAME
    target.touch(mode=0o600)
    try:
        with contextlib.closing(_open_existing(path)) as source, contextlib.closing(sqlite3.connect(target)) as copy:
            source.backup(copy)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            raise DiskFullError() from None
        raise damaged_database_error(path, error) from None

    with contextlib.closing(Database(target, shown_as=path)) as database:
        for kind, names in find_pending(state / MARKERS_NAME, database).items():
            database.commit(delete_records(database, kind, names))
    with contextlib.closing(Store(target)) as store:
        return store.damaged()


def drop_unsafe_bindings(restored: Path) -> None:
    """Delete the bindings whose environment is not a plain id. The id becomes a path, which a sandbox is given."""
    with contextlib.closing(sqlite3.connect(restored)) as db, db:
        db.execute("DELETE FROM bindings WHERE environment GLOB '*[^a-z0-9-]*'")


def drop_revoked_tokens(restored: Path, state: Path) -> RestoredTokens:
    """Delete from a restored database the tokens that this home has revoked."""
    revoked = _digests_in("revoked_tokens", state)
    valid = _digests_in("tokens", state)
    tokens = RestoredTokens()
    with contextlib.closing(sqlite3.connect(restored)) as db, db:
        db.text_factory = lambda text: text.decode(errors="replace")
        for digest, name, agent in db.execute("SELECT hash, name, agent FROM tokens ORDER BY name").fetchall():
            if digest in revoked or _was_removed_on_a_full_disk(state, name, agent):
                db.execute("DELETE FROM tokens WHERE hash = ?", (digest,))
                tokens.dropped.append(str(name))
            elif digest not in valid:
                tokens.unknown.append(str(name))
        # A later restore, of another backup, must know them too.
        db.executemany("INSERT OR IGNORE INTO revoked_tokens VALUES (?)", [(digest,) for digest in revoked])
    return tokens


def _digests_in(table: str, state: Path) -> set[str]:
    """Read what can still be read of a table of the home's database, which may be missing or damaged."""
    digests = set()
    with (
        contextlib.suppress(sqlite3.DatabaseError, UnicodeDecodeError),
        contextlib.closing(_open_existing(state / DATABASE_NAME)) as db,
    ):
        db.text_factory = lambda text: text.decode(errors="replace")
        for (digest,) in db.execute(f"SELECT hash FROM {table}"):
            digests.add(digest)
    return digests


def _was_removed_on_a_full_disk(state: Path, token: str, agent: str | None) -> bool:
    markers = state / MARKERS_NAME
    if agent and marks_as_removed(markers, "agent", str(agent)):
        return True
    return marks_as_removed(markers, "token", str(token))


def _open_existing(path: Path) -> sqlite3.Connection:
    # Reading alone never folds the log into a damaged file, and never makes a file that is missing.
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
