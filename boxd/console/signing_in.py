"""The routes under /v1/console."""

import sys
from collections.abc import Callable
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request

from boxd.api.context import ADMINS_ONLY, Body, Daemon, TheCaller, parse_body, takes
from boxd.api.sign_ins import LINK_SEC, SIGN_IN_SEC
from boxd.errors import InvalidRequestError
from boxd.model.base import Model


class NewLink(Model):
    """With `uid`, only that user's browser on the daemon's machine can use the link."""

    uid: int | None = None


class SignIn(Model):
    code: str = ""


def sign_in_routes(local_url: Callable[[], str]) -> APIRouter:
    router = APIRouter(prefix="/v1/console", tags=["console"])

    @router.post("/links", status_code=201, dependencies=ADMINS_ONLY, openapi_extra=takes(NewLink))
    async def make_link(request: Request, daemon: Daemon, caller: TheCaller, body: Body) -> dict[str, Any]:
        """A link that signs one browser in as an admin. Its code is in the fragment, which no log or proxy sees."""
        code = daemon.sign_ins.make_link(caller.token, parse_body(NewLink, body).uid)
        base = local_url() if request.scope["server"][1] is None else str(request.base_url).rstrip("/")
        daemon.monitor.changed("console_link_made")
        return {"url": f"{base}/console/#code={code}", "expires_in_sec": LINK_SEC}

    @router.post("/sign-in", openapi_extra=takes(SignIn))
    async def sign_in(request: Request, daemon: Daemon, body: Body) -> dict[str, Any]:
        """Trade a link's code for a token. This route needs none."""
        browsers_uid = partial(_owner_of, request.scope["client"], request.scope["server"])
        token, secret = daemon.sign_ins.redeem(parse_body(SignIn, body).code, browsers_uid)
        daemon.monitor.changed("console_signed_in", token=token.name)
        return {"token": secret, "expires_in_sec": SIGN_IN_SEC}

    @router.post("/sign-out", status_code=204, dependencies=ADMINS_ONLY)
    async def sign_out(daemon: Daemon, caller: TheCaller) -> None:
        """End the caller's sign-in."""
        if not (caller.token and daemon.sign_ins.has(caller.token)):
            raise InvalidRequestError(
                "The caller is no browser that has signed in.", "`boxd token rm` revokes a token."
            )
        daemon.sign_ins.sign_out(caller.token)
        daemon.monitor.changed("console_signed_out", token=caller.token)

    return router


def _owner_of(peer: tuple[str, int], own: tuple[str, int | None]) -> int | None:
    """The user at the other end of a TCP connection within this machine."""
    if own[1] is None:
        return None
    ends = [_as_the_kernel_writes(*peer), _as_the_kernel_writes(own[0], own[1])]
    table = Path("/proc/self/net/tcp6" if ":" in own[0] else "/proc/self/net/tcp").read_text()
    # A socket that its owner has closed has no inode, and is listed as root's.
    return next((int(row[7]) for row in map(str.split, table.splitlines()) if row[1:3] == ends and row[9] != "0"), None)


def _as_the_kernel_writes(host: str, port: int) -> str:
    packed = ip_address(host).packed
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
