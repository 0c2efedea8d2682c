"""Commands that speak MCP to a server. The SDK takes most of a second to import, so only they load it."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from boxd.cli import fixes, output
from boxd.cli.commands.servers import Name
from boxd.cli.parameters import Agent, AsJson
from boxd.client import Box, BoxError, box_client
from boxd.client._errors import from_json
from boxd.diagnostics import NoticeCode, ProgressEvent, Step
from boxd.errors import BOXD_ERROR, HELD_TOOLS, InvalidRequestError
from boxd.model.raw import read_json
from boxd.protocol.paging import MAX_PAGES, Paging

if TYPE_CHECKING:
    from mcp import Client, MCPError

T = TypeVar("T")

_REPLY_TIMEOUT_SEC = 120.0


def test(name: Name, agent: Agent = None, as_json: AsJson = False) -> None:
    """Start a server, showing each phase, then list its tools, resources and prompts."""
    progress, began = output.Progress(), time.time()

    async def discover(client: Client) -> dict[str, list[dict[str, Any]]]:
        who = f"{client.server_info.name} {client.server_info.version}" if client.server_info else "The server"
        progress(ProgressEvent("run", Step.ANSWERED, f"{who.strip()} speaks MCP {client.protocol_version}").as_json())
        return {kind: await list_all(client, kind) for kind in ("tools", "resources", "prompts")}

    try:
        found = _with_server(name, agent, progress, discover)
    except BoxError as error:
        _warn_of_refusals(name, progress, began, earlier=True, shown=error.hint)
        raise
    _warn_of_refusals(name, progress, began, earlier=True)
    return output.as_json(found) if as_json else show_lists(found)


def show_lists(found: dict[str, list[dict[str, Any]]]) -> None:
    for kind, items in found.items():
        output.result(f"{kind.capitalize()}: {len(items)}")
        for item in items:
            output.result("  {}  {}".format(*summary(item)).rstrip())


def list_own_tools(name: str, agent: str | None, as_json: bool) -> None:
    found = _with_server(name, agent, output.Progress(always=False), lambda client: list_all(client, "tools"))
    return output.as_json(found) if as_json else output.table(("NAME", "DESCRIPTION"), map(summary, found))


def call(
    name: Name,
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="The tool's name.")],
    arguments: Annotated[str, typer.Argument(metavar="[JSON]", help="Its arguments, as an object.")] = "{}",
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", min=0.001, help="For the call.")] = None,
    agent: Agent = None,
    as_json: AsJson = False,
) -> None:
    """Call one tool and print its result. Exits with 1 if the tool reports an error."""
    given = read_json(arguments.encode(errors="replace"))
    if not isinstance(given, dict):
        raise InvalidRequestError("A tool's arguments are a JSON object.", """Write them like '{"name": "value"}'.""")

    began, seconds = time.time(), timeout or asyncio.run(Box().get(name)).get("tool_timeout_sec", _REPLY_TIMEOUT_SEC)

    async def run(client: Client) -> dict[str, Any]:
        return _plain(await client.call_tool(tool, given, read_timeout_seconds=seconds))

    result = _with_server(name, agent, progress := output.Progress(always=False), run)
    show = output.note if result.get("isError") else output.result
    if as_json:
        output.as_json(result)
    elif not result["content"] and "structuredContent" in result:
        output.as_json(result["structuredContent"])
    else:
        for block in result["content"]:
            show(block["text"] if block["type"] == "text" else f"[{block['type']}: --json shows it]")
    _warn_of_refusals(name, progress, began)
    if result.get("isError"):
        with contextlib.suppress(BoxError):  # Only an admin reads logs.
            for entry in asyncio.run(Box().logs(name)):
                notice = entry.get("notice")
                if entry["time"] >= began and notice and notice["code"] == NoticeCode.WRITE_REFUSED:
                    output.note(f"hint: {fixes.text_of(notice)}")
        raise typer.Exit(1)


def _warn_of_refusals(
    name: str, progress: output.Progress, since: float, *, earlier: bool = False, shown: str = ""
) -> None:
    """With `earlier`, also of the hosts that any client's process was refused, and that are still not allowed."""
    with contextlib.suppress(BoxError):
        for refusal in asyncio.run(Box().get(name))["status"].get("refused", ()):
            if (refusal["time"] >= since or (earlier and refusal["entry"])) and refusal["cause"] not in shown:
                progress({"event": "warning", **refusal})


def summary(item: dict[str, Any]) -> tuple[str, str]:
    first_line = str(item.get("description") or "").strip().partition("\n")[0]
    return item.get("uri") or item.get("uriTemplate") or item["name"], first_line[:100]


def _plain(model: Any) -> dict[str, Any]:
    return dict(model.model_dump(mode="json", by_alias=True, exclude_none=True))


async def list_all(client: Client, kind: str) -> list[dict[str, Any]]:
    """The server's `tools`, `resources` or `prompts`, from all of their pages."""
    from mcp import MCPError

    if not getattr(client.server_capabilities, kind):
        return []
    identity = "uri" if kind == "resources" else "name"
    items: list[dict[str, Any]] = []
    seen: set[str] = set()
    paging = Paging()
    while paging.pages_read < MAX_PAGES:
        try:
            async with asyncio.timeout(_REPLY_TIMEOUT_SEC):
                page = await getattr(client, f"list_{kind}")(cursor=paging.cursor)
        except MCPError as error:
            if paging.may_be_past_the_end and _is_the_servers_answer(error):
                return items
            raise
        for notice in _held_notices(page.meta):
            output.warning(notice)
        new_items = [item for item in map(_plain, getattr(page, kind)) if item[identity] not in seen]
        items += new_items
        seen.update(item[identity] for item in new_items)
        if not paging.turn(page.next_cursor, had_news=bool(new_items)):
            return items
    raise BoxError(
        "mcp_error", "run", f"The server's list of {kind} has more than {MAX_PAGES} pages.", "Tell the server's author."
    )


def _held_notices(meta: dict[str, Any] | None) -> list[str]:
    """What boxd has added to a page about the tools that it took out."""
    notices = (meta or {}).get(HELD_TOOLS)
    return list(map(str, notices)) if isinstance(notices, list) else []


def _is_the_servers_answer(error: MCPError) -> bool:
    """The SDK raises the same error when the connection is lost, and for a failure that boxd reports."""
    from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError

    return error.code != BOXD_ERROR and not isinstance(error, ConnectionClosedError | RequestTimeoutError)


def _with_server(name: str, agent: str | None, progress: output.Progress, use: Callable[[Client], Awaitable[T]]) -> T:
    return with_client(name, lambda: box_client(name, agent=agent, on_progress=progress), use)


def with_client(name: str, transport: Callable[[], Any], use: Callable[[Client], Awaitable[T]]) -> T:
    """Connect in whichever era the server speaks. Every failure becomes a BoxError."""
    from mcp import Client, MCPError
    from mcp.shared.exceptions import RequestTimeoutError

    connected = False

    async def attempt(mode: Literal["legacy", "auto"]) -> T:
        nonlocal connected
        async with Client(transport(), mode=mode, validate_tool_results=False) as client:
            connected = True
            return await use(client)

    # The handshake goes first, because the newer era's probe kills some old servers.
    for mode in ("legacy", "auto"):
        try:
            return asyncio.run(attempt(mode))
        except Exception as raised:
            error: BaseException = raised
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, MCPError) and isinstance(error.data, dict) and {"phase", "hint"} <= error.data.keys():
            error = from_json(error.data)
        if isinstance(error, BoxError):
            raise error
        if connected:
            break
    hint = f"See `boxd logs {shlex.quote(name)}`."
    if isinstance(error, TimeoutError | RequestTimeoutError):
        raise BoxError("mcp_error", "run", "No reply came in time.", f"{hint} `boxd call` takes a --timeout.")
    raise BoxError("mcp_error", "run", f"The server failed: {error}", hint)
