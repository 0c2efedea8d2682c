"""The logins that have been started, and wait for a person. They are only in memory."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from boxd.errors import BoxdError, LoginFailedError, RateLimitedError
from boxd.store.logins import LoginKey

if TYPE_CHECKING:
    from boxd.logins.sdk import OAuthClient

# How long a person has for a login. Its outcome can be asked for until then.
LIFETIME_SEC = 15 * 60
# One more ends that agent's oldest, so that no tenant can take another's room.
MAX_PENDING_FOR_AN_AGENT = 32
# Each start may register a client with the provider, who would shut out all of the daemon's users for one's flood.
MAX_STARTS_A_MINUTE = 10
_MINUTE_SEC = 60

START_AGAIN = "Start the login again."


class PendingLogin:
    """One attempt to log in, from its start until a while after it has ended."""

    def __init__(self, key: LoginKey) -> None:
        # Nobody can guess it.
        self.id = secrets.token_urlsafe(32)
        self.server = key.server
        self.agent = key.agent
        # In seconds since 1970.
        self.expires_at = time.time() + LIFETIME_SEC

        # These are set once the authorization server is known. The person opens `url`, and comes back to
        # `redirect_uri` with `state` in the query.
        self.url = ""
        self.redirect_uri = ""
        self.state = ""
        self.client: OAuthClient | None = None

        # The task that exchanges the callback's code for tokens.
        self.exchange: asyncio.Task[None] | None = None
        # Why it has failed, if it has.
        self.error: BoxdError | None = None
        self._has_ended = asyncio.Event()

    @property
    def has_ended(self) -> bool:
        return self._has_ended.is_set()

    def end(self, error: BoxdError | None) -> None:
        """Only the first outcome counts."""
        if not self.has_ended:
            self.error = error
            self.client = None
            self._has_ended.set()

    async def wait(self) -> None:
        """Return once it has succeeded, or raise why it has not."""
        await self._has_ended.wait()
        if self.error:
            raise self.error.with_traceback(None)


class PendingLogins:
    """The table of pending logins, which is bounded in size and in time."""

    def __init__(self) -> None:
        # The oldest comes first.
        self._by_id: dict[str, PendingLogin] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    @property
    def any_waits(self) -> bool:
        return any(not login.has_ended for login in self._by_id.values())

    def add(self, key: LoginKey) -> PendingLogin:
        agents_own = [login for login in self._by_id.values() if login.agent == key.agent]
        if len(agents_own) >= MAX_PENDING_FOR_AN_AGENT:
            oldest = next((login for login in agents_own if login.has_ended), agents_own[0])
            self.remove(oldest, f"{MAX_PENDING_FOR_AN_AGENT} later logins have been started.")

        login = PendingLogin(key)
        self._by_id[login.id] = login
        too_late = f"The login was not finished within {LIFETIME_SEC // 60} minutes."
        self._timers[login.id] = asyncio.get_running_loop().call_later(LIFETIME_SEC, self.remove, login, too_late)
        return login

    def by_id(self, login_id: str) -> PendingLogin | None:
        return self._by_id.get(login_id)

    def by_state(self, state: str) -> PendingLogin | None:
        for login in self._by_id.values():
            if login.state and secrets.compare_digest(login.state.encode(), state.encode(errors="replace")):
                return login
        return None

    def remove(self, login: PendingLogin, reason: str) -> None:
        """Forget a login. If it has not ended, it fails for that reason."""
        login.end(LoginFailedError(reason, START_AGAIN))
        if self._by_id.pop(login.id, None):
            self._timers.pop(login.id).cancel()

    def remove_where(self, is_void: Callable[[PendingLogin], bool], reason: str) -> None:
        for login in list(filter(is_void, self._by_id.values())):
            self.remove(login, reason)


class StartRates:
    """How many logins each agent has started by itself in the last minute, however they have ended."""

    def __init__(self) -> None:
        self._starts: Counter[str] = Counter()

    def count(self, agent: str) -> None:
        """Count one more start, or raise RateLimitedError."""
        if self._starts[agent] >= MAX_STARTS_A_MINUTE:
            message = f"The agent {agent!r} has started {MAX_STARTS_A_MINUTE} logins within a minute."
            error = RateLimitedError(message, "Finish one of those, or wait a minute.")
            error.retry_after_sec = _MINUTE_SEC
            raise error
        self._starts[agent] += 1
        asyncio.get_running_loop().call_later(_MINUTE_SEC, self._forget_one, agent)

    def _forget_one(self, agent: str) -> None:
        self._starts[agent] -= 1
        if not self._starts[agent]:
            del self._starts[agent]
