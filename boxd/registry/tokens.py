"""The tokens with which callers come in over TCP."""

import asyncio
import contextlib
import heapq
import secrets
import time
from typing import NamedTuple

from boxd.errors import BoxdError, ConflictError, DiskFullError, NotFoundError, UnauthorizedError, no_such_agent
from boxd.registry.changes import Changes, TokenEnded
from boxd.store import Store, Token, TokenScope
from boxd.store.snapshot import token_digest
from boxd.tasks import Wakeup, is_done_within, uncancellable
from boxd.telemetry.monitor import Monitor

# An expired token is kept for a week, so that its caller is told why it is refused.
_KEPT_SEC = 7 * 24 * 3600
# A timer stands still while a laptop sleeps, so the wall clock is read this often while a token has yet to expire.
_LOOK_SEC = 2
_LOOK_FOR_REMOVALS_SEC = 3600


def has_expired(token: Token) -> bool:
    """Tell whether a token's time is over, by the wall clock, which also runs while a laptop sleeps."""
    return token.expires_at is not None and token.expires_at <= time.time()


def ended_error(token: Token) -> UnauthorizedError:
    """Build the error for a caller whose token has expired, or else has been revoked."""
    message = "The token has expired." if has_expired(token) else "The token was revoked."
    return UnauthorizedError(message, "Ask the daemon's operator for another.")


class _Due(NamedTuple):
    """When something is to be done about a token, by the wall clock, and the digest of that token's secret."""

    at: float
    digest: str


class Tokens:
    """The stored tokens. Only a digest of each one's secret is kept."""

    def __init__(self, store: Store, changes: Changes, monitor: Monitor) -> None:
        self._store = store
        self._changes = changes
        self._monitor = monitor
        # Heaps of the tokens that have yet to be ended, and of those that have been and have yet to be removed.
        self._expiries: list[_Due] = []
        self._removals: list[_Due] = []
        self._expiry_added = Wakeup()
        # The names of the expired tokens that have no connections left.
        self._ended: set[str] = set()

        for digest, token in store.snapshot.tokens.items():
            if token.expires_at is None:
                continue
            if has_expired(token):
                self._ended.add(token.name)
                heapq.heappush(self._removals, _Due(token.expires_at + _KEPT_SEC, digest))
            else:
                heapq.heappush(self._expiries, _Due(token.expires_at, digest))

    def all(self) -> list[Token]:
        """The tokens, in the order of their names."""
        return sorted(self._store.snapshot.tokens.values(), key=lambda token: token.name)

    def find(self, secret: str) -> Token | None:
        """The token that a caller has shown, if it is valid. Raises if it has expired."""
        token = self._store.snapshot.token_for(secret)
        if token and has_expired(token):
            raise ended_error(token)
        return token

    async def create(
        self, name: str, scope: TokenScope, agent: str | None = None, expires_at: float | None = None
    ) -> str:
        """Make a token, and give its secret. It takes the place of an expired one of the same name."""
        secret = f"boxd_{secrets.token_urlsafe(32)}"
        async with self._changes.edit_lock:
            # A token of an agent that has just been removed would open a later agent of the same name.
            if agent is not None and agent not in self._store.snapshot.agents:
                raise no_such_agent(agent)
            previous = self._named(name)
            if (previous and not has_expired(previous)) or self._store.snapshot.is_damaged("token", name):
                raise ConflictError(
                    f"There is already a token named {name!r}.", f"Choose another name, or run `boxd token rm {name}`."
                )
            if previous:
                await self._remove_expired(previous)
            await self._commit_creation(Token(name, scope, time.time(), agent, expires_at), secret)
        return secret

    async def expire_in_background(self) -> None:
        """End each token when its time is over, until this is cancelled."""
        while True:
            now = time.time()
            if self._expiries and self._expiries[0].at <= now:
                self._expire(heapq.heappop(self._expiries))
                # Thousands may expire together.
                await asyncio.sleep(0)
            elif self._removals and self._removals[0].at <= now and not self._changes.edit_lock.locked():
                await self._forget(heapq.heappop(self._removals))
            else:
                await is_done_within(self._seconds_to_wait(now), self._expiry_added.wait())

    async def revoke(self, name: str) -> None:
        """Remove a token, and end all that it has open."""
        async with self._changes.edit_lock:
            if not self._named(name) and not self._store.snapshot.is_damaged("token", name):
                raise NotFoundError(f"There is no token named {name!r}.", "`boxd token ls` lists them.")
            await self._commit_revocation(name)

    async def revoke_all_of(self, agent: str) -> None:
        """Revoke the tokens of an agent that is about to be removed. The caller holds the edit lock."""
        for token in self._store.snapshot.tokens.values():
            if token.agent == agent:
                # The token is refused and its connections are closed even so. Removing the agent removes it for good.
                with contextlib.suppress(DiskFullError):
                    await self._commit_revocation(token.name)

    @uncancellable
    async def _commit_creation(self, token: Token, secret: str) -> None:
        await self._store.add_token(token, secret)
        expires_at = None if token.expires_at is None else int(token.expires_at)
        self._monitor.record_change(
            "token_created", token=token.name, scope=token.scope, agent=token.agent, expires_at=expires_at
        )
        self._ended.discard(token.name)
        if token.expires_at is not None:
            heapq.heappush(self._expiries, _Due(token.expires_at, token_digest(secret)))
            self._expiry_added.notify()

    @uncancellable
    async def _commit_revocation(self, name: str) -> None:
        try:
            await self._store.remove_token(name)
        except DiskFullError as error:
            error.advice = f"The token is refused, but only until the daemon restarts. {error.advice}"
            raise
        finally:
            self._ended.discard(name)
            effects = self._changes.publish(TokenEnded(name))
        self._monitor.record_change("token_revoked", token=name, connections=effects.count)

    def _seconds_to_wait(self, now: float) -> float | None:
        if self._expiries:
            return min(self._expiries[0].at - now, _LOOK_SEC)
        return _LOOK_FOR_REMOVALS_SEC if self._removals else None

    def _expire(self, due: _Due) -> None:
        # It is gone if it has been revoked.
        token = self._store.snapshot.tokens.get(due.digest)
        if token:
            self._end(token)
            heapq.heappush(self._removals, _Due(due.at + _KEPT_SEC, due.digest))

    async def _forget(self, due: _Due) -> None:
        async with self._changes.edit_lock:
            token = self._store.snapshot.tokens.get(due.digest)
            if token:
                # It is refused whether or not the disk takes this, and the next daemon tries again.
                with contextlib.suppress(BoxdError, OSError):
                    await self._remove_expired(token)

    def _end(self, token: Token) -> None:
        if token.name in self._ended:
            return
        self._ended.add(token.name)
        effects = self._changes.publish(TokenEnded(token.name))
        self._monitor.record_change("token_expired", token=token.name, agent=token.agent, connections=effects.count)

    @uncancellable
    async def _remove_expired(self, token: Token) -> None:
        self._end(token)
        await self._store.remove_token(token.name)
        self._ended.discard(token.name)

    def _named(self, name: str) -> Token | None:
        return next((token for token in self._store.snapshot.tokens.values() if token.name == name), None)
