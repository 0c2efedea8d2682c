"""What must outlive the daemon, in SQLite: servers, agents, tokens, secrets, and each server's environment."""

import contextlib
import hashlib
import json
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

from boxd.errors import ConflictError, DiskFullError, InvalidConfigError, NotFoundError
from boxd.model.agent import AgentSpec
from boxd.model.server import ServerSpec
from boxd.store.catalog import CatalogTables
from boxd.store.removals import Removals
from boxd.store.schema import migrate

# Stands for the server's name in the bindings of unsaved servers, whose own names do not last.
UNSAVED = ""
# Stands for it where an install has finished and whoever asked for it may have left.
UNCLAIMED = "*"
_LEAST_FREE_BYTES = 64 * 1024

TokenScope = Literal["admin", "use", "metrics", "langbot"]


@dataclass(frozen=True)
class Token:
    name: str
    scope: TokenScope
    created_at: float
    agent: str | None = None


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
        self._path = path
        self._revoked: set[str] = set()
        # Those that have been shown, by their hash.
        self._tokens: dict[str, Token] = {}
        path.touch(mode=0o600)
        self._db = sqlite3.connect(path)
        try:
            migrate(self._db, path)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            self._db.execute("PRAGMA secure_delete = ON")
            self._removals = Removals(path.with_name("removals"), self._db, self._transaction, self._drop_old_pages)
            # These are read for every request, and no other process writes them.
            rows = self._db.execute("SELECT name, spec FROM servers")
            self._servers = {name: ServerSpec.model_validate_json(spec) for name, spec in rows}
            rows = self._db.execute("SELECT name, spec FROM agents")
            kept = [(name, spec) for name, spec in rows if not self._removals.has_agent(name)]
            self._agents = {name: AgentSpec.model_validate_json(spec) for name, spec in kept}
        except sqlite3.DatabaseError as error:
            self._check_for_space(error)
            raise InvalidConfigError(
                f"Cannot open {path}: {error}.", "Restore it from a backup, or move it away to start empty."
            ) from None
        self.catalog = CatalogTables(self._db, self._transaction)

    def close(self) -> None:
        self._removals.finish_if_possible()
        self._db.close()

    def servers(self) -> dict[str, ServerSpec]:
        return dict(sorted(self._servers.items()))

    def server(self, name: str) -> ServerSpec | None:
        return self._servers.get(name)

    def put_server(self, name: str, spec: ServerSpec) -> None:
        if self._servers.get(name) == spec:
            return
        with self._transaction():
            self._db.execute("REPLACE INTO servers VALUES (?, ?)", (name, json.dumps(spec.stored())))
            self._db.execute("DELETE FROM listings WHERE server = ?", (name,))
            self._db.execute("DELETE FROM pins WHERE server = ? AND ?", (name, spec.trusted))
        self._servers[name] = spec

    def remove_server(self, name: str) -> None:
        """A later server of the same name must get neither an agent's keys nor this one's pins."""
        unbound = {
            each: agent.model_copy(update={"servers": {k: v for k, v in agent.servers.items() if k != name}})
            for each, agent in self._agents.items()
            if name in agent.servers
        }
        with self._transaction():
            self._db.execute("DELETE FROM servers WHERE name = ?", (name,))
            for table in ("bindings", "listings", "pins", "agent_homes"):
                self._db.execute(f"DELETE FROM {table} WHERE server = ?", (name,))
            for each, agent in unbound.items():
                self._db.execute("REPLACE INTO agents VALUES (?, ?)", (each, agent.model_dump_json()))
        self._servers.pop(name, None)
        self._agents |= unbound

    def agents(self) -> dict[str, AgentSpec]:
        return dict(sorted(self._agents.items()))

    def agent(self, name: str) -> AgentSpec | None:
        return self._agents.get(name)

    def put_agent(self, name: str, agent: AgentSpec) -> None:
        self._removals.prepare_for("agent", name)
        with self._transaction():
            self._db.execute("REPLACE INTO agents VALUES (?, ?)", (name, agent.model_dump_json()))
        self._agents[name] = agent

    def remove_agent(self, name: str) -> None:
        """Its tokens go with it, or they would open a later agent of the same name."""
        self._removals.remove("agent", name)
        del self._agents[name]
        self._tokens.clear()

    def create_token(self, name: str, scope: TokenScope, agent: str | None = None) -> str:
        secret = f"boxd_{secrets.token_urlsafe(32)}"
        self._removals.prepare_for("token", name)
        try:
            with self._transaction():
                row = name, _hash(secret), scope, time.time(), agent
                self._db.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            raise ConflictError(
                f"There is already a token named {name!r}.", f"Choose another name, or run `boxd token rm {name}`."
            ) from None
        self._revoked.discard(name)
        return secret

    def tokens(self) -> list[Token]:
        rows = self._db.execute("SELECT name, scope, created_at, agent FROM tokens ORDER BY name")
        tokens = [Token(*row) for row in rows]
        return [token for token in tokens if not self._removals.has_token(token.name, token.agent)]

    def token(self, secret: str) -> Token | None:
        if (digest := _hash(secret)) not in self._tokens:
            query = "SELECT name, scope, created_at, agent FROM tokens WHERE hash = ?"
            if (row := self._db.execute(query, (digest,)).fetchone()) is None or row[0] in self._revoked:
                return None
            token = Token(*row)
            if self._removals.has_token(token.name, token.agent):
                return None
            self._tokens[digest] = token
        return self._tokens[digest]

    def remove_token(self, name: str) -> None:
        """Even if nothing can be recorded and this raises, the token is refused while this daemon runs."""
        row = self._db.execute("SELECT agent FROM tokens WHERE name = ?", (name,)).fetchone()
        if row is None or self._removals.has_token(name, agent=row[0]):
            raise NotFoundError(f"There is no token named {name!r}.", "`boxd token ls` lists them.")
        self._revoked.add(name)
        self._tokens.clear()
        self._removals.remove("token", name)
        self._revoked.remove(name)

    def secret(self, name: str) -> str | None:
        row = self._db.execute("SELECT value FROM secrets WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    def secret_times(self) -> dict[str, float]:
        return dict(self._db.execute("SELECT name, updated_at FROM secrets"))

    def put_secret(self, name: str, value: str) -> None:
        with self._transaction():
            self._db.execute("REPLACE INTO secrets VALUES (?, ?, ?)", (name, value, time.time()))
        self._drop_old_pages()

    def remove_secret(self, name: str) -> None:
        with self._transaction():
            if not self._db.execute("DELETE FROM secrets WHERE name = ?", (name,)).rowcount:
                raise NotFoundError(f"There is no secret named {name!r}.", "`boxd secret ls` lists them.")
        self._drop_old_pages()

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
        with self._transaction():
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

    def environment_uses(self) -> dict[str, float | None]:
        """When an unsaved server last used each environment, or None where a saved one has it."""
        rows = self._db.execute(
            "SELECT environment, CASE WHEN max(server != ?1) THEN NULL ELSE max(used_at) END FROM bindings"
            " WHERE environment IS NOT NULL AND (server = ?1 OR server IN (SELECT name FROM servers)) GROUP BY 1",
            (UNSAVED,),
        )
        return dict(rows)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except sqlite3.OperationalError as error:
            self._check_for_space(error)
            raise

    def _check_for_space(self, error: sqlite3.DatabaseError) -> None:
        """SQLite reports some failures to grow a file as errors of I/O."""
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL or shutil.disk_usage(self._path).free < _LEAST_FREE_BYTES:
            raise DiskFullError() from None

    def _drop_old_pages(self) -> None:
        """Or a secret that was replaced would stay in the write-ahead log."""
        with contextlib.suppress(sqlite3.OperationalError):  # The change itself is on the disk already.
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _hash(secret: str) -> str:
    # A token is 256 random bits, so a slow password hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()
