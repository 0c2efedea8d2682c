"""The route that stores a bundle."""

from typing import Annotated

from fastapi import Request
from starlette.requests import ClientDisconnect
from typing_extensions import TypedDict

from boxd.api.openapi import Router
from boxd.api.parameters import ADMINS_ONLY, ServicesParam
from boxd.api.replies import JsonReply
from boxd.api.schemas import about
from boxd.errors import InvalidRequestError

router = Router(prefix="/v1/bundles", tags=["servers"], dependencies=ADMINS_ONLY)

_ARCHIVE_BODY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class BundleReply(TypedDict):
    """The bundle is stored."""

    digest: Annotated[str, about("Its SHA-256, by which `box.bundle` names it.")]


@router.post("", openapi_extra={"requestBody": _ARCHIVE_BODY})
async def add_bundle(request: Request, services: ServicesParam) -> JsonReply[BundleReply]:
    """Store the .mcpb file that is the body. Nothing is run, and no server is saved."""
    try:
        digest = await services.bundles.add(request.stream(), size=int(request.headers.get("content-length", 0)))
    except ClientDisconnect:
        raise InvalidRequestError("The client hung up before the end of its request.", "Send it again.") from None
    return JsonReply({"digest": digest})
