"""The routes that log in to remote servers, and out of them."""

from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, Query, Request, Response

from boxd import login_page
from boxd.api.auth import is_on_unix_socket, presented_token, request_line
from boxd.api.bodies import JsonBody, parse_body
from boxd.api.openapi import Router, describe_body
from boxd.api.paced_reply import PacedJsonReply, object_of_arrays
from boxd.api.parameters import CallerParam, ControlsParam, NameParam, ServicesParam, UsableNameParam
from boxd.api.replies import JsonReply
from boxd.api.schemas.logins import LoginJson, LoginsReply, LogoutReply, PendingLoginJson
from boxd.api.services import Services
from boxd.errors import BoxdError, ForbiddenError
from boxd.logins import LoginStatus, PendingLogin, redirects
from boxd.model.base import Model, Text
from boxd.model.oauth import Scopes
from boxd.registry.agents import Caller
from boxd.tasks import is_done_within

router = Router(prefix="/v1", tags=["logins"])

_MAX_WAIT_SEC = 60
_HTML = {"text/html": {"schema": {"type": "string"}}}


class NewLogin(Model):
    """A request to start a login.

    The browser comes back to `redirect_uri`, or else to that of the spec, or else to the daemon's own page.
    `scopes` are asked for beside the usual ones. Only an admin may add scopes, or use the daemon's page.
    """

    redirect_uri: Text | None = None
    scopes: Scopes | None = None


class LoginCallback(Model):
    """The whole address that the browser was sent to at the end of a login."""

    callback_url: Text


async def _get_owner(request: Request, caller: CallerParam) -> Caller:
    """Return the caller, if it may change the login that it names: an admin any, and an agent's token that agent's."""
    # Any token that is tied to no agent can act as each of them, so `caller.agent` proves nothing.
    token = presented_token(request)
    if not caller.admin and not (token and token.agent):
        raise ForbiddenError(
            "This token can use logins, but cannot change them.", "Use an admin's token, or that of the login's agent."
        )
    return caller


OwnerParam = Annotated[Caller, Depends(_get_owner)]


async def _get_pending(services: ServicesParam, caller: OwnerParam, id: str) -> PendingLogin:
    login = services.logins.find(id)
    if caller.agent not in (None, login.agent):
        raise ForbiddenError(f"That login is not for the agent {caller.agent!r}.", "Use the token that started it.")
    return login


PendingParam = Annotated[PendingLogin, Depends(_get_pending)]


@router.get("/logins")
async def list_logins(services: ServicesParam, caller: CallerParam) -> PacedJsonReply[LoginsReply]:
    """List the logins to saved servers. A token that is tied to an agent sees only that agent's."""
    logins = (_login_json(services, status) for status in services.logins.stored(caller.agent))
    return PacedJsonReply(object_of_arrays({"logins": logins}))


@router.get("/servers/{name}/login")
async def get_login(services: ServicesParam, name: UsableNameParam, caller: CallerParam) -> JsonReply[LoginJson]:
    """Show the state of the caller's login to a remote server, or of an agent's."""
    return JsonReply(_login_json(services, services.logins.status(name, caller.agent)))


@router.post("/servers/{name}/login", status_code=201, openapi_extra=describe_body(NewLogin))
async def start_login(
    request: Request,
    services: ServicesParam,
    controls: ControlsParam,
    caller: OwnerParam,
    name: UsableNameParam,
    body: JsonBody,
) -> JsonReply[PendingLoginJson]:
    """Start a login, and send the person to the reply's `url`. A present login works until the new one is done."""
    new_login = parse_body(NewLogin, body)
    oauth = services.servers.resolve(name, caller.agent).spec.oauth
    redirect_uri = new_login.redirect_uri or (oauth.redirect_uri if oauth else None)
    if not caller.admin:
        redirects.require_own_redirect_uri(redirect_uri)
        if new_login.scopes:
            raise ForbiddenError("Only an admin can add scopes to a login.", "Leave them out.")
    if redirect_uri is None:
        daemon_url = controls.local_url() if is_on_unix_socket(request) else str(request.base_url)
        redirect_uri = redirects.page_address(daemon_url)

    scopes = new_login.scopes or ()
    login = await services.logins.start(name, caller.agent, redirect_uri, scopes, is_by_the_agent=not caller.admin)
    services.monitor.record_change("login_started", server=login.server, agent=login.agent)
    return JsonReply(_pending_json(login), HTTPStatus.CREATED)


@router.delete("/servers/{name}/login")
async def log_out(services: ServicesParam, caller: OwnerParam, name: NameParam) -> JsonReply[LogoutReply]:
    """Delete a login, have its tokens revoked, and close the connections that have used it."""
    result = await services.logins.logout(name, caller.agent)
    return JsonReply({"was_signed_in": result.was_signed_in, "was_revoked": result.was_revoked})


@router.get("/logins/{id}")
async def get_pending_login(
    login: PendingParam,
    wait: Annotated[float, Query(ge=0, le=_MAX_WAIT_SEC, description="The most seconds to wait for its end.")] = 0,
) -> JsonReply[PendingLoginJson]:
    """Show a login that has been started. If it has failed, the reply is that error."""
    await is_done_within(wait, login.wait())
    if login.error:
        raise login.error.with_traceback(None)
    return JsonReply(_pending_json(login))


@router.post("/logins/{id}/finish", openapi_extra=describe_body(LoginCallback))
async def finish_login(services: ServicesParam, login: PendingParam, body: JsonBody) -> JsonReply[LoginJson]:
    """Finish a login with the address that the browser came back to. A second request has the first one's outcome."""
    callback = parse_body(LoginCallback, body)
    return JsonReply(_login_json(services, await services.logins.finish(login, callback.callback_url)))


@router.delete("/logins/{id}", status_code=204)
async def cancel_login(services: ServicesParam, login: PendingParam) -> None:
    """Give up a login that has been started, so that its address no longer works."""
    services.logins.cancel(login)


@router.get(
    redirects.PAGE_PATH.removeprefix("/v1"),
    responses={200: {"description": "A page that says who is now logged in to what.", "content": _HTML}},
)
async def login_callback_page(request: Request, services: ServicesParam, issuer_hash: str) -> Response:
    """The daemon's own page for the end of a login. It needs no token, and works once. A failure is a page too."""
    query = request.scope["query_string"].decode("latin-1")
    try:
        login = services.logins.find_by_callback(f"?{query}")
        await services.logins.finish(login, redirects.callback_from_page(login, request.scope["path"], query))
    except BoxdError as error:
        services.monitor.record_refusal(error.code, error.message, request=request_line(request))
        return Response(login_page.failure_page(error.message, error.hint), error.status, login_page.HEADERS)
    return Response(login_page.success_page(login.server, login.agent), headers=login_page.HEADERS)


def _login_json(services: Services, status: LoginStatus) -> LoginJson:
    spec = services.servers.resolve(status.server, status.agent).spec
    return {
        "server": status.server,
        "agent": status.agent,
        "state": status.state,
        "scopes": list(status.scopes),
        "wanted_scopes": list(status.wanted_scopes),
        "redirect_uri": redirects.registered_redirect_uri(spec),
    }


def _pending_json(login: PendingLogin) -> PendingLoginJson:
    return {
        "id": login.id,
        "server": login.server,
        "agent": login.agent,
        "url": login.url,
        "redirect_uri": login.redirect_uri,
        "state": login.state,
        "expires_at": login.expires_at,
        "done": login.has_ended,
    }
