"""The tokens with which callers come in over TCP."""

import contextlib
import secrets
import time

from boxd.errors import ConflictError, DiskFullError, NotFoundError, UnauthorizedError, no_such_agent
from boxd.registry.changes import Changes, TokenEnded
from boxd.store import Store, Token, TokenScope
from boxd.tasks import uncancellable
from boxd.telemetry.monitor import Monitor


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

    def all(self) -> list[Token]:
        """The tokens, in the order of their names."""
        return sorted(self._store.snapshot.tokens.values(), key=lambda token: token.name)

    def find(self, secret: str) -> Token | None:
        """The token that a caller has shown, if it is valid."""
        return self._store.snapshot.token_for(secret)

    async def create(self, name: str, scope: TokenScope, agent: str | None = None) -> str:
        """Make a token, and give its secret."""
        secret = f"boxd_{secrets.token_urlsafe(32)}"
        async with self._changes.edit_lock:
            # A token of an agent that has just been removed would open a later agent of the same name.
            if agent is not None and agent not in self._store.snapshot.agents:
                raise no_such_agent(agent)
            if self._exists(name):
                raise ConflictError(
                    f"There is already a token named {name!r}.", f"Choose another name, or run `boxd token rm {name}`."
                )
            await self._commit_creation(Token(name, scope, time.time(), agent), secret)
        return secret

    async def revoke(self, name: str) -> None:
        """Remove a token, and end all that it has open."""
        async with self._changes.edit_lock:
            if not self._exists(name):
                raise NotFoundError(f"There is no token named {name!r}.", "`boxd token ls` lists them.")
            await self._commit_revocation(name)

    async def revoke_all_of(self, agent: str) -> None:
        """Revoke the tokens of an agent that is about to be removed. The caller holds the edit lock."""
        for token in self.all():
            if token.agent == agent:
                # The token is refused and its connections are closed even so. Removing the agent removes it for good.
                with contextlib.suppress(DiskFullError):
                    await self._commit_revocation(token.name)

    @uncancellable
    async def _commit_creation(self, token: Token, secret: str) -> None:
        await self._store.add_token(token, secret)
        self._monitor.record_change("token_created", token=token.name, scope=token.scope, agent=token.agent)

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

    def _exists(self, name: str) -> bool:
        return any(token.name == name for token in self._store.snapshot.tokens.values())
