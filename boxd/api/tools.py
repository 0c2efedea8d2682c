"""The catalog's routes: listing and calling tools, discovery, trust, and the call history."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated, Generic, Literal, NoReturn

from fastapi import Query, Request

from boxd.api.bodies import JsonBody, parse_body, read_call_body
from boxd.api.buffered_http import TextResponse
from boxd.api.log_replies import EntriesReply
from boxd.api.openapi import Router, describe_body
from boxd.api.paced_reply import PacedJsonReply, object_of_arrays
from boxd.api.parameters import (
    ADMINS_ONLY,
    CallerParam,
    NameParam,
    SelectionParam,
    ServicesParam,
    TailQuery,
    UsableNameParam,
)
from boxd.api.replies import MendedJsonReply, Shape
from boxd.api.schemas.catalog import (
    CallsReply,
    DiscoveryJson,
    ToolChangeJson,
    ToolChangesReply,
    ToolResultReply,
    ToolsReply,
)
from boxd.api.trace_headers import context_of_call
from boxd.catalog.calling import as_tool_result, failure_result
from boxd.catalog.formats import FORMATS
from boxd.catalog.formats.content import has_files
from boxd.catalog.kinds import TOOLS
from boxd.catalog.long_arguments import read_long_arguments
from boxd.catalog.long_results import for_a_provider
from boxd.catalog.offers import CatalogEntry
from boxd.catalog.rendering import render
from boxd.errors import BoxdError, StoppedError
from boxd.model.base import Model
from boxd.protocol.long_text import MAX_SHORT_BYTES
from boxd.protocol.messages import Message, write
from boxd.protocol.text_reader import bulks_in
from boxd.registry.pins import Difference, differences_digest
from boxd.tasks import first_of

router = Router(prefix="/v1", tags=["catalog"])

FormatName = Literal["mcp", "openai", "openai-responses", "anthropic", "gemini", "gemini-parameters"]

_MAX_WAIT_SEC = 3600
_TOOL_CALL_BODY = {
    "requestBody": {
        "description": "A call of a tool, as the provider of the chosen format writes it.",
        "content": {"application/json": {"schema": {"type": "object"}}},
    }
}
# The files in one result can take many seconds to examine. That must hold up neither the event loop nor the threads
# in which servers are started, so it has threads of its own.
_FILE_EXAMINERS = ThreadPoolExecutor(max_workers=4, thread_name_prefix="boxd-examiner")


class _ResultReply(TextResponse, Generic[Shape]):
    """A response with a tool's result, which may be in pieces."""


class Approval(Model):
    """An approval of a server's held tools. With the `digest` that GET gave, it fails if they have changed since."""

    digest: str | None = None


@router.get("/tools")
async def list_tools(
    services: ServicesParam,
    selection: SelectionParam,
    format: FormatName = "mcp",
    wait: Annotated[float | None, Query(ge=0, le=_MAX_WAIT_SEC, description="How many seconds to wait.")] = None,
) -> PacedJsonReply[ToolsReply]:
    """List the tools of the caller's servers, in MCP's format or in that of a model's provider."""
    offers = await services.catalog.offers(selection, TOOLS, wait)
    mistakes = await services.catalog.mistaken_switches(selection.caller, offers)
    return PacedJsonReply(render(services.catalog.texts, offers, selection.only or (), format, mistakes))


@router.post(
    "/tools/call",
    openapi_extra=_TOOL_CALL_BODY,
    responses={200: {"description": "The tool's result, in the chosen format."}},
)
async def run_tool(
    services: ServicesParam, request: Request, selection: SelectionParam, format: FormatName = "mcp"
) -> _ResultReply[ToolResultReply]:
    """Call a tool of the catalog. If the caller hangs up, the call is cancelled at the server.

    A provider needs a result for every call. So in a provider's format an error of boxd's is a result too, and its code
    is in the header `Boxd-Error`.
    """
    tool_format = FORMATS[format]
    is_for_a_provider = format != "mcp"
    given = await read_call_body(request, keeps_bulk=not is_for_a_provider)
    call = tool_format.parse_call(given if isinstance(given, dict) else {})
    services.call_rates.count(selection.caller.agent, None, call.name)

    def params_for(entry: CatalogEntry) -> Message:
        return {"arguments": tool_format.arguments(call, entry)}

    headers = {}
    is_long = False
    try:
        if is_for_a_provider and _may_be_long(request):
            call = replace(call, arguments=await read_long_arguments(call.arguments))
        context = context_of_call(request.headers, given)
        calling = services.calls.call_tool(selection, call.name, params_for, context=context, keeps_bulk=True)
        _, reply = await first_of(calling, _raise_when_client_leaves(request))
        result = as_tool_result(reply)
        is_long = bool(bulks_in(result))
        if is_long and is_for_a_provider:
            result = await for_a_provider(result)
    except BoxdError as error:
        if not is_for_a_provider:
            raise
        if error.is_refusal:
            services.monitor.record_refusal(error.code, error.message)
        result = failure_result(error)
        headers["Boxd-Error"] = error.code

    if is_for_a_provider and (is_long or has_files(result)):
        loop = asyncio.get_running_loop()
        formatted = await loop.run_in_executor(_FILE_EXAMINERS, tool_format.convert_result, call, result)
    elif is_long:
        formatted = result
    else:
        formatted = tool_format.convert_result(call, result)
    return _ResultReply(write(formatted), headers=headers)


@router.post("/servers/{name}/discover")
async def discover(
    services: ServicesParam, name: UsableNameParam, caller: CallerParam, cached: bool = False
) -> PacedJsonReply[DiscoveryJson]:
    """Ask a server for its tools, resources and prompts. With `cached`, lists that boxd has kept are good enough."""
    lists = await services.discovery.discover(name, caller, cached=cached)
    return PacedJsonReply(object_of_arrays(lists))


@router.get("/servers/{name}/trust", dependencies=ADMINS_ONLY)
async def show_changed_tools(services: ServicesParam, name: NameParam) -> MendedJsonReply[ToolChangesReply]:
    """Show a server's tools that are held back, each as it was pinned and as it is offered now."""
    differences = await services.review.differences(name)
    return MendedJsonReply(_changes_json(differences))


@router.post("/servers/{name}/trust", dependencies=ADMINS_ONLY, openapi_extra=describe_body(Approval))
async def trust_changed_tools(
    services: ServicesParam, name: NameParam, body: JsonBody
) -> MendedJsonReply[ToolChangesReply]:
    """Accept a server's tools that are held back."""
    approval = parse_body(Approval, body)
    accepted = await services.review.trust(name, approval.digest)
    return MendedJsonReply(_changes_json(accepted))


@router.get("/calls", dependencies=ADMINS_ONLY)
async def call_history(
    services: ServicesParam, tail: TailQuery = 200, server: str | None = None, agent: str | None = None
) -> EntriesReply[CallsReply]:
    """Read the last calls of tools, or only those of one `server` or one `agent`."""
    return EntriesReply("calls", await services.monitor.history.read(tail, server, agent))


def _changes_json(differences: list[Difference]) -> ToolChangesReply:
    changes: list[ToolChangeJson] = [
        {"tool": change.tool, "pinned": change.pinned, "offered": change.offered, "agent": change.agent}
        for change in differences
    ]
    return {"changes": changes, "digest": differences_digest(differences)}


def _may_be_long(request: Request) -> bool:
    length = request.headers.get("content-length")
    return length is None or int(length) > MAX_SHORT_BYTES


async def _raise_when_client_leaves(request: Request) -> NoReturn:
    # The body has been read, so all that can still be received is the disconnect.
    await request.receive()
    raise StoppedError("The client has left.", "Call it again.")
