"""The routes under /v1/console, which sign a browser in and out."""

from collections.abc import Callable
from http import HTTPStatus

from fastapi import APIRouter, Request

from boxd.api.auth import is_on_unix_socket
from boxd.api.bodies import JsonBody, parse_body
from boxd.api.openapi import Router, describe_body
from boxd.api.parameters import ADMINS_ONLY, CallerParam, ServicesParam
from boxd.api.replies import JsonReply
from boxd.api.schemas.access import LinkReply, SignInReply
from boxd.api.sign_ins import LINK_SEC, SIGN_IN_SEC
from boxd.errors import InvalidRequestError
from boxd.model.base import Model
from boxd.tcp_peers import find_peer_uid


class NewLink(Model):
    """A request for a sign-in link. With `uid`, only that user's browser on the daemon's machine can use the link."""

    uid: int | None = None


class SignInRequest(Model):
    """A request to sign in, with the `code` from the fragment of a link."""

    code: str = ""


def make_sign_in_router(local_url: Callable[[], str]) -> APIRouter:
    """Return the routes. `local_url` gives the address for a link that is asked for on the Unix socket."""
    router = Router(prefix="/v1/console", tags=["console"])

    @router.post("/links", status_code=201, dependencies=ADMINS_ONLY, openapi_extra=describe_body(NewLink))
    async def make_link(
        request: Request, services: ServicesParam, caller: CallerParam, body: JsonBody
    ) -> JsonReply[LinkReply]:
        """Make a link that signs one browser in as an admin. Its code is in the fragment, which no proxy sees."""
        new_link = parse_body(NewLink, body)
        code = services.sign_ins.make_link(caller.token, new_link.uid)
        base_url = local_url() if is_on_unix_socket(request) else str(request.base_url).rstrip("/")
        services.monitor.record_change("console_link_made")
        reply: LinkReply = {"url": f"{base_url}/console/#code={code}", "expires_in_sec": LINK_SEC}
        return JsonReply(reply, HTTPStatus.CREATED)

    @router.post("/sign-in", openapi_extra=describe_body(SignInRequest))
    async def sign_in(request: Request, services: ServicesParam, body: JsonBody) -> JsonReply[SignInReply]:
        """Trade a link's code for a token. This route needs no token itself."""
        code = parse_body(SignInRequest, body).code
        token, secret = services.sign_ins.redeem(code, lambda: _find_browsers_uid(request))
        services.monitor.record_change("console_signed_in", token=token.name)
        return JsonReply({"token": secret, "expires_in_sec": SIGN_IN_SEC})

    @router.post("/sign-out", status_code=204, dependencies=ADMINS_ONLY)
    async def sign_out(services: ServicesParam, caller: CallerParam) -> None:
        """End the sign-in of the browser that calls."""
        if caller.token is None or not services.sign_ins.is_signed_in(caller.token):
            raise InvalidRequestError(
                "The caller is no browser that has signed in.", "`boxd token rm` revokes a token."
            )
        services.sign_ins.sign_out(caller.token)
        services.monitor.record_change("console_signed_out", token=caller.token)

    return router


def _find_browsers_uid(request: Request) -> int | None:
    if is_on_unix_socket(request):
        return None
    return find_peer_uid(request.scope["client"], request.scope["server"])
