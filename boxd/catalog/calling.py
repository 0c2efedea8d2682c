"""Runs a tool by the name that it has in the catalog, and passes other requests on to the catalog's servers."""

import asyncio
import contextlib
import shlex
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from boxd import clock
from boxd.catalog.catalog import Catalog, CatalogEntry, Selection, unknown_name_error
from boxd.catalog.failures import raise_if_relay_failed
from boxd.catalog.kinds import TOOLS
from boxd.catalog.list_cache import Listing
from boxd.catalog.listings import Listings
from boxd.catalog.names import NameOwner
from boxd.errors import BoxdError, NotFoundError, ToolTimeoutError
from boxd.model.server import TOOL_TIMEOUT_SEC
from boxd.protocol.messages import Message, get_object
from boxd.protocol.trace_context import TraceContext
from boxd.protocol.versions import ENVELOPE
from boxd.registry.agents import Caller
from boxd.registry.servers import Servers
from boxd.relay.calls import CallAttempt
from boxd.relay.connector import Connector
from boxd.relay.shared_client import SharedClient
from boxd.relay.tool_guard import held_error
from boxd.telemetry.history import History

# It is given each notification that the server sends about a request before the reply, such as of its progress.
OnEvent = Callable[[Message], Awaitable[None]]


class ToolReply(NamedTuple):
    """A server's JSON-RPC reply to a call, and which server that was."""

    server: str
    reply: Message


class CatalogCalls:
    """Sends the catalog's requests to servers. Each is bounded by its server's `tool_timeout_sec`.

    An error of the server's is in the reply. Whatever keeps the server from answering is raised.
    """

    def __init__(
        self, *, servers: Servers, connector: Connector, listings: Listings, catalog: Catalog, history: History
    ) -> None:
        self._servers = servers
        self._connector = connector
        self._listings = listings
        self._catalog = catalog
        self._history = history

    async def call_tool(
        self,
        selection: Selection,
        name: str,
        params_for: Callable[[CatalogEntry], Message],
        on_event: OnEvent | None = None,
        *,
        hosts_apps: bool = False,
        context: TraceContext | None = None,
    ) -> ToolReply:
        """Run a tool, starting its server if need be. `params_for` makes the call's params once the tool is known.

        Only a caller that `hosts_apps` may call the tools that are for the pages of MCP Apps.
        """
        caller = selection.caller
        attempt = CallAttempt(self._history, None, caller.agent, name)
        attempt.context = context or {}
        try:
            with attempt.recorded(), contextlib.ExitStack() as joined:
                owner = await self._find_owner(selection, name, attempt, joined)

                # The tool is checked twice. First by the kept list, so that a refusal starts nothing.
                kept = await self._kept_tools(owner.server, caller)
                if kept:
                    self._require_offered(kept, name, owner, hosts_apps=hosts_apps)

                # Then by the list of the process that would run it. The time limit begins once that process runs.
                client = await self._join(owner.server, caller, joined)
                with self._time_limit(owner.server) as seconds:
                    deadline = clock.now() + seconds
                    async with asyncio.timeout_at(deadline):
                        live = await self._listings.fetch(owner.server, caller, TOOLS)
                    entry = self._require_offered(live, name, owner, hosts_apps=hosts_apps)

                    params = _with_envelope(params_for(entry) | {"name": owner.own_name})
                    params["_meta"] |= attempt.context
                    reply = await client.ask("tools/call", params, deadline - clock.now(), on_event, attempt=attempt)

                raise_if_relay_failed(reply)
                return ToolReply(owner.server, reply)
        except BoxdError as error:
            raise error.shown(with_log=caller.admin) from None

    async def ask(self, server: str, caller: Caller, method: str, params: Message, on_event: OnEvent | None) -> Message:
        """Send a server a request that is not a tool's call, such as `prompts/get`, and give its reply."""
        with self._connector.share(server, caller) as client, self._time_limit(server) as seconds:
            reply = await client.ask(method, _with_envelope(params), seconds, on_event)
        raise_if_relay_failed(reply)
        return reply

    async def _find_owner(
        self, selection: Selection, name: str, attempt: CallAttempt, joined: contextlib.ExitStack
    ) -> NameOwner:
        """Find the tool's server and own name. `attempt` learns each as soon as it is known, for the call history."""
        candidates = self._catalog.possible_owners(selection, TOOLS, name)
        if len(candidates) == 1 and not self._listings.cached_if_stopped(candidates[0], selection.caller, TOOLS):
            # The name has not been given yet, so the server must be listed. It is joined first, or one process would
            # be started to list the tool, and another to run it.
            attempt.server = candidates[0]
            await self._join(candidates[0], selection.caller, joined)

        owner = await self._catalog.owner(selection, TOOLS, name)
        attempt.server = owner.server
        attempt.tool = owner.own_name
        return owner

    async def _kept_tools(self, server: str, caller: Caller) -> Listing | None:
        """The kept tools of a server that is stopped, unless an edit of its source has outdated them."""
        if not self._listings.cached_if_stopped(server, caller, TOOLS):
            return None
        await self._listings.follow_sources([server], caller)
        return self._listings.cached_if_stopped(server, caller, TOOLS)

    async def _join(self, server: str, caller: Caller, joined: contextlib.ExitStack) -> SharedClient:
        """Be a client of the caller's process until `joined` is closed, and wait until that process runs."""
        client = joined.enter_context(self._connector.share(server, caller))
        await client.wait_until_ready()
        return client

    def _require_offered(self, tools: Listing, name: str, owner: NameOwner, *, hosts_apps: bool) -> CatalogEntry:
        """Give the tool's entry by that list, or raise why the caller may not run it."""
        offer = self._catalog.offer(owner.server, TOOLS, tools)
        if owner.own_name in offer.held:
            raise held_error(owner.server, name)
        if owner.own_name in offer.need_tasks:
            command = f"boxd run {shlex.quote(owner.server)}"
            raise NotFoundError(
                f"The tool {name} can only be run as a task, and the catalog runs no tasks.",
                f"Connect a client that has tasks to the server itself, as with `{command}`.",
            )
        if hosts_apps and name in offer.for_apps:
            return offer.for_apps[name]
        if name not in offer.entries:
            raise unknown_name_error(TOOLS, name)
        return offer.entries[name]

    @contextlib.contextmanager
    def _time_limit(self, server: str) -> Iterator[float]:
        """Give the seconds that a request to the server may take. The block enforces them, and this words the error."""
        seconds = self._servers.get(server).tool_timeout_sec or TOOL_TIMEOUT_SEC
        try:
            yield seconds
        except TimeoutError:
            raise ToolTimeoutError(
                f"The call was cancelled, having had no answer in {seconds:g} s.",
                f"If it is only slow, run `boxd edit {shlex.quote(server)} --tool-timeout {2 * seconds:g}`.",
            ) from None


def as_tool_result(reply: Message) -> Message:
    """Turn any reply to a call into a tool's result, which always has `content` and `isError`.

    An error of the protocol's, such as for wrong arguments, is put where a model can read it.
    """
    if "error" in reply:
        return error_result(str(get_object(reply, "error").get("message")))

    result = dict(get_object(reply, "result"))
    if result.pop("resultType", "complete") != "complete":
        return error_result("The tool asked for more input, which only an MCP client can give.")

    if not isinstance(result.get("content"), list):
        result["content"] = []
    result["isError"] = bool(result.get("isError"))
    return result


def error_result(text: str) -> Message:
    """Make the result of a tool that has failed, with that text for the model."""
    return {"content": [{"type": "text", "text": text}], "isError": True}


def _with_envelope(params: Message) -> Message:
    """Add boxd's own protocol version and capabilities to a request, where its caller has given none."""
    return params | {"_meta": ENVELOPE | get_object(params, "_meta")}
