"""The commands that use a server's tools: `test`, `tools` and `call`."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Exit, Option

from boxd.cli import fixes, output
from boxd.cli.connection import ask_if_running
from boxd.cli.listings import print_lists, print_tool_table
from boxd.cli.mcp_client import REPLY_TIMEOUT_SEC, ConnectionEndedError, list_all, to_json, with_client
from boxd.cli.parameters import AsAgent, AsJson, ServerName
from boxd.client import Box, BoxError, box_client, route
from boxd.diagnostics import NoticeCode, ProgressEvent, Step
from boxd.errors import TOOL_DISABLED, InvalidRequestError
from boxd.model.raw import read_json

if TYPE_CHECKING:
    from mcp import Client

T = TypeVar("T")

# The highest `tool_timeout_sec` that a spec can have.
_MAX_TOOL_TIMEOUT_SEC = 86400


def test(name: ServerName, agent: AsAgent = None, as_json: AsJson = False) -> None:
    """Start a server, showing each phase, then list its tools, resources and prompts."""
    progress = output.Progress()
    started_at = time.time()

    async def list_everything(client: Client) -> dict[str, list[dict[str, Any]]]:
        info = client.server_info
        who = f"{info.name} {info.version}".strip() if info else "The server"
        progress(ProgressEvent("run", Step.ANSWERED, f"{who} speaks MCP {client.protocol_version}").as_json())
        return {kind: await list_all(client, kind) for kind in ("tools", "resources", "prompts")}

    try:
        lists = _with_server(name, agent, progress, list_everything)
    except BoxError as error:
        _warn_of_refused_hosts(name, progress, started_at, include_earlier=True, already_shown=error.hint)
        raise
    _warn_of_refused_hosts(name, progress, started_at, include_earlier=True)

    if as_json:
        output.as_json(lists)
    else:
        print_lists(lists)


def tools(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A server. Without one, the whole catalog.")] = None,
    agent: AsAgent = None,
    format_name: Annotated[
        str | None, Option("--format", metavar="FORMAT", help="Print them for openai, anthropic, gemini and so on.")
    ] = None,
    wait: Annotated[float | None, Option(metavar="SECONDS", min=0, help="For servers that are slow to start.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the catalog's tools, or start one server and list its own."""
    notices = []
    if name and not format_name:
        found = _with_server(name, agent, output.Progress(always=False), lambda client: list_all(client, "tools"))
    else:
        servers = [name] if name else None
        catalog = asyncio.run(Box().catalog(format=format_name or "mcp", agent=agent, servers=servers, wait=wait))
        found = catalog["tools"]
        notices = catalog["notices"]

    if as_json or format_name:
        output.as_json(found)
    else:
        print_tool_table(found)
    for notice in notices:
        output.warning(fixes.text_of(notice))


def call(
    name: ServerName,
    tool: Annotated[str, Argument(metavar="TOOL", help="The tool's name.")],
    arguments: Annotated[str, Argument(metavar="[JSON]", help="Its arguments, as an object.")] = "{}",
    timeout: Annotated[float | None, Option(metavar="SECONDS", min=0.001, help="For the call.")] = None,
    agent: AsAgent = None,
    as_json: AsJson = False,
) -> None:
    """Call one tool and print its result. Exits with 1 if the tool reports an error."""
    parsed = read_json(arguments.encode(errors="replace"))
    if not isinstance(parsed, dict):
        raise InvalidRequestError("A tool's arguments are a JSON object.", """Write them like '{"name": "value"}'.""")

    started_at = time.time()
    seconds = timeout or asyncio.run(Box().get(name)).get("tool_timeout_sec", REPLY_TIMEOUT_SEC)

    async def call_tool(client: Client) -> dict[str, Any]:
        from mcp.shared.exceptions import MCPError, RequestTimeoutError

        try:
            return to_json(await client.call_tool(tool, parsed, read_timeout_seconds=seconds))
        except RequestTimeoutError:
            raise _no_reply_error(name, seconds, is_saved_limit=timeout is None) from None
        except MCPError as error:
            if error.data == TOOL_DISABLED:
                raise _disabled_tool_error(name, tool) from None
            raise

    progress = output.Progress(always=False)
    result = _with_server(name, agent, progress, call_tool)
    if as_json:
        output.as_json(result)
    else:
        _print_result(result)

    _warn_of_refused_hosts(name, progress, started_at)
    if result.get("isError"):
        _explain_refused_writes(name, started_at)
        raise Exit(1)


def _with_server(name: str, agent: str | None, progress: output.Progress, use: Callable[[Client], Awaitable[T]]) -> T:
    try:
        return with_client(name, lambda: box_client(name, agent=agent, on_progress=progress), use)
    except ConnectionEndedError as error:
        # The daemon also closes the connection when the server exits between two requests.
        if _daemon_answers(name):
            raise
        hint = "`boxd doctor` checks the daemon. The server may have acted on the request."
        raise BoxError(error.code, error.phase, "The connection to the daemon was lost.", hint) from None


def _daemon_answers(name: str) -> bool:
    try:
        return ask_if_running("GET", route("servers", name)) is not None
    except BoxError as error:
        return error.code != "daemon_unavailable"


def _no_reply_error(name: str, seconds: float, *, is_saved_limit: bool) -> BoxError:
    longer = f"{min(2 * seconds, _MAX_TOOL_TIMEOUT_SEC):g}"
    if is_saved_limit:
        limit = "the server's --tool-timeout"
        action = f"run `boxd edit {shlex.quote(name)} --tool-timeout {longer}`"
    else:
        limit = "this call's --timeout"
        action = f"call it again with `--timeout {longer}`"
    hint = f"If the tool is only slow, {action}. Otherwise see `boxd logs {shlex.quote(name)}`."
    return BoxError("mcp_error", "run", f"No reply came within {seconds:g} s, which is {limit}.", hint)


def _disabled_tool_error(name: str, tool: str) -> BoxError:
    command = shlex.join(["boxd", "enable", name, tool])
    return BoxError("mcp_error", "run", f"The tool {tool!r} of {name} is not enabled.", f"Run `{command}`.")


def _print_result(result: dict[str, Any]) -> None:
    if not result["content"] and "structuredContent" in result:
        output.as_json(result["structuredContent"])
        return

    show = output.note if result.get("isError") else output.result
    for block in result["content"]:
        if block["type"] == "text":
            show(block["text"])
        else:
            show(f"[{block['type']}: --json shows it]")


def _warn_of_refused_hosts(
    name: str, progress: output.Progress, since: float, *, include_earlier: bool = False, already_shown: str = ""
) -> None:
    """Warn of the hosts that the gate has refused the server since a time, unless `already_shown` names them.

    With `include_earlier`, also warn of those that it was refused before, and that are still not allowed.
    """
    with contextlib.suppress(BoxError):
        server = asyncio.run(Box().get(name))
        for refusal in server["status"].get("refused", ()):
            is_relevant = refusal["time"] >= since or (include_earlier and refusal["entry"])
            if is_relevant and refusal["cause"] not in already_shown:
                progress({"event": "warning", **refusal})


def _explain_refused_writes(name: str, since: float) -> None:
    with contextlib.suppress(BoxError):  # Only an admin may read logs.
        for entry in asyncio.run(Box().logs(name)):
            notice = entry.get("notice")
            if entry["time"] >= since and notice and notice["code"] == NoticeCode.WRITE_REFUSED:
                output.note(f"hint: {fixes.text_of(notice)}")
