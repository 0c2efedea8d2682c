"""The commands that use a server's tools: `test`, `tools` and `call`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Exit, Option

from boxd.cli import fixes, output
from boxd.cli.calls import TypedCall, calls_in_words, calls_on_stdin
from boxd.cli.connection import ask_if_running
from boxd.cli.destination import Destination
from boxd.cli.installs.outdated import warn_of_its_standing
from boxd.cli.listings import print_lists, print_tool_table
from boxd.cli.login_wait import postpone
from boxd.cli.mcp_client import (
    REPLY_TIMEOUT_SEC,
    ConnectionEndedError,
    is_the_servers_answer,
    list_all,
    servers_failure,
    to_json,
    with_client,
)
from boxd.cli.observing import ServerObserver
from boxd.cli.parameters import AsAgent, AsJson, ServerName
from boxd.cli.results import ResultPrinter
from boxd.client import Box, BoxError, box_client, route
from boxd.diagnostics import ProgressEvent, Step
from boxd.errors import TOOL_DISABLED
from boxd.telemetry.login_addresses import find_login_address

if TYPE_CHECKING:
    from mcp import Client

T = TypeVar("T")

# The highest `tool_timeout_sec` that a spec can have.
_MAX_TOOL_TIMEOUT_SEC = 86400
_MAX_TIMEOUTS_WITH_PROGRESS = 10


def test(name: ServerName, agent: AsAgent = None, as_json: AsJson = False) -> None:
    """Start a server, showing each phase, then list its tools, resources and prompts."""
    progress = output.Progress()
    observer = ServerObserver(name, agent, progress)
    warn_of_its_standing(observer.server)

    async def list_everything(client: Client) -> dict[str, list[dict[str, Any]]]:
        info = client.server_info
        who = f"{info.name} {info.version}".strip() if info else "The server"
        progress(ProgressEvent("run", Step.ANSWERED, f"{who} speaks MCP {client.protocol_version}").as_json())
        return {kind: await list_all(client, kind, observer.login_wait) for kind in ("tools", "resources", "prompts")}

    lists = _with_observed_server(name, agent, observer, list_everything, expects_quick_answers=True)
    asyncio.run(observer.after_success(with_earlier=True))
    asyncio.run(observer.warn_of_stray_output())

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
        found = tools_of(name, agent)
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


def tools_of(name: str, agent: str | None = None) -> list[dict[str, Any]]:
    """Start a server, and return its tools as a client gets them."""
    observer = ServerObserver(name, agent, output.Progress(always=False))
    list_tools = partial(list_all, kind="tools", login_wait=observer.login_wait)
    return _with_observed_server(name, agent, observer, list_tools, expects_quick_answers=False)


def call(
    name: ServerName,
    words: Annotated[
        list[str],
        Argument(
            metavar="TOOL [JSON] [TOOL JSON]...",
            help="Each tool's name, and its arguments as an object. With - alone, each line of stdin has a call.",
        ),
    ],
    timeout: Annotated[float | None, Option(metavar="SECONDS", min=0.001, help="For each call.")] = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Save images and other files of the results.")] = None,
    agent: AsAgent = None,
    as_json: AsJson = False,
) -> None:
    """Call tools in one process, and print their results. Stops, with status 1, at the first that reports an error."""
    reads_stdin = words == ["-"]
    given_calls = [] if reads_stdin else calls_in_words(words)
    prompt = f"{output.plain(name)}> " if reads_stdin and os.isatty(0) else None
    printer = ResultPrinter(as_json, has_many=len(given_calls) != 1, destination=Destination(save) if save else None)
    observer = ServerObserver(name, agent, output.Progress(always=False))
    caller = _ToolCaller(name, agent, observer, printer, timeout, reads_stdin, forgives_errors=prompt is not None)

    async def call_all(client: Client) -> bool:
        for typed in given_calls:
            if not await caller.call(client, typed):
                return False
        if reads_stdin:
            async for typed in calls_on_stdin(prompt):
                if not await caller.call(client, typed):
                    return False
        return True

    if not _with_observed_server(name, agent, observer, call_all, expects_quick_answers=False):
        raise Exit(1)


@dataclass(frozen=True)
class _ToolCaller:
    """Makes the calls of one `boxd call`, and shows what comes of each."""

    server: str
    agent: str | None
    observer: ServerObserver
    printer: ResultPrinter
    timeout_sec: float | None
    reads_stdin: bool
    # Someone who types the calls wants to keep the process after a slip.
    forgives_errors: bool

    async def call(self, client: Client, typed: TypedCall) -> bool:
        """Make one call, and tell whether to go on to the next."""
        try:
            result = await self._request(client, typed)
        except BoxError as error:
            if not self.forgives_errors:
                raise
            output.failure(error.message, error.hint)
            await self.observer.after_failure(error.message)
        else:
            self.printer.show(typed.tool, result)
            said = "\n".join(block.get("text", "") for block in result["content"])
            if not self.reads_stdin:
                self._warn_if_a_login_needs_the_process(said)
            if not result.get("isError"):
                await self.observer.after_success(said)
            else:
                await self.observer.after_failure(said)
                if not self.forgives_errors:
                    return False
        self.observer.begin_next_call()
        return True

    def _warn_if_a_login_needs_the_process(self, said: str) -> None:
        address = find_login_address(said)
        if address and address.callback_port:
            command = shlex.join(["boxd", "call", self.server, *(["--agent", self.agent] if self.agent else []), "-"])
            output.note(f"note: That login ends with this command. To keep it open, type the call in `{command}`.")

    async def _request(self, client: Client, typed: TypedCall) -> dict[str, Any]:
        """Return a call's result. An error that leaves the process running is raised as a BoxError."""
        from mcp.shared.exceptions import MCPError, RequestTimeoutError

        seconds = self.timeout_sec or self.observer.server.get("tool_timeout_sec", REPLY_TIMEOUT_SEC)
        # Progress extends the server's own limit, as it does in the catalog. A `--timeout` is meant as it is given.
        longest_sec = self.timeout_sec or _MAX_TIMEOUTS_WITH_PROGRESS * seconds
        limit_time = asyncio.timeout if self.timeout_sec else self.observer.login_wait.timeout

        async def note_progress(progress: float, total: float | None, message: str | None) -> None:
            # A report can be handled just after the call has ended.
            with contextlib.suppress(RuntimeError):
                postpone(silence, seconds)

        try:
            async with limit_time(longest_sec), limit_time(seconds) as silence:
                result = await client.call_tool(typed.tool, typed.arguments, progress_callback=note_progress)
            return to_json(result)
        except (RequestTimeoutError, TimeoutError):
            raise _no_reply_error(self.server, seconds, is_saved_limit=self.timeout_sec is None) from None
        except MCPError as error:
            if error.data == TOOL_DISABLED:
                raise _disabled_tool_error(self.server, typed.tool, self.agent) from None
            if is_the_servers_answer(error):
                raise servers_failure(self.server, error) from None
            raise


def _with_observed_server(
    name: str,
    agent: str | None,
    observer: ServerObserver,
    use: Callable[[Client], Awaitable[T]],
    *,
    expects_quick_answers: bool,
) -> T:
    """Like `_with_server`, but also tell what the sandbox has refused, and what may lie behind a failure."""

    @contextlib.asynccontextmanager
    async def open_transport() -> AsyncIterator[Any]:
        async with (
            box_client(name, agent=agent, on_progress=observer.on_progress) as streams,
            observer.watching(expects_quick_answers=expects_quick_answers),
        ):
            yield streams

    async def use_once_it_has_answered(client: Client) -> T:
        await observer.warn_of_held_back_dependencies()
        return await use(client)

    try:
        return _with_server(name, open_transport, use_once_it_has_answered)
    except BoxError as error:
        if error.code != "daemon_unavailable":
            said = error.message if error.code == "mcp_error" else ""
            asyncio.run(observer.after_failure(said, already_shown=error.hint))
        raise observer.with_its_command(error) from None
    except KeyboardInterrupt:
        # A server that waits for a refused host is often given up on.
        asyncio.run(observer.after_failure(""))
        raise


def _with_server(name: str, open_transport: Callable[[], Any], use: Callable[[Client], Awaitable[T]]) -> T:
    try:
        return with_client(name, open_transport, use, is_saved=True)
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


def _disabled_tool_error(name: str, tool: str, agent: str | None) -> BoxError:
    if agent:
        # `boxd enable` would not undo the agent's own switch, and would give the tool to every other agent.
        command = shlex.join(["boxd", "agent", "set", agent, "--all-tools", name])
        hint = f"`boxd agent ls` shows the agent's own switches. `{command}` gives it each tool that the server has on."
        return BoxError("mcp_error", "run", f"The tool {tool!r} of {name} is not enabled for the agent {agent}.", hint)
    command = shlex.join(["boxd", "enable", name, tool])
    return BoxError("mcp_error", "run", f"The tool {tool!r} of {name} is not enabled.", f"Run `{command}`.")
