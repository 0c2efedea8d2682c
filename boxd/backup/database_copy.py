"""Copies a database that may be in use, and keeps the tokens and the logins of an old copy from coming back."""

import contextlib
import sqlite3
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxd.errors import DiskFullError
from boxd.store import DamagedRecord, Store
from boxd.store.database import DATABASE_NAME, Database, damaged_database_error
from boxd.store.logins import LOGIN_KEY_COLUMNS, LOGIN_VALUE_COLUMNS
from boxd.store.records import delete_records
from boxd.store.removals import MARKERS_NAME, find_pending, marks_as_removed
from boxd.store.rows import Row, Statement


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


def update_logins(restored: Path, state: Path) -> None:
    """Delete from a restored database the logins that this home has ended, and give the others their latest tokens.

    A refresh token may work only once, and an authorization server that gets an old one may revoke the whole login.
    """
    ended = [(login_id,) for (login_id,) in _read_what_is_left("SELECT id FROM ended_logins", state)]
    columns = ", ".join([*LOGIN_KEY_COLUMNS, *LOGIN_VALUE_COLUMNS, "checksum"])
    present = _read_what_is_left(f"SELECT id, {columns} FROM logins", state)

    with contextlib.closing(Database(restored)) as database:
        known = {login_id for (login_id,) in database.read("SELECT id FROM logins")}
        is_ended = "id IN (SELECT id FROM ended_logins)"
        statements = [Statement("INSERT OR IGNORE INTO ended_logins VALUES (?)", row) for row in ended]
        # What a server has listed for one login must not be shown to whoever has none.
        their_servers = f"SELECT server FROM logins WHERE {is_ended}"
        statements.append(Statement(f"DELETE FROM listings WHERE server IN ({their_servers})", ()))
        statements.append(Statement(f"DELETE FROM logins WHERE {is_ended}", ()))
        for login_id, *row in present:
            if login_id in known and not Row(0, tuple(row[:-1]), row[-1]).is_damaged:
                placeholders = ", ".join("?" * len(row))
                statements.append(Statement(f"REPLACE INTO logins ({columns}) VALUES ({placeholders})", tuple(row)))
        database.commit(statements)


def _digests_in(table: str, state: Path) -> set[str]:
    return {digest for (digest,) in _read_what_is_left(f"SELECT hash FROM {table}", state)}


def _read_what_is_left(query: str, state: Path) -> list[Any]:
    """Read what can still be read of a table of the home's database, which may be missing or damaged."""
    rows = []
    with (
        contextlib.suppress(sqlite3.DatabaseError, UnicodeDecodeError),
        contextlib.closing(_open_existing(state / DATABASE_NAME)) as db,
    ):
        db.text_factory = lambda text: text.decode(errors="replace")
        for row in db.execute(query):
            rows.append(row)
    return rows


def _was_removed_on_a_full_disk(state: Path, token: str, agent: str | None) -> bool:
    markers = state / MARKERS_NAME
    if agent and marks_as_removed(markers, "agent", str(agent)):
        return True
    return marks_as_removed(markers, "token", str(token))


def _open_existing(path: Path) -> sqlite3.Connection:
    # Reading alone never folds the log into a damaged file, and never makes a file that is missing.
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
