"""The SDK's OAuth client, set up for one remote server and one agent."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import httpx2
from mcp.client.oauth import (
    Challenge,
    Discovery,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    RegisteredClient,
    ServerSettings,
    StepContext,
    UserAuth,
    client_credentials,
)

from boxd.errors import BoxdError, ConflictError, RemoteFailedError
from boxd.logins.keeper import LoginKeeper
from boxd.logins.pending import PendingLogin
from boxd.logins.sdk.assertions import AssertionSigner
from boxd.logins.sdk.failures import reworded
from boxd.logins.sdk.network import GuardedTransport
from boxd.logins.sdk.steps import LoginSteps
from boxd.logins.sdk.store import LoginStore
from boxd.logins.target import LoginTarget
from boxd.model.keys import shown_url
from boxd.model.oauth import is_scope
from boxd.tasks import in_thread

_CLIENT_NAME = "boxd"
# The SDK ties a login to a browser's session. Here each login has a store of its own, which does the same.
_SESSION_ID = "boxd"
_MAX_SCOPES_NAMED = 10


class AuthorizationAddress(NamedTuple):
    """Where a person logs in, and the `state` that they come back with."""

    url: str
    state: str


class OAuthClient:
    """Gets, refreshes and revokes the tokens of one login. Its methods raise only boxd's own errors."""

    def __init__(
        self,
        target: LoginTarget,
        transport: GuardedTransport,
        keeper: LoginKeeper,
        cache: InMemoryOAuthStore,
        pending: PendingLogin | None,
    ) -> None:
        self._target = target
        self._options = target.options
        self._keeper = keeper
        self._store = cache if self._options.needs_no_person else LoginStore(target.key, keeper, cache, pending)
        self._transport = transport
        self._steps = LoginSteps(target, self._http_client)
        self._auth: UserAuth | None = None
        self._is_protected = target.plan.oauth is not None

    # Requests to the server.

    async def access_token(self) -> str:
        with self._rewording():
            return await (await self._get_auth()).get_access_token()

    def challenge_in(self, response: httpx2.Response) -> Challenge | None:
        return Challenge.from_response(response, self._target.plan.url)

    async def replace_token(self, sent: str | None, challenge: Challenge, *, is_last_try: bool) -> str:
        """Give another token than the one that the server has refused, or raise why there is none."""
        if challenge.insufficient_scope:
            await self._keeper.note_wanted_scopes(self._target.key, challenge.scopes)
        else:
            self._keeper.note_challenge(self._target.key, challenge.params)
        if is_last_try:
            raise self._refusal(challenge)

        with self._rewording():
            try:
                return await (await self._get_auth()).get_access_token(rejected_token=sent, challenge=challenge)
            except OAuthError as error:
                if error.error_code == "insufficient_scope" or error.reason in ("insufficient_scope", "token_rejected"):
                    raise self._refusal(challenge) from None
                raise

    async def is_protected(self, challenge: Challenge) -> bool:
        """Tell whether a server that has refused a request without a token has OAuth. It may only want a key."""
        if not self._is_protected:
            self._is_protected = bool(challenge.resource_metadata_url) or await self._publishes_metadata(challenge)
        return self._is_protected

    def first_login_required(self, challenge: Challenge) -> BoxdError:
        """Note how the server has asked for a login, and return the error that says so."""
        self._keeper.note_challenge(self._target.key, challenge.params)
        return self._target.login_required("needs a login")

    # Logging in and out.

    async def start(self, redirect_uri: str, scopes: Sequence[str]) -> AuthorizationAddress:
        login = self._keeper.tables.get(self._target.key)
        with self._rewording():
            self._auth = await self._make_auth(redirect_uri)
            request = await self._auth.start_authorization(
                self._last_challenge(),
                session_id=_SESSION_ID,
                additional_scopes=[*(login.wanted_scopes if login else ()), *scopes],
            )
        self._refuse_to_show_a_key(request.url)
        return AuthorizationAddress(request.url, request.state)

    async def finish(self, callback_url: str) -> None:
        assert self._auth, "The login was not started."
        with self._rewording():
            await self._auth.finish_authorization(callback_url, session_id=_SESSION_ID)

    async def delete_and_revoke(self) -> bool:
        """Delete the tokens once no refresh is under way, and tell whether their issuer has revoked them."""
        with self._rewording():
            return await (await self._get_auth()).delete_tokens()

    # Setting the SDK up.

    async def _get_auth(self) -> UserAuth:
        if self._auth is None:
            auth = await self._make_auth(None)
            # Another request may have made one meanwhile.
            self._auth = self._auth or auth
        return self._auth

    async def _make_auth(self, redirect_uri: str | None) -> UserAuth:
        options = self._options
        sign = None
        if options.private_key:
            client_id = options.client_id or options.client_metadata_url or ""
            sign = (await in_thread(AssertionSigner, client_id, options.private_key)).sign

        client = None
        if options.client_id:
            client = RegisteredClient(
                issuer=await self._issuer_of(options.client_id),
                client_id=options.client_id,
                client_secret=options.client_secret,
                assertion_provider=sign,
            )
        settings = ServerSettings(
            client=client,
            issuer=options.issuer,
            scopes=options.scopes,
            redirect_uri=redirect_uri,
            allow_fixed_redirect_uri=True,
        )
        if options.needs_no_person:
            settings = replace(settings, grant=client_credentials, scopes=options.scopes or [])

        app = OAuthApp(
            _CLIENT_NAME,
            store=self._store,
            client_metadata_url=options.client_metadata_url,
            assertion_provider=None if client else sign,
            server_settings={self._target.plan.url: settings},
            steps=self._steps,
            http_client_factory=self._http_client,
        )
        return app.auth(self._target.plan.url, user_id=self._owner())

    def _owner(self) -> str:
        """Say whose tokens these are. Client credentials are the spec's, so all agents share their tokens."""
        name = self._target.lasting_name
        if self._options.needs_no_person:
            return hashlib.sha256(json.dumps([name, self._options.key_values()]).encode()).hexdigest()
        return json.dumps([name, self._target.server.agent])

    async def _issuer_of(self, client_id: str) -> str:
        """A server could otherwise name another authorization server one day, which would be sent the secret."""
        server = self._target.lasting_name
        issuer = self._options.issuer or self._keeper.tables.issuer(server, client_id)
        if issuer:
            return issuer
        found = (await self._discover(self._last_challenge())).authorization_server.issuer
        return await self._keeper.pin_issuer(server, client_id, found)

    async def _publishes_metadata(self, challenge: Challenge) -> bool:
        try:
            server = (await self._discover(challenge)).authorization_server
        except OAuthError:
            return False
        # Without any metadata, the SDK guesses endpoints at the server's own host. Real metadata has more fields.
        is_elsewhere = httpx2.URL(server.issuer).netloc != httpx2.URL(self._target.plan.url).netloc
        return is_elsewhere or bool(server.model_extra)

    async def _discover(self, challenge: Challenge | None) -> Discovery:
        url = self._target.plan.url
        context = StepContext(server_url=url, challenge=challenge, http_client_factory=self._http_client)
        return await self._steps.discover(context)

    def _last_challenge(self) -> Challenge | None:
        params = self._keeper.challenge(self._target.key)
        return None if params is None else Challenge(server_url=self._target.plan.url, params=dict(params))

    def _http_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=self._transport, trust_env=False)

    # Errors.

    @contextlib.contextmanager
    def _rewording(self) -> Iterator[None]:
        try:
            yield
        except OAuthError as error:
            raise reworded(error, self._target) from None

    def _refusal(self, challenge: Challenge) -> BoxdError:
        """Return the error for a token that no refresh can make good enough."""
        what_it_does = "has refused a token that was just issued"
        if challenge.insufficient_scope:
            scopes = " ".join([scope for scope in challenge.scopes if is_scope(scope)][:_MAX_SCOPES_NAMED])
            what_it_does = f"needs more scopes for this ({scopes or 'it names none'})"
        if self._options.needs_no_person:
            return RemoteFailedError(f"{self._target.plan.host} {what_it_does}.", "Check oauth.scopes and the client.")
        return self._target.login_required(what_it_does)

    def _refuse_to_show_a_key(self, address: str) -> None:
        """The address names the resource, which may be the server's whole URL. A tenant's user gets to see it."""
        url = urlsplit(self._target.plan.url)
        shown = urlsplit(shown_url(self._target.server.spec.url or ""))
        resource = urlsplit(httpx2.URL(address).params.get("resource", ""))
        shows_the_path = url.path != shown.path and unquote(resource.path).rstrip("/") == unquote(url.path).rstrip("/")
        shows_the_query = url.query != shown.query and bool(resource.query)
        if self._target.server.agent and (shows_the_path or shows_the_query):
            raise ConflictError(
                "The server's url has a key, which the address of an agent's login would show.",
                "Move that key into a header.",
            )
