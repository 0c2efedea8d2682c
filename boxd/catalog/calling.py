"""Runs a tool by the name that it has in the catalog, and passes other requests on to the catalog's servers."""

import contextlib
import shlex
from collections.abc import Callable
from typing import NamedTuple

from boxd.catalog.catalog import Catalog, Selection, unknown_name_error
from boxd.catalog.entry_texts import work_on_entry
from boxd.catalog.kinds import TOOLS
from boxd.catalog.list_cache import Listing
from boxd.catalog.listings import Listings
from boxd.catalog.long_results import begins_with
from boxd.catalog.names import NameOwner
from boxd.catalog.offers import CatalogEntry, Offer
from boxd.catalog.server_request import Audience, ServerRequest
from boxd.catalog.time_limit import TimeLimit
from boxd.errors import BoxdError, NotFoundError
from boxd.protocol.messages import Message, get_object
from boxd.protocol.trace_context import TraceContext
from boxd.registry.agents import Caller
from boxd.registry.servers import Servers
from boxd.relay.calls import CallAttempt
from boxd.relay.connector import Connector
from boxd.relay.shared_client import SharedClient
from boxd.relay.tool_guard import held_error
from boxd.telemetry.history import History


class ToolReply(NamedTuple):
    """A server's JSON-RPC reply to a call, and which server that was."""

    server: str
    reply: Message


class CatalogCalls:
    """Sends the catalog's requests to servers. Each is bounded by a `TimeLimit`.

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
        audience: Audience | None = None,
        *,
        hosts_apps: bool = False,
        context: TraceContext | None = None,
        keeps_bulk: bool = False,
    ) -> ToolReply:
        """Run a tool, starting its server if need be. `params_for` makes the call's params once the tool is known.

        Only a caller that `hosts_apps` may call the tools that are for the pages of MCP Apps. With `keeps_bulk`,
        the result's content is left unparsed if it is large.
        """
        caller = selection.caller
        audience = audience or Audience()
        attempt = CallAttempt(self._history, None, caller.agent, name)
        attempt.context = context or {}
        try:
            with attempt.recorded(), contextlib.ExitStack() as joined:
                owner = await self._find_owner(selection, name, audience, attempt, joined)

                # The tool is checked twice. First by the kept list, so that a refusal starts nothing.
                kept = await self._kept_tools(owner.server, caller)
                if kept:
                    await self._require_offered(kept, name, owner, caller, hosts_apps=hosts_apps)

                # Then by the list of the process that would run it. The time limit begins once that process runs.
                client = await self._join(owner.server, caller, audience, joined)
                limit = TimeLimit(self._servers, owner.server)
                async with limit.enforced(client):
                    live = await self._listings.fetch(owner.server, caller, TOOLS)
                    offer = await self._require_offered(live, name, owner, caller, hosts_apps=hosts_apps)

                    params = await work_on_entry(offer, name, params_for) | {"name": owner.own_name}
                    params["_meta"] = get_object(params, "_meta") | attempt.context
                    request = ServerRequest(client, limit, audience, keeps_bulk=keeps_bulk)
                    return ToolReply(owner.server, await request.send("tools/call", params, attempt))
        except BoxdError as error:
            raise error.shown(with_log=caller.admin) from None

    async def ask(self, server: str, caller: Caller, method: str, params: Message, audience: Audience) -> Message:
        """Send a server a request that is not a tool's call, such as `prompts/get`, and give its reply.

        The result's content is left unparsed if it is large.
        """
        with contextlib.ExitStack() as joined:
            client = await self._join(server, caller, audience, joined)
            limit = TimeLimit(self._servers, server)
            async with limit.enforced(client):
                return await ServerRequest(client, limit, audience, keeps_bulk=True).send(method, params)

    async def _find_owner(
        self, selection: Selection, name: str, audience: Audience, attempt: CallAttempt, joined: contextlib.ExitStack
    ) -> NameOwner:
        """Find the tool's server and own name. `attempt` learns each as soon as it is known, for the call history."""
        candidates = self._catalog.possible_owners(selection, TOOLS, name)
        if len(candidates) == 1 and not self._listings.cached_if_stopped(candidates[0], selection.caller, TOOLS):
            # The name has not been given yet, so the server must be listed. It is joined first, or one process would
            # be started to list the tool, and another to run it.
            attempt.server = candidates[0]
            await self._join(candidates[0], selection.caller, audience, joined)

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

    async def _join(
        self, server: str, caller: Caller, audience: Audience, joined: contextlib.ExitStack
    ) -> SharedClient:
        """Be a client of the caller's process until `joined` is closed, and wait until that process runs."""
        client = joined.enter_context(self._connector.share(server, caller))
        await client.wait_until_ready_for_a_call(can_answer=audience.answerer is not None)
        return client

    async def _require_offered(
        self, tools: Listing, name: str, owner: NameOwner, caller: Caller, *, hosts_apps: bool
    ) -> Offer:
        """Give the offer of that list, or raise why the caller may not run the tool by it."""
        offer = await self._catalog.offer(owner.server, TOOLS, tools)
        is_enabled = self._catalog.tool_filter(owner.server, caller)
        if is_enabled and not is_enabled(owner.own_name):
            raise unknown_name_error(TOOLS, name)
        if owner.own_name in offer.held:
            raise held_error(owner.server, name)
        if owner.own_name in offer.need_tasks:
            command = f"boxd run {shlex.quote(owner.server)}"
            raise NotFoundError(
                f"The tool {name} can only be run as a task, and the catalog runs no tasks.",
                f"Connect a client that has tasks to the server itself, as with `{command}`.",
            )
        if name not in offer.entries and not (hosts_apps and name in offer.for_apps):
            raise unknown_name_error(TOOLS, name)
        return offer


def as_tool_result(reply: Message) -> Message:
    """Turn any reply to a call into a tool's result, which always has `content` and `isError`.

    An error of the protocol's, such as for wrong arguments, is put where a model can read it.
    """
    if "error" in reply:
        return error_result(str(get_object(reply, "error").get("message")))

    result = dict(get_object(reply, "result"))
    if result.pop("resultType", "complete") != "complete":
        return error_result("The tool asked for more input, which only an MCP client can give.")

    if not isinstance(result.get("content"), list) and not begins_with(result.get("content"), b"["):
        result["content"] = []
    result["isError"] = bool(result.get("isError"))
    return result


def failure_result(error: BoxdError) -> Message:
    """Make the result of a call that boxd could not carry out."""
    return error_result(error.text_for_clients)


def error_result(text: str) -> Message:
    """Make the result of a tool that has failed, with that text for the model."""
    return {"content": [{"type": "text", "text": text}], "isError": True}
