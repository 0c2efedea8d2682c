"""The logins to remote servers, and the authorization server that each pre-registered client is bound to."""

import json
from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from boxd.store.database import Database
from boxd.store.memory_table import Key, MemoryTable

LOGIN_KEY_COLUMNS = ("server", "agent", "url")
LOGIN_VALUE_COLUMNS = ("id", "tokens", "scopes", "wanted_scopes", "usable_until")

# Stands in a row's key for the login of the callers that are no agent.
_NO_AGENT = ""


class LoginKey(NamedTuple):
    """Says whose login something is, and where it is valid."""

    # A saved server's name, or an unsaved one's label.
    server: str
    agent: str | None
    # A digest, since a URL may hold a key.
    url_digest: str


@dataclass(frozen=True)
class StoredLogin:
    """One login's tokens, with what can be told of them without the SDK."""

    # It stays the same when the tokens are refreshed.
    id: str
    # As the SDK has written them.
    tokens: str = field(repr=False)
    scopes: tuple[str, ...]
    # The scopes that the server has asked for since the login.
    wanted_scopes: tuple[str, ...]
    # In seconds since 1970. None for as long as the tokens can be refreshed.
    usable_until: float | None

    @property
    def issuer(self) -> str | None:
        """The authorization server that the tokens are from, if there are any."""
        tokens = json.loads(self.tokens).get("tokens")
        return tokens["authorization_server"]["issuer"] if tokens else None


class LoginTables:
    """The logins' part of the database. What is put there shows only once it is on the disk."""

    def __init__(self, database: Database, logins: MemoryTable, issuers: MemoryTable) -> None:
        self._database = database
        self._logins = logins
        self._issuers = issuers

    def get(self, key: LoginKey) -> StoredLogin | None:
        values = self._logins.get(_row_key(key))
        if values is None:
            return None
        login_id, tokens, scopes, wanted_scopes, usable_until = values
        return StoredLogin(login_id, tokens, tuple(scopes.split()), tuple(wanted_scopes.split()), usable_until)

    def has_any(self, server: str) -> bool:
        """Tell whether anyone has a login to that server."""
        return bool(self._logins.group(server))

    def owners(self) -> set[tuple[str, str | None]]:
        """Return the server and the agent of every login."""
        return {(server, agent or None) for (server, agent, _), _values in self._logins.rows()}

    def keys_of(self, server: str, agent: str | None) -> list[LoginKey]:
        """Find an agent's logins under a server's name. A label, or a secret in a URL, may have led to several URLs."""
        rows = self._logins.group(server)
        return [LoginKey(server, agent, url) for _, owner, url in rows if owner == (agent or _NO_AGENT)]

    def ids_of(self, server: str, agent: str | None) -> set[str]:
        return {login.id for login in map(self.get, self.keys_of(server, agent)) if login}

    async def put(self, key: LoginKey, login: StoredLogin) -> None:
        values = (login.id, login.tokens, " ".join(login.scopes), " ".join(login.wanted_scopes), login.usable_until)
        await self._logins.put_on_disk(_row_key(key), values)

    def drop(self, key: LoginKey) -> None:
        """Drop a login at once. It leaves the disk a moment later, or with `flush`."""
        self._logins.delete(_row_key(key))

    async def flush(self) -> None:
        """Return once no trace of a dropped login is on the disk."""
        await self._logins.flush()
        await self._database.in_writer_thread(self._database.drop_old_pages)

    def issuer(self, server: str, client_id: str) -> str | None:
        values = self._issuers.get((server, client_id))
        return values[0] if values else None

    async def put_issuer(self, server: str, client_id: str, issuer: str) -> None:
        await self._issuers.put_on_disk((server, client_id), (issuer,))

    def drop_logins(self, server: str) -> None:
        self._logins.delete_group(server)

    def forget_server(self, server: str) -> None:
        self._logins.delete_group(server)
        self._issuers.delete_group(server)

    def forget_agents(self, agents: Set[str]) -> None:
        self._logins.delete_where(lambda key: key[1] in agents)


def _row_key(key: LoginKey) -> Key:
    return (key.server, key.agent or _NO_AGENT, key.url_digest)
