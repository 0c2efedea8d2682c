"""Runs a tool, gets a prompt or reads a resource, by the name that it has in the catalog."""

import asyncio
import contextlib
import shlex
from collections.abc import Awaitable, Callable, Iterator

from boxd import clock
from boxd.catalog.catalog import Catalog, CatalogEntry, Offer, Selection, unknown
from boxd.catalog.pages import TOOLS, boxd_error
from boxd.errors import BoxdError, NotFoundError, ToolTimeoutError
from boxd.model.server import TOOL_TIMEOUT_SEC
from boxd.protocol.messages import Message, get_object
from boxd.protocol.versions import ENVELOPE
from boxd.relay.calls import Attempt
from boxd.relay.shared_process import SharedClient
from boxd.relay.tool_guard import held_error

OnEvent = Callable[[Message], Awaitable[None]]


async def call_tool(
    catalog: Catalog,
    scope: Selection,
    name: str,
    params_for: Callable[[CatalogEntry], Message],
    on_event: OnEvent | None = None,
    *,
    hosts_apps: bool = False,
) -> tuple[str, Message]:
    """The server, and its reply. What keeps the server from answering is raised.

    Only a caller that `hosts_apps` may call the tools that are for the pages of MCP Apps.
    """
    caller = scope.caller
    attempt = Attempt(catalog.history, None, caller.agent, name)
    try:
        with attempt.recorded(), contextlib.ExitStack() as seats:
            likely = catalog.could_have(scope, TOOLS, name)
            if len(likely) == 1 and not catalog.listings.at_hand(likely[0], caller, TOOLS):
                attempt.server = likely[0]
                seat = seats.enter_context(catalog.connector.share(likely[0], caller))
                await seat.wait_until_ready()  # Or one process would list the tool, and another run it.
            server, own = await catalog.owner(scope, TOOLS, name)
            attempt.server = server
            attempt.tool = own
            # First by the kept list, so that a refusal starts nothing. Then by that of the process that would run it.
            if catalog.listings.at_hand(server, caller, TOOLS):
                await catalog.listings.follow_sources([server], caller)
            if kept := catalog.listings.at_hand(server, caller, TOOLS):
                _offered(catalog.offer(server, TOOLS, kept), server, name, own, hosts_apps=hosts_apps)
            seat = seats.enter_context(catalog.connector.share(server, caller))
            await seat.wait_until_ready()
            with _in_time(catalog, server) as seconds:
                deadline = clock.now() + seconds
                listing = await asyncio.wait_for(catalog.listings.one(server, caller, TOOLS), seconds)
            entry = _offered(catalog.offer(server, TOOLS, listing), server, name, own, hosts_apps=hosts_apps)
            params = params_for(entry) | {"name": own}
            left = deadline - clock.now()
            return server, await _ask(catalog, seat, "tools/call", params, on_event, left, attempt)
    except BoxdError as error:
        raise error.shown(with_log=caller.admin) from None


async def ask(
    catalog: Catalog, scope: Selection, server: str, method: str, params: Message, on_event: OnEvent | None
) -> Message:
    with catalog.connector.share(server, scope.caller) as seat:
        return await _ask(catalog, seat, method, params, on_event)


def as_tool_result(reply: Message) -> Message:
    """An error of the protocol's, such as for wrong arguments, is put where a model can read it."""
    result = get_object(reply, "result")
    if "error" in reply:
        return error_result(str(get_object(reply, "error").get("message")))
    if result.get("resultType", "complete") != "complete":
        return error_result("The tool asked for more input, which only an MCP client can give.")
    plain = {key: value for key, value in result.items() if key != "resultType"}
    return plain | {
        "content": content if isinstance(content := result.get("content"), list) else [],
        "isError": bool(result.get("isError")),
    }


def error_result(text: str) -> Message:
    return {"content": [{"type": "text", "text": text}], "isError": True}


def _offered(offer: Offer, server: str, name: str, own: str, *, hosts_apps: bool) -> CatalogEntry:
    if own in offer.held:
        raise held_error(server, name)
    if own in offer.need_tasks:
        raise NotFoundError(
            f"The tool {name} can only be run as a task, and the catalog runs no tasks.",
            f"Connect a client that has tasks to the server itself, as with `boxd run {shlex.quote(server)}`.",
        )
    if hosts_apps and name in offer.for_apps:
        return offer.for_apps[name]
    if name not in offer.entries:
        raise unknown(TOOLS, name)
    return offer.entries[name]


async def _ask(
    catalog: Catalog,
    seat: SharedClient,
    method: str,
    params: Message,
    on_event: OnEvent | None,
    left: float | None = None,
    attempt: Attempt | None = None,
) -> Message:
    params = params | {"_meta": ENVELOPE | get_object(params, "_meta")}
    with _in_time(catalog, seat.shared.key.server) as seconds:
        reply = await seat.ask(method, params, left or seconds, on_event, attempt=attempt)
    if error := boxd_error(reply):
        raise error
    return reply


@contextlib.contextmanager
def _in_time(catalog: Catalog, server: str) -> Iterator[float]:
    seconds = catalog.spec_of(server).tool_timeout_sec or TOOL_TIMEOUT_SEC
    try:
        yield seconds
    except TimeoutError:
        raise ToolTimeoutError(
            f"The call was cancelled, having had no answer in {seconds:g} s.", "Raise the server's tool_timeout_sec."
        ) from None
