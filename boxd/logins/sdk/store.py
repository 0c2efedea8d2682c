"""Gives the SDK a place for what it keeps about one login."""

import secrets
from dataclasses import replace

from mcp.client.oauth import InMemoryOAuthStore, OAuthError, StoredTokens, StoreKey

from boxd.logins.keeper import LoginKeeper
from boxd.logins.pending import PendingLogin
from boxd.logins.sdk.failures import LONG_OUTAGE
from boxd.model.oauth import MAX_SCOPES, is_scope
from boxd.store.logins import LoginKey, StoredLogin

_TOKENS = "tokens"
_AUTHORIZATION = "pending_authorization"


class LoginStore:
    """An `OAuthStore` for one login. Its tokens are in the database, and all else is in memory."""

    def __init__(
        self, key: LoginKey, keeper: LoginKeeper, cache: InMemoryOAuthStore, pending: PendingLogin | None
    ) -> None:
        self._key = key
        self._keeper = keeper
        self._cache = cache
        self._pending = pending
        # This goes when the pending login does, so the bounds on those hold for it too.
        self._authorizations = InMemoryOAuthStore()

    async def get(self, key: StoreKey, /) -> str | None:
        if key.kind != _TOKENS:
            return await self._memory_for(key).get(key)
        login = self._keeper.tables.get(self._key)
        return login.tokens if login else None

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        if key.kind != _TOKENS:
            return await self._memory_for(key).compare_and_set(key, expected, value, ttl)
        async with self._keeper.lock:
            login = self._keeper.tables.get(self._key)
            if expected != (login.tokens if login else None):
                return False
            if value is None:
                self._keeper.remove(self._key.server, self._key.agent)
            else:
                await self._write(login, value)
        return True

    async def _write(self, previous: StoredLogin | None, value: str) -> None:
        stored = StoredTokens.model_validate_json(value)
        scopes = tuple(filter(is_scope, stored.tokens.scopes))[:MAX_SCOPES] if stored.tokens else ()
        usable_until = _usable_until(stored)

        # The client of a pending login refreshes nothing, so any other tokens that it writes are a new login.
        had_tokens = StoredTokens.model_validate_json(previous.tokens).tokens if previous else None
        if previous and (self._pending is None or stored.tokens == had_tokens):
            refreshed = replace(previous, tokens=value, scopes=scopes, usable_until=usable_until)
            await self._keeper.tables.put(self._key, refreshed)
        elif self._pending and not self._pending.has_ended:
            await self._keeper.add(self._key, StoredLogin(secrets.token_hex(16), value, scopes, (), usable_until))
        else:
            raise OAuthError("The login was ended meanwhile")

    def _memory_for(self, key: StoreKey) -> InMemoryOAuthStore:
        return self._authorizations if key.kind == _AUTHORIZATION else self._cache


def _usable_until(stored: StoredTokens) -> float | None:
    failure = stored.failure
    was_refused = failure and failure.kind == "authorization_required" and failure.reason != LONG_OUTAGE
    if stored.tokens is None or was_refused:
        return 0
    return None if stored.tokens.refresh_token else stored.tokens.expires_at
