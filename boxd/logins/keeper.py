"""Writes logins to the store, and publishes each login and logout."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

from boxd.model.oauth import MAX_SCOPES, is_scope
from boxd.registry.changes import Changes, Effects, LoggedIn, LoggedOut
from boxd.store.database import WRITE_FAILURES
from boxd.store.logins import LoginKey, LoginTables, StoredLogin
from boxd.tasks import uncancellable
from boxd.telemetry.monitor import Monitor

_MAX_CHALLENGES = 1000
_CHALLENGE_PARAMS = ("resource_metadata", "scope")
_MAX_PARAM_CHARS = 4000


class LoginKeeper:
    """The one writer of logins. Read them from `tables`.

    Hold `lock` from reading a login until it is written. It is the lock of all edits, so no login is written for a
    server or an agent that is being removed.
    """

    def __init__(self, tables: LoginTables, changes: Changes, monitor: Monitor) -> None:
        self.tables = tables
        self.lock = changes.edit_lock
        self._changes = changes
        self._monitor = monitor
        # What servers have said when they asked for a login, the oldest first. Some say it only for certain requests.
        self._challenges: dict[LoginKey, dict[str, str]] = {}

    @uncancellable
    async def add(self, key: LoginKey, login: StoredLogin) -> None:
        """Store a new login, in the place of any earlier one."""
        is_the_first = not self.tables.has_any(key.server)
        await self.tables.put(key, login)
        self._challenges.pop(key, None)
        self._monitor.record_change("logged_in", server=key.server, agent=key.agent, scopes=" ".join(login.scopes))
        self._changes.publish(LoggedIn(key.server, key.agent, is_the_first))

    def remove(self, server: str, agent: str | None) -> Effects:
        """Drop an agent's login at once, and stop the processes that have used it. This works on a full disk."""
        keys = self.tables.keys_of(server, agent)
        for key in keys:
            self.tables.drop(key)
        if keys:
            self._monitor.record_change("logged_out", server=server, agent=agent)
        return self._changes.publish(LoggedOut(server, agent))

    def challenge(self, key: LoginKey) -> Mapping[str, str] | None:
        """Return the parameters with which the server has last asked for that login."""
        return self._challenges.get(key)

    def note_challenge(self, key: LoginKey, params: Mapping[str, str]) -> None:
        self._challenges.pop(key, None)
        self._challenges[key] = {name: params[name][:_MAX_PARAM_CHARS] for name in _CHALLENGE_PARAMS if name in params}
        if len(self._challenges) > _MAX_CHALLENGES:
            del self._challenges[next(iter(self._challenges))]

    async def note_wanted_scopes(self, key: LoginKey, scopes: Iterable[str]) -> None:
        """Have the next login ask for these scopes too, even after a restart."""
        async with self.lock:
            login = self.tables.get(key)
            if login is None:
                return
            wanted = tuple(dict.fromkeys([*login.wanted_scopes, *filter(is_scope, scopes)]))[-MAX_SCOPES:]
            if wanted != login.wanted_scopes:
                # The caller must hear of the login that it needs, and not of the disk.
                with contextlib.suppress(*WRITE_FAILURES):
                    await self.tables.put(key, replace(login, wanted_scopes=wanted))

    async def pin_issuer(self, server: str, client_id: str, issuer: str) -> str:
        """Bind a client to an authorization server, unless it is bound already. Gives the one that it is bound to."""
        async with self.lock:
            pinned = self.tables.issuer(server, client_id)
            if pinned is None:
                await self.tables.put_issuer(server, client_id, issuer)
                self._monitor.record_change("issuer_pinned", server=server, issuer=issuer)
            return pinned or issuer
