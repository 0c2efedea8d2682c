"""Speaks MCP to a server, through the SDK.

The SDK takes most of a second to import, so each function here imports it only when it is called.
"""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import ValidationError

from boxd.cli import output
from boxd.cli.login_wait import LoginWait
from boxd.client import BoxError, error_from_json
from boxd.diagnostics import for_saved_server
from boxd.errors import BOXD_ERROR, HELD_TOOLS, BoxdError, ProtocolError
from boxd.model.base import describe
from boxd.protocol.messages import METHOD_NOT_FOUND
from boxd.protocol.paging import MAX_PAGES, Paging
from boxd.protocol.tool_checks import check_tools

if TYPE_CHECKING:
    from mcp import Client, MCPError

T = TypeVar("T")

REPLY_TIMEOUT_SEC = 120.0


class ConnectionEndedError(BoxError):
    """The transport closed while a request was waiting for its reply."""


def with_client(
    name: str, open_transport: Callable[[], Any], use: Callable[[Client], Awaitable[T]], *, is_saved: bool = False
) -> T:
    """Connect to the server `name` in whichever protocol version it speaks, and return what `use` gives.

    `open_transport` is called once for each attempt. Every failure is raised as a BoxError or a BoxdError.
    """
    from mcp import Client
    from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError

    has_connected = False
    # The last page of tools as the server sent it. The SDK's error has only the number of a faulty one.
    sent_tools: list[Any] = []

    async def keep_tools(message: Any, call_next: Any) -> Any:
        result = await call_next(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            sent_tools[:] = result["tools"]
        return result

    async def attempt(mode: Literal["legacy", "auto"]) -> T:
        nonlocal has_connected
        async with Client(open_transport(), mode=mode, validate_tool_results=False, middleware=[keep_tools]) as client:
            has_connected = True
            try:
                return await use(client)
            except ValidationError:
                _explain_faulty_tools(sent_tools, client.protocol_version, name if is_saved else None)
                raise

    # The older versions' handshake is tried first, because the newer ones' probe kills some old servers.
    for mode in ("legacy", "auto"):
        try:
            return asyncio.run(attempt(mode))
        except Exception as raised:
            error = _underlying_error(raised)
        if isinstance(error, BoxError | BoxdError):
            raise error
        if has_connected:
            break

    hint = f"See `boxd logs {shlex.quote(name)}`."
    if isinstance(error, TimeoutError | RequestTimeoutError):
        raise BoxError("mcp_error", "run", "No reply came in time.", hint)
    if isinstance(error, ConnectionClosedError):
        raise ConnectionEndedError("mcp_error", "run", "The connection ended before the server answered.", hint)
    raise servers_failure(name, error)


def servers_failure(name: str, error: BaseException) -> BoxError:
    """Return the error for a request that the server `name` has refused, or has answered wrongly."""
    said = f"its reply is not valid MCP: {describe(error)}" if isinstance(error, ValidationError) else error
    return BoxError("mcp_error", "run", f"The server failed: {said}", f"See `boxd logs {shlex.quote(name)}`.")


def _explain_faulty_tools(tools: list[Any], version: str, saved_as: str | None) -> None:
    """Raise a BoxError that names the first tool which is not valid, if there is one."""
    try:
        check_tools(tools, version)
    except ProtocolError as error:
        fixes = for_saved_server(error.fixes, saved_as) if saved_as else error.fixes
        raise error_from_json(error.worded(error.message, error.advice, fixes=fixes, phase="run").as_json()) from None


async def list_all(client: Client, kind: str, login_wait: LoginWait | None = None) -> list[dict[str, Any]]:
    """Return the server's "tools", "resources" or "prompts", from all of their pages and each only once."""
    from mcp import MCPError

    if not getattr(client.server_capabilities, kind):
        return []

    list_page = getattr(client, f"list_{kind}")
    limit_time = login_wait.timeout if login_wait else asyncio.timeout
    identity = "uri" if kind == "resources" else "name"
    items: list[dict[str, Any]] = []
    seen: set[str] = set()
    paging = Paging()
    while paging.pages_read < MAX_PAGES:
        try:
            async with limit_time(REPLY_TIMEOUT_SEC):
                page = await list_page(cursor=paging.cursor)
        except MCPError as error:
            # Some servers declare a capability and lack its list. The catalog takes that for an empty list too.
            if paging.cursor is None and error.code == METHOD_NOT_FOUND:
                return items
            if paging.may_be_past_the_end and is_the_servers_answer(error):
                return items
            raise

        _warn_of_held_tools(page.meta)
        listed = [to_json(item) for item in getattr(page, kind)]
        new_items = [item for item in listed if item[identity] not in seen]
        items += new_items
        seen.update(item[identity] for item in new_items)
        if not paging.advance(page.next_cursor, had_news=bool(new_items)):
            return items

    raise BoxError(
        "mcp_error", "run", f"The server's list of {kind} has more than {MAX_PAGES} pages.", "Tell the server's author."
    )


def to_json(model: Any) -> dict[str, Any]:
    """Return one of the SDK's models as the JSON that it was read from."""
    return dict(model.model_dump(mode="json", by_alias=True, exclude_none=True))


def _underlying_error(error: BaseException) -> BaseException:
    """Take an error out of the SDK's exception groups. One that boxd sent as a JSON-RPC error becomes a BoxError."""
    from mcp import MCPError

    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError) and isinstance(error.data, dict) and {"phase", "hint"} <= error.data.keys():
        return error_from_json(error.data)
    return error


def is_the_servers_answer(error: MCPError) -> bool:
    """Tell the server's own error from a lost connection or a failure that boxd reports, which share its class."""
    from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError

    return error.code != BOXD_ERROR and not isinstance(error, ConnectionClosedError | RequestTimeoutError)


def _warn_of_held_tools(meta: dict[str, Any] | None) -> None:
    """Print what boxd has added to a page about the tools that it took out."""
    notices = (meta or {}).get(HELD_TOOLS)
    if isinstance(notices, list):
        for notice in notices:
            output.warning(str(notice))
