"""Copies a database that may be in use, and keeps the tokens of an old copy from coming back."""

import contextlib
import sqlite3
from pathlib import Path

from boxd.errors import DiskFullError
from boxd.store.database import DATABASE_NAME, Database, damaged_database_error
from boxd.store.records import delete_records
from boxd.store.removals import MARKERS_NAME, find_pending, marks_as_removed


def copy_database(state: Path, target: Path) -> None:
    """Write a checked copy of a home's database as it is at one moment, without what was removed on a full disk."""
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


def drop_revoked_tokens(restored: Path, state: Path) -> list[str] | None:
    """Delete from a restored database the tokens that this home has revoked, and give their names.

    The result is None if the home has no database that can say which those are.
    """
    revoked = _revoked_digests(state)
    with contextlib.closing(sqlite3.connect(restored)) as db, db:
        db.text_factory = lambda text: text.decode(errors="replace")
        dropped = []
        for digest, name, agent in db.execute("SELECT hash, name, agent FROM tokens ORDER BY name").fetchall():
            if digest in (revoked or ()) or _was_removed_on_a_full_disk(state, name, agent):
                db.execute("DELETE FROM tokens WHERE hash = ?", (digest,))
                dropped.append(name)
        # A later restore, of another backup, must know them too.
        db.executemany("INSERT OR IGNORE INTO revoked_tokens VALUES (?)", [(digest,) for digest in revoked or ()])
    return None if revoked is None else dropped


def _revoked_digests(state: Path) -> set[str] | None:
    try:
        with contextlib.closing(_open_existing(state / DATABASE_NAME)) as db:
            return {digest for (digest,) in db.execute("SELECT hash FROM revoked_tokens")}
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        return None


def _was_removed_on_a_full_disk(state: Path, token: str, agent: str | None) -> bool:
    markers = state / MARKERS_NAME
    if agent and marks_as_removed(markers, "agent", str(agent)):
        return True
    return marks_as_removed(markers, "token", str(token))


def _open_existing(path: Path) -> sqlite3.Connection:
    # Reading alone never folds the log into a damaged file, and never makes a file that is missing.
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
