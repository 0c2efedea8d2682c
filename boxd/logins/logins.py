"""Starts, finishes, describes and ends the logins to remote servers."""

import contextlib
import shlex
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import parse_qs

from boxd.errors import (
    BoxdError,
    ConflictError,
    DiskFullError,
    InvalidRequestError,
    NotFoundError,
    ShuttingDownError,
    as_boxd_error,
)
from boxd.logins.certificates import TrustedCertificates
from boxd.logins.clients import OAuthClients
from boxd.logins.keeper import LoginKeeper
from boxd.logins.pending import START_AGAIN, PendingLogin, PendingLogins, StartRates
from boxd.logins.request_tokens import RequestTokens
from boxd.logins.target import LoginTarget, has_own_authorization, login_key
from boxd.model.config import Config
from boxd.model.oauth import MAX_SCOPES, check_redirect_uri, is_scope
from boxd.policy.plan import RemotePlan
from boxd.policy.remote import filled_url, make_remote_plan
from boxd.registry.changes import Effects
from boxd.registry.references import Server
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.store.logins import StoredLogin
from boxd.tasks import Tasks, uncancellable

LoginState = Literal["signed_in", "expired", "signed_out", "client_credentials", "none"]


@dataclass(frozen=True)
class LoginStatus:
    """What is known of one login without asking any server.

    The state is `none` for a server that takes no login, or is not known to want one.
    """

    server: str
    agent: str | None
    state: LoginState
    # The scopes that were granted, and those that the server has asked for since.
    scopes: tuple[str, ...] = ()
    wanted_scopes: tuple[str, ...] = ()


@dataclass(frozen=True)
class LogoutResult:
    """What came of a logout."""

    was_signed_in: bool
    # Whether the authorization server has confirmed that the tokens are revoked. boxd has deleted them in any case.
    was_revoked: bool


class Logins:
    """The logins to remote servers. Each belongs to one server, at one URL, and to one agent or to none.

    `name` is a saved server's name, or an unsaved one's label. The routes check who may act for `agent`.
    """

    def __init__(self, config: Callable[[], Config], servers: Servers, secrets: Secrets, keeper: LoginKeeper) -> None:
        self._config = config
        self._servers = servers
        self._secrets = secrets
        self._keeper = keeper
        self._tables = keeper.tables
        self.certificates = TrustedCertificates()
        self._clients = OAuthClients(config, keeper, self.certificates)
        self._pending = PendingLogins()
        self._start_rates = StartRates()
        self._tasks = Tasks()

    @property
    def is_busy(self) -> bool:
        """Whether a person may be logging in now."""
        return self._pending.any_waits

    def tokens_for(self, server: Server, plan: RemotePlan, mask: Callable[[str], None]) -> RequestTokens | None:
        """Return the source of one connection's tokens, unless the server has an Authorization header of its own."""
        if has_own_authorization(server.spec):
            return None
        return RequestTokens(LoginTarget(server, plan), self._tables, self._clients, mask)

    async def start(
        self,
        name: str,
        agent: str | None,
        redirect_uri: str | None = None,
        scopes: Sequence[str] = (),
        *,
        is_by_the_agent: bool = False,
    ) -> PendingLogin:
        """Begin a login. Send the person to its `url`, and give `finish` the address that they come back to.

        Without `redirect_uri` the spec's counts. Its path should have `{issuer_hash}`, which the result has filled in.
        `scopes` are asked for beside those of the spec, of the server and of the present login.
        An agent that asks with its own token can start only so many a minute.
        """
        target = self._target(self._servers.resolve(name, agent))
        _check_that_a_person_can_log_in(target)
        redirect_uri = _checked_redirect_uri(redirect_uri or target.options.redirect_uri)
        if len(scopes) > MAX_SCOPES or not all(map(is_scope, scopes)):
            raise InvalidRequestError(f"scopes: there may be {MAX_SCOPES}, each one word.", "Give them one by one.")
        if agent and is_by_the_agent:
            self._start_rates.count(agent)

        # It is in the table from now on, so that an edit of the server meanwhile ends it.
        login = self._pending.add(target.key)
        try:
            client = await self._clients.make(target, login)
            login.url, login.state = await client.start(redirect_uri, scopes)
            if login.error:
                raise login.error
        except BaseException:
            self._pending.remove(login, "The login could not be started.")
            raise
        login.client = client
        login.redirect_uri = _parameter(login.url, "redirect_uri")
        return login

    def find(self, login_id: str) -> PendingLogin:
        """Return a login that was started. It is known until it expires, even if it has ended."""
        return _require_known(self._pending.by_id(login_id))

    def find_by_callback(self, callback_url: str) -> PendingLogin:
        """Return the login that a browser has come back from, by the `state` in the address."""
        return _require_known(self._pending.by_state(_parameter(callback_url, "state")))

    async def finish(self, login: PendingLogin, callback_url: str) -> LoginStatus:
        """Get the tokens for the address that the browser was sent to. A second call gives the first one's outcome.

        An address that is not this login's is refused, and the login goes on waiting.
        """
        if self._pending.by_state(_parameter(callback_url, "state")) is not login and not login.has_ended:
            raise InvalidRequestError(
                "That address is not the answer to this login.", "Give the whole address that the browser was sent to."
            )
        if login.exchange is None and not login.has_ended:
            # A code works only once, so the exchange goes on if the caller hangs up.
            login.exchange = self._tasks.spawn_cleanup(_exchange_code(login, callback_url))
        return await self.wait(login)

    async def wait(self, login: PendingLogin) -> LoginStatus:
        """Return once someone has finished the login. Raises if it fails or expires."""
        await login.wait()
        return self.status(login.server, login.agent)

    def cancel(self, login: PendingLogin) -> None:
        self._pending.remove(login, "The login was cancelled.")

    def cancel_for(self, servers: Collection[str], agents: Collection[str]) -> None:
        """End the pending logins of these servers and of these agents, which have been edited or removed."""
        reason = "Its server or its agent was changed during the login."
        self._pending.remove_where(lambda login: login.server in servers or login.agent in agents, reason)

    def status(self, name: str, agent: str | None) -> LoginStatus:
        server = self._servers.resolve(name, agent)
        spec = server.spec
        if not spec.url or has_own_authorization(spec):
            return LoginStatus(name, agent, "none")
        if spec.oauth and spec.oauth.needs_no_person:
            return LoginStatus(name, agent, "client_credentials")

        # If a secret is missing, the URL is not known, and no login can be used.
        with contextlib.suppress(BoxdError):
            key = login_key(server, filled_url(spec.url, self._secrets.values_for(spec)))
            login = self._tables.get(key)
            if login:
                state: LoginState = "signed_in" if self._is_usable(login, server) else "expired"
                return LoginStatus(name, agent, state, login.scopes, login.wanted_scopes)
            if self._keeper.challenge(key) is not None:
                return LoginStatus(name, agent, "signed_out")
        takes_logins = spec.oauth or self._tables.has_any(server.label)
        return LoginStatus(name, agent, "signed_out" if takes_logins else "none")

    def stored(self, only_agent: str | None) -> Iterator[LoginStatus]:
        """Describe each login to a saved server, or only those of one agent."""
        for name, agent in sorted(self._tables.owners(), key=lambda owner: (owner[0], owner[1] or "")):
            if only_agent in (None, agent) and not self._servers.is_unsaved(name):
                # An agent keeps its login to a server that it no longer has.
                with contextlib.suppress(BoxdError):
                    yield self.status(name, agent)

    @uncancellable
    async def logout(self, name: str, agent: str | None) -> LogoutResult:
        """Delete a login, and have its tokens revoked. The processes that have used it are gone on return."""
        if not self._tables.ids_of(name, agent):
            # This raises for a server that is unknown. One that the agent has lost can still be logged out of.
            name = self._servers.resolve(name, agent).label
        # Under the lock, a login that is being finished is either stored already or never will be.
        async with self._keeper.lock:
            reason = "The server was logged out of during the login."
            self._pending.remove_where(lambda login: login.server == name and login.agent == agent, reason)
        ending = self._tables.ids_of(name, agent)
        if not ending:
            return LogoutResult(was_signed_in=False, was_revoked=False)

        was_revoked = False
        # The login goes even if the policy now refuses the server, or a secret is missing.
        with contextlib.suppress(BoxdError):
            client = await self._clients.make(self._target(self._servers.resolve(name, agent)))
            was_revoked = await client.delete_and_revoke()
        async with self._keeper.lock:
            # The provider may have been slow to answer, and the user has logged in again meanwhile.
            has_a_later_login = bool(self._tables.ids_of(name, agent) - ending)
            effects = Effects() if has_a_later_login else self._keeper.remove(name, agent)
        await effects.wait()
        try:
            await self._tables.flush()
        except DiskFullError as error:
            error.advice = f"The login is not used any more, but may be back after a restart. {error.advice}"
            raise
        return LogoutResult(was_signed_in=True, was_revoked=was_revoked)

    async def close(self) -> None:
        """Let the exchanges that are under way store their tokens, and end the other pending logins."""
        await self._tasks.close()
        self._pending.remove_where(lambda login: True, ShuttingDownError().message)

    def _is_usable(self, login: StoredLogin, server: Server) -> bool:
        """Tokens are not used once the spec has been edited to lead to another authorization server than theirs."""
        if login.usable_until is not None and login.usable_until <= time.time():
            return False
        oauth = server.spec.oauth
        if oauth is None:
            return True
        issuer = oauth.issuer or (oauth.client_id and self._tables.issuer(server.label, oauth.client_id))
        return not issuer or issuer.removesuffix("/") == (login.issuer or "").removesuffix("/")

    def _target(self, server: Server) -> LoginTarget:
        if not server.spec.url:
            command = shlex.join(["boxd", "test", server.label])
            raise ConflictError(
                f"{server.label} is a local server, and boxd logs in only to remote ones.",
                f"If it logs in by itself, `{command}` shows the address.",
            )
        plan = make_remote_plan(server.label, server.spec, self._config(), self._secrets.values_for(server.spec))
        return LoginTarget(server, plan)


async def _exchange_code(login: PendingLogin, callback_url: str) -> None:
    if login.client is None:  # It has been cancelled meanwhile.
        return
    try:
        await login.client.finish(callback_url)
    except Exception as error:
        login.end(as_boxd_error(error))
        raise
    login.end(None)


def _check_that_a_person_can_log_in(target: LoginTarget) -> None:
    label = target.server.label
    if not target.has_a_name:
        raise ConflictError("A login needs a server that has a name.", "Save it with `boxd add NAME`.")
    if has_own_authorization(target.server.spec):
        raise ConflictError(
            f"{label} has an Authorization header, which is sent in the place of a login.",
            "To log in instead, remove that header from the server, or from the agent that has it.",
        )
    if target.options.needs_no_person:
        raise ConflictError(f"{label} has client credentials, so it needs no login.", "Use it as it is.")


def _checked_redirect_uri(redirect_uri: str | None) -> str:
    advice = "Give the address that the browser is to come back to."
    if redirect_uri is None:
        raise InvalidRequestError("redirect_uri: there is none, and the server's spec has none either.", advice)
    try:
        return check_redirect_uri(redirect_uri)
    except ValueError as error:
        raise InvalidRequestError(f"redirect_uri: {error}.", advice) from None


def _parameter(url: str, name: str) -> str:
    """Return a parameter of an address's query, or an empty text."""
    query = url.partition("?")[2].partition("#")[0]
    return parse_qs(query).get(name, [""])[-1]


def _require_known(login: PendingLogin | None) -> PendingLogin:
    if login is None:
        raise NotFoundError("There is no such login. It may have expired, or the daemon has restarted.", START_AGAIN)
    return login
