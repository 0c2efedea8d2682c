"""The tokens with which callers come in over TCP."""

import asyncio
import contextlib
import math
import secrets
import time

from boxd.errors import BoxdError, ConflictError, DiskFullError, NotFoundError, UnauthorizedError, no_such_agent
from boxd.registry.changes import Changes, TokenEnded
from boxd.store import Store, Token, TokenScope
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


class Tokens:
    """The stored tokens. Only a digest of each one's secret is kept."""

    def __init__(self, store: Store, changes: Changes, monitor: Monitor) -> None:
        self._store = store
        self._changes = changes
        self._monitor = monitor
        # The expired tokens whose connections have been closed. One that expired before the daemon started has none.
        self._ended = set(filter(has_expired, store.snapshot.tokens.values()))
        # By the wall clock, when the next token expires, and when the next expired one is to be removed.
        self._next_expiry = 0.0
        self._next_removal = 0.0
        self._expires_sooner = Wakeup()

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
            if time.time() >= min(self._next_expiry, self._next_removal):
                await self._look_at_all()

            seconds = None
            if self._next_expiry < math.inf:
                seconds = min(self._next_expiry - time.time(), _LOOK_SEC)
            elif self._next_removal < math.inf:
                seconds = _LOOK_FOR_REMOVALS_SEC
            await is_done_within(seconds, self._expires_sooner.wait())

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
        if token.expires_at is not None and token.expires_at < self._next_expiry:
            self._next_expiry = token.expires_at
            self._expires_sooner.notify()

    @uncancellable
    async def _commit_revocation(self, name: str) -> None:
        try:
            await self._store.remove_token(name)
        except DiskFullError as error:
            error.advice = f"The token is refused, but only until the daemon restarts. {error.advice}"
            raise
        finally:
            effects = self._changes.publish(TokenEnded(name))
        self._monitor.record_change("token_revoked", token=name, connections=effects.count)

    async def _look_at_all(self) -> None:
        """End the tokens that have expired, remove those that did so long ago, and note when more will be due."""
        now = time.time()
        due = {}
        self._next_expiry = math.inf
        for digest, token in self._store.snapshot.tokens.items():
            if token.expires_at is None:
                continue
            if token.expires_at <= now:
                due[digest] = token
            elif token.expires_at < self._next_expiry:
                self._next_expiry = token.expires_at
        self._ended.intersection_update(due.values())

        for digest, token in due.items():
            # While others have had their turn, the token may have been revoked, and its name given to a new one.
            if token not in self._ended and digest in self._store.snapshot.tokens:
                self._end(token)
                await asyncio.sleep(0)

        self._next_removal = math.inf
        removals = 0
        for digest, token in due.items():
            remove_at = (token.expires_at or now) + _KEPT_SEC
            # Each removal waits for the disk, and no other token could be ended meanwhile.
            if remove_at > now or (removals and self._next_expiry <= time.time()):
                self._next_removal = min(self._next_removal, remove_at)
                continue
            removals += 1
            async with self._changes.edit_lock:
                if digest in self._store.snapshot.tokens:
                    # It is refused whether or not the disk takes this, and the next look tries again.
                    with contextlib.suppress(BoxdError, OSError):
                        await self._remove_expired(token)

    def _end(self, token: Token) -> None:
        self._ended.add(token)
        effects = self._changes.publish(TokenEnded(token.name))
        self._monitor.record_change("token_expired", token=token.name, agent=token.agent, connections=effects.count)

    @uncancellable
    async def _remove_expired(self, token: Token) -> None:
        if token not in self._ended:
            self._end(token)
        await self._store.remove_token(token.name)

    def _named(self, name: str) -> Token | None:
        return next((token for token in self._store.snapshot.tokens.values() if token.name == name), None)
