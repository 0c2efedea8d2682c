"""What must outlive the daemon, in SQLite: servers, tokens, and which environment each server uses."""

import hashlib
import json
import secrets
import sqlite3
import time
from dataclasses import astuple, dataclass
from pathlib import Path

from boxd.errors import ConflictError, InvalidConfigError, NotFoundError
from boxd.spec.server import ServerSpec
from boxd.store.schema import migrate

# Stands for the server's name in the bindings of unsaved servers, whose own names do not last.
UNSAVED = ""
# Stands for it where an install has finished and whoever asked for it may have left.
UNCLAIMED = "*"


@dataclass(frozen=True)
class Token:
    name: str
    admin: bool
    created_at: float


@dataclass(frozen=True)
class Binding:
    """The environment that a server got for a request, and the recipe and image it was made from."""

    server: str
    request: str
    recipe: str
    image: str
    # None records that there was nothing to install.
    environment: str | None
    used_at: float


class Store:
    """Each method is one transaction, and is on disk when it returns."""

    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._db = sqlite3.connect(path)
        try:
            migrate(self._db, path)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
        except sqlite3.DatabaseError as error:
            raise InvalidConfigError(
                f"Cannot open {path}: {error}.", "Restore it from a backup, or move it away to start empty."
            ) from None

    def close(self) -> None:
        self._db.close()

    def servers(self) -> dict[str, ServerSpec]:
        rows = self._db.execute("SELECT name, spec FROM servers ORDER BY name")
        return {name: ServerSpec.model_validate_json(spec) for name, spec in rows}

    def server(self, name: str) -> ServerSpec | None:
        row = self._db.execute("SELECT spec FROM servers WHERE name = ?", (name,)).fetchone()
        return ServerSpec.model_validate_json(row[0]) if row else None

    def put_server(self, name: str, spec: ServerSpec) -> None:
        with self._db:
            self._db.execute("REPLACE INTO servers VALUES (?, ?)", (name, json.dumps(spec.stored())))

    def remove_server(self, name: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM servers WHERE name = ?", (name,))
            self._db.execute("DELETE FROM bindings WHERE server = ?", (name,))

    def create_token(self, name: str, *, admin: bool) -> str:
        secret = f"boxd_{secrets.token_urlsafe(32)}"
        try:
            with self._db:
                self._db.execute("INSERT INTO tokens VALUES (?, ?, ?, ?)", (name, _hash(secret), admin, time.time()))
        except sqlite3.IntegrityError:
            raise ConflictError(
                f"There is already a token named {name!r}.", f"Choose another name, or run `boxd token rm {name}`."
            ) from None
        return secret

    def tokens(self) -> list[Token]:
        rows = self._db.execute("SELECT name, admin, created_at FROM tokens ORDER BY name")
        return [Token(name, bool(admin), created_at) for name, admin, created_at in rows]

    def token(self, secret: str) -> Token | None:
        row = self._db.execute("SELECT name, admin, created_at FROM tokens WHERE hash = ?", (_hash(secret),)).fetchone()
        return Token(row[0], bool(row[1]), row[2]) if row else None

    def remove_token(self, name: str) -> None:
        with self._db:
            if not self._db.execute("DELETE FROM tokens WHERE name = ?", (name,)).rowcount:
                raise NotFoundError(f"There is no token named {name!r}.", "`boxd token ls` lists them.")

    def binding(self, server: str, request: str | None) -> Binding | None:
        """A saved server has one at most, which is found without its request."""
        query = "SELECT * FROM bindings WHERE server = ? AND request = coalesce(?, request)"
        row = self._db.execute(query, (server, request)).fetchone()
        return Binding(*row) if row else None

    def environments_for(self, recipe: str, image: str) -> list[str]:
        """Those that any server got for this recipe and image, the newest first."""
        rows = self._db.execute(
            "SELECT DISTINCT environment FROM bindings WHERE recipe = ? AND image = ? ORDER BY 1 DESC", (recipe, image)
        )
        return [environment for (environment,) in rows if environment]

    def bind(self, binding: Binding) -> None:
        with self._db:
            if binding.server not in (UNSAVED, UNCLAIMED):
                self._db.execute("DELETE FROM bindings WHERE server = ?", (binding.server,))
            self._db.execute("REPLACE INTO bindings VALUES (?, ?, ?, ?, ?, ?)", astuple(binding))

    def environments_in_use(self, *, unsaved_since: float) -> set[str]:
        rows = self._db.execute(
            "SELECT environment FROM bindings"
            " WHERE server IN (SELECT name FROM servers) OR (used_at >= ? AND server = ?)",
            (unsaved_since, UNSAVED),
        )
        return {environment for (environment,) in rows if environment}


def _hash(secret: str) -> str:
    # A token is 256 random bits, so a slow password hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()
