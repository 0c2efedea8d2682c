"""The catalog's routes: listing and calling tools, discovery, trust, and the call history."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Query, Request, Response

from boxd.api.bodies import JsonBody, MessageBody, parse_body
from boxd.api.openapi import describe_body
from boxd.api.parameters import (
    ADMINS_ONLY,
    CallerParam,
    NameParam,
    SelectionParam,
    ServicesParam,
    UsableNameParam,
)
from boxd.api.replies import as_json
from boxd.catalog.calling import as_tool_result, error_result
from boxd.catalog.formats import FORMATS
from boxd.catalog.formats.content import has_files
from boxd.catalog.kinds import TOOLS
from boxd.catalog.rendering import render
from boxd.errors import BoxdError, InvalidRequestError, StoppedError
from boxd.model.base import Model
from boxd.model.raw import read_json
from boxd.protocol.messages import dump
from boxd.registry.pins import Difference, digest

T = TypeVar("T")

router = APIRouter(prefix="/v1", tags=["catalog"])

FormatName = Literal["mcp", "openai", "openai-responses", "anthropic", "gemini", "gemini-parameters"]
_ANY_OBJECT = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}
# One result's files can take many seconds to examine, so they get neither the event loop nor the threads of starts.
_EXAMINERS = ThreadPoolExecutor(4, "boxd-examiner")


class Approval(Model):
    """With the `digest` that GET gave, nothing is accepted that has changed since."""

    digest: str | None = None


@router.get("/tools")
async def list_tools(
    daemon: ServicesParam,
    scope: SelectionParam,
    format: FormatName = "mcp",
    wait: Annotated[float | None, Query(ge=0, le=3600)] = None,
) -> Response:
    """`tools` is ready for the provider. Beside it are each tool's `origins`, the `servers`, and `warnings`."""
    offers = await daemon.catalog.offers(scope, TOOLS, wait)
    trusted = {name: daemon.servers.get(name).trusted for name in offers}
    return Response(render(offers, trusted, scope.only or (), format), media_type="application/json")


@router.post("/tools/call", openapi_extra=_ANY_OBJECT)
async def run_tool(
    daemon: ServicesParam, request: Request, scope: SelectionParam, body: MessageBody, format: FormatName = "mcp"
) -> Response:
    """A provider needs a result for every call, so in its format a failure is one too, with a Boxd-Error header."""
    shape, given = FORMATS[format], read_json(body, InvalidRequestError)
    call, headers = shape.call(given if isinstance(given, dict) else {}), {}
    try:
        calling = daemon.calls.call_tool(scope, call.name, lambda entry: {"arguments": shape.arguments(call, entry)})
        result = as_tool_result((await _while_connected(request, calling))[1])
    except BoxdError as error:
        if format == "mcp":
            raise
        if error.is_refusal:
            daemon.monitor.refused(error.code, error.message)
        result, headers = error_result(error.message), {"Boxd-Error": error.code}
    if format != "mcp" and has_files(result):
        shaped = await asyncio.get_running_loop().run_in_executor(_EXAMINERS, shape.result, call, result)
    else:
        shaped = shape.result(call, result)
    return Response(dump(shaped), headers=headers, media_type="application/json")


@router.post("/servers/{name}/discover")
async def discover(daemon: ServicesParam, name: UsableNameParam, caller: CallerParam, cached: bool = False) -> Response:
    """The server's tools, resources and prompts. Unless `cached`, its cached lists are dropped first."""
    return as_json(await daemon.discovery.discover(name, caller, cached=cached))


@router.get("/servers/{name}/trust", dependencies=ADMINS_ONLY)
async def show_changed_tools(daemon: ServicesParam, name: NameParam) -> Response:
    """The tools that are held back, each as it was pinned and as it is offered now."""
    return _shown(await daemon.review.differences(name))


@router.post("/servers/{name}/trust", dependencies=ADMINS_ONLY, openapi_extra=describe_body(Approval))
async def trust_changed_tools(daemon: ServicesParam, name: NameParam, body: JsonBody) -> Response:
    """Accept the tools that are held back."""
    return _shown(await daemon.review.trust(name, parse_body(Approval, body).digest))


@router.get("/calls", dependencies=ADMINS_ONLY)
async def call_history(
    daemon: ServicesParam,
    tail: Annotated[int, Query(ge=0, le=100_000)] = 200,
    server: str | None = None,
    agent: str | None = None,
) -> Response:
    """The last calls of tools, in the order that they ended."""
    calls = daemon.monitor.history.tail(tail, server=server, agent=agent)
    return as_json({"calls": calls})


def _shown(differences: list[Difference]) -> Response:
    return as_json({"changes": list(map(vars, differences)), "digest": digest(differences)})


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """A caller that hangs up has its call cancelled at the server."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.wait([working, leaving])
    if working.cancelled():
        raise StoppedError("The client has left.", "Call it again.")
    return working.result()
