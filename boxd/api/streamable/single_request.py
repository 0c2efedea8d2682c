"""One server over Streamable HTTP, for a client of MCP 2026-07-28. Each request stands alone, with no session."""

import asyncio
import contextlib
from http import HTTPStatus

from mcp import MCPError
from mcp.shared import inbound
from mcp.types import HEADER_MISMATCH, JSONRPCNotification, JSONRPCRequest
from mcp_types.methods import validate_client_request
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from boxd.api.bodies import McpBody
from boxd.api.streamable.posts import HttpRefusalError, read_post
from boxd.api.streamable.replies import as_mcp_errors, result_of
from boxd.api.streamable.responses import PING_INTERVAL_SEC, ResponseStream, until_client_leaves
from boxd.catalog.kinds import TOOLS
from boxd.catalog.listings import Listings
from boxd.errors import BoxdError
from boxd.protocol import versions
from boxd.protocol.messages import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    PARSE_ERROR,
    Message,
    RequestId,
    error_reply,
    get_object,
    notification,
    result_reply,
    write,
)
from boxd.protocol.trace_context import context_of
from boxd.registry.agents import Caller
from boxd.relay.connector import Connector
from boxd.tasks import first_of


class SingleRequest:
    """One HTTP request for one server, as an ASGI app. It goes to a process that the caller's requests share."""

    def __init__(
        self, connector: Connector, listings: Listings, name: str, caller: Caller, request: Request, body: McpBody
    ) -> None:
        self._connector = connector
        self._listings = listings
        self._name = name
        self._caller = caller
        self._request = request
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer the request. Raises HttpRefusalError for one that is not allowed."""
        if self._request.method != "POST":
            await Response(None, HTTPStatus.METHOD_NOT_ALLOWED, {"Allow": "POST"})(scope, receive, send)
            return
        message = read_post(self._request, self._body).message
        if isinstance(message, JSONRPCRequest):
            _check_envelope(message, self._request)
            # In this version a client cancels a request by hanging up.
            await first_of(self._respond(message, send), until_client_leaves(receive))
        elif isinstance(message, JSONRPCNotification):
            # This version gives a client's notifications no meaning over HTTP, but some clients still send them.
            version = self._request.headers[inbound.MCP_PROTOCOL_VERSION_HEADER]
            _raise_if_rejected(inbound.unsupported_protocol_version_rejection(version), None)
            await Response(None, HTTPStatus.ACCEPTED)(scope, receive, send)
        else:
            raise HttpRefusalError(HTTPStatus.BAD_REQUEST, "The body must be a request or a notification.")

    async def _respond(self, message: JSONRPCRequest, send: Send) -> None:
        with contextlib.closing(ResponseStream()) as response:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._answer(message, response))
                # Only plain JSON can have an error's HTTP status, so a stream is put off for as long as is safe.
                await response.write(send, {}, json_within_sec=PING_INTERVAL_SEC)

    async def _answer(self, message: JSONRPCRequest, response: ResponseStream) -> None:
        try:
            with as_mcp_errors():
                result = result_of(await self._ask_server(message, response))
        except MCPError as error:
            reply = error_reply(message.id, error.code, error.message, error.data)
            response.end(write(reply), _status_for(error.code, message))
        else:
            response.end(write(result_reply(message.id, result)))

    async def _ask_server(self, message: JSONRPCRequest, response: ResponseStream) -> Message:
        """The server's reply. Its notifications about the request are added to `response` meanwhile."""

        async def pass_on(event: Message) -> None:
            await response.add(write(notification(event["method"], get_object(event, "params"))))

        params = message.params or {}
        if message.method == "initialize":
            raise MCPError(code=METHOD_NOT_FOUND, message="Method not found", data=message.method)
        if not isinstance(self._body, bytes) and self._body.had_odd_numbers:
            # The server's parser might not survive NaN, and other clients would suffer.
            raise MCPError(code=INVALID_REQUEST, message="Invalid Request")
        with self._connector.share(self._name, self._caller) as client:
            if message.method != "tools/call":
                return await client.ask(message.method, params, None, pass_on, message.id, keeps_bulk=True)
            attempt = client.shared.begin_attempt(params.get("name"))
            attempt.context = context_of(params)
            with attempt.recorded():
                await client.wait_until_ready_for_a_call(can_answer=False)
                await self._check_argument_headers(params)
                return await client.ask(message.method, params, None, pass_on, message.id, attempt, keeps_bulk=True)

    async def _check_argument_headers(self, params: Message) -> None:
        """Check that the arguments which a tool's schema asks for in headers too agree with the body."""
        try:
            listing = await self._listings.fetch(self._name, self._caller, TOOLS)
        except BoxdError:
            return
        name = params.get("name")
        tool = listing.contents.item(name) if isinstance(name, str) else None
        schema = tool.get("inputSchema") if tool else None
        rejection = inbound.validate_mcp_param_headers(schema, get_object(params, "arguments"), self._request.headers)
        if rejection:
            raise MCPError(code=rejection.code, message=rejection.message)


def _check_envelope(message: JSONRPCRequest, request: Request) -> None:
    """Check that a request's `_meta` names a version that boxd speaks, and that its headers agree with its body."""
    repeated = inbound.find_duplicated_routing_header(request.headers.items())
    if repeated:
        text = f"The header {repeated} appears more than once."
        raise HttpRefusalError(HTTPStatus.BAD_REQUEST, text, code=HEADER_MISMATCH, request_id=message.id)
    verdict = inbound.classify_inbound_request(
        {"method": message.method, "params": message.params},
        headers=request.headers,
        supported_modern_versions=[versions.MODERN],
    )
    _raise_if_rejected(verdict, message.id)


def _raise_if_rejected(verdict: object, request_id: RequestId | None) -> None:
    if isinstance(verdict, inbound.InboundLadderRejection):
        raise HttpRefusalError(
            HTTPStatus.BAD_REQUEST, verdict.message, code=verdict.code, request_id=request_id, data=verdict.data
        )


def _status_for(code: int, request: JSONRPCRequest) -> int:
    """The HTTP status of a reply with this error code."""
    # These mean 400 only for a malformed request. A server also uses them for plain failures, such as a missing file.
    if code in (PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS) and _has_valid_meta(request):
        return HTTPStatus.OK
    return inbound.ERROR_CODE_HTTP_STATUS.get(code, HTTPStatus.OK)


def _has_valid_meta(request: JSONRPCRequest) -> bool:
    try:
        # That method has no parameters but `_meta`, so nothing else is checked.
        validate_client_request("server/discover", versions.MODERN, request.params)
    except ValueError:
        return False
    return True
