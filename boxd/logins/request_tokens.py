"""Gives one connection to a remote server the token for each of its requests."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from boxd.logins.clients import OAuthClients
from boxd.logins.target import LoginTarget
from boxd.store.logins import LoginTables

if TYPE_CHECKING:
    import httpx2

    from boxd.logins.sdk import OAuthClient


class RequestTokens:
    """The access tokens of one connection. For a server that never asks for a login, it loads and asks nothing.

    Its methods raise LoginRequiredError if a person is needed, and another BoxdError if no token can be had now.
    `mask` is given each token before it is used, so that it can be kept out of logs and errors.
    """

    def __init__(
        self, target: LoginTarget, tables: LoginTables, clients: OAuthClients, mask: Callable[[str], None]
    ) -> None:
        self._target = target
        self._tables = tables
        self._clients = clients
        self._mask = mask
        self._client: OAuthClient | None = None

    async def current(self) -> str | None:
        """Give the token to send, refreshed if it is about to expire. None if there is no login."""
        if not self._has_a_login():
            return None
        token = await (await self._get_client()).access_token()
        self._mask(token)
        return token

    async def after_refusal(self, response: "httpx2.Response", sent: str | None, *, is_last_try: bool) -> str | None:
        """Give the token with which to repeat a request that has got 401 or 403. None if that is not about OAuth."""
        client = await self._get_client()
        challenge = client.challenge_in(response)
        if challenge is None:
            return None
        if not self._has_a_login():
            if sent or await client.is_protected(challenge):
                raise client.first_login_required(challenge)
            return None

        token = await client.replace_token(sent, challenge, is_last_try=is_last_try)
        self._mask(token)
        return token

    def _has_a_login(self) -> bool:
        return self._target.options.needs_no_person or self._tables.get(self._target.key) is not None

    async def _get_client(self) -> "OAuthClient":
        if self._client is None:
            client = await self._clients.make(self._target)
            # Another request may have got one meanwhile.
            self._client = self._client or client
        return self._client
