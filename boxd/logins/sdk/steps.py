"""The steps of a login that boxd takes in another way than the SDK."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

import httpx2
from mcp.client.oauth import Discovery, OAuthError, OAuthSteps, RegisteredClient, StepContext

from boxd.errors import InvalidRequestError
from boxd.logins.sdk.failures import OTHER_ADDRESS
from boxd.logins.target import LoginTarget
from boxd.model.keys import shown_url
from boxd.model.oauth import ISSUER_HASH

_METADATA_TIMEOUT_SEC = 10
_MAX_METADATA_BYTES = 64 * 1024


class LoginSteps(OAuthSteps):
    """The SDK's steps, with a new registration for each login, a guard against mix-ups, and a clearer error."""

    def __init__(self, target: LoginTarget, http_client: Callable[[], httpx2.AsyncClient]) -> None:
        self._target = target
        self._http_client = http_client

    async def discover(self, ctx: StepContext, /) -> Discovery:
        asked: list[httpx2.URL] = []

        async def note(request: httpx2.Request) -> None:
            asked.append(request.url)

        def noting_client() -> httpx2.AsyncClient:
            client = self._http_client()
            client.event_hooks = {"request": [note]}
            return client

        try:
            return await super().discover(replace(ctx, http_client_factory=noting_client))
        except OAuthError as error:
            if error.reason != "resource_mismatch":
                raise
        # The SDK does not say which address it found. That is in the document that it has read last.
        address = await self._resource_in(asked[-1])
        named = f", {address!a:.200}" if address else ""
        raise OAuthError(f"Its OAuth metadata is that of another address{named}", reason=OTHER_ADDRESS)

    async def get_client(self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /) -> RegisteredClient:
        self._refuse_a_mix_up(ctx, discovery)
        # A provider that has forgotten a client tells only the browser, and the login would wait in vain.
        return await super().get_client(replace(ctx, reusable_client=None), discovery, scopes)

    def _refuse_a_mix_up(self, ctx: StepContext, discovery: Discovery) -> None:
        """Raise if the answer would not show which authorization server it is from (RFC 9700, section 4.4)."""
        options = self._target.options
        operator_has_chosen = options.client_id or options.client_metadata_url or options.redirect_uri or options.issuer
        names_itself = discovery.authorization_server.authorization_response_iss_parameter_supported
        if not (operator_has_chosen or names_itself or ISSUER_HASH in (ctx.settings.redirect_uri or "")):
            raise InvalidRequestError(
                "redirect_uri: this authorization server does not name itself in its answers, so it needs its own.",
                f"Put {ISSUER_HASH} in the path. If you trust the server, you can set its oauth.redirect_uri instead.",
            )

    async def _resource_in(self, metadata_url: httpx2.URL) -> str:
        """Return the address that a server's metadata is for, as far as it may be shown. Empty if it cannot be read."""
        try:
            resource = httpx2.URL(json.loads(await self._read_start_of(metadata_url))["resource"])
        except (OAuthError, httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, LookupError, TypeError):
            return ""
        # The server may repeat a key that is in its url.
        has_a_key = shown_url(self._target.server.spec.url or "") != self._target.plan.url
        return f"{resource.scheme}://{resource.netloc.decode()}" if has_a_key else str(resource)

    async def _read_start_of(self, url: httpx2.URL) -> bytes:
        body = b""
        async with (
            asyncio.timeout(_METADATA_TIMEOUT_SEC),
            self._http_client() as client,
            client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
        ):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > _MAX_METADATA_BYTES:
                    break
        return body
