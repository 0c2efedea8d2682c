"""Presents a caller's servers as one MCP server, in which tools and prompts have the catalog's names."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine
from functools import partial
from typing import Any, TypeVar

from mcp import types
from mcp.server import Server
from mcp.server.subscriptions import ListenHandler, PromptsListChanged, ResourcesListChanged, ToolsListChanged

from boxd import __version__
from boxd.api.streamable.merged_insertions import Insertion, insert, stand_in_for
from boxd.api.streamable.merged_lists import UNCACHED, MergedList
from boxd.api.streamable.merged_questions import InputRequiredError, MergedQuestions
from boxd.api.streamable.replies import Context, as_mcp_errors, result_of
from boxd.catalog import apps, calling
from boxd.catalog.calling import CatalogCalls
from boxd.catalog.catalog import Catalog, Selection
from boxd.catalog.kinds import KINDS, PROMPTS, RESOURCES, TEMPLATES, TOOLS, ListKind
from boxd.catalog.long_results import mentions
from boxd.catalog.resources import Addresses, qualified
from boxd.catalog.server_request import Audience
from boxd.errors import HELD_TOOLS, BoxdError, InvalidRequestError, NotFoundError, ToolHeldError
from boxd.protocol import versions
from boxd.protocol.long_text import Bulk
from boxd.protocol.messages import METHOD_NOT_FOUND, Message, get_object
from boxd.protocol.text_reader import without_bulk
from boxd.protocol.trace_context import context_of
from boxd.relay.tool_guard import APPS, held_notice
from boxd.tasks import Tasks

T = TypeVar("T", bound=calling.ToolReply | Message)

_CHANGE_EVENTS = {"tools": ToolsListChanged, "prompts": PromptsListChanged, "resources": ResourcesListChanged}
# Only these are passed on, since a server could take another key,
# such as "Name", for the one that was checked.
_FORWARDED_PARAMS = (
    "name",
    "uri",
    "ref",
    "argument",
    "arguments",
    "context",
    "inputResponses",
    "requestState",
    "_meta",
)
_KINDS_WITH_URIS = (RESOURCES, TEMPLATES, TOOLS)
_MAX_HELD_NOTICES = 100


class _MergedRequest:
    """One request to the merged server. Its methods give the result for each kind of request."""

    def __init__(self, catalog: Catalog, calls: CatalogCalls, questions: MergedQuestions, context: Context) -> None:
        assert context.request
        self._catalog = catalog
        self._calls = calls
        self._questions = questions
        self._context = context
        self._request = context.request
        self._selection: Selection = context.request.state.selection
        self._params = {key: value for key, value in (context.params or {}).items() if key in _FORWARDED_PARAMS}
        # The SDK is not given the arguments of a long call. See `read_mcp_body`.
        if hasattr(context.request.state, "long_arguments"):
            self._params["arguments"] = context.request.state.long_arguments
            # The SDK keeps a session's last request for as long as the session is idle.
            del context.request.state.long_arguments

    async def discover(self, capabilities: types.ServerCapabilities) -> Message:
        """Answer `server/discover`."""
        result: Message = UNCACHED | {
            "supportedVersions": [versions.MODERN],
            "capabilities": capabilities.model_dump(by_alias=True, mode="json", exclude_none=True),
        }
        instructions = await self._catalog.instructions(self._selection)
        return result | {"instructions": instructions} if instructions else result

    async def list_entries(self, kind: ListKind) -> Message:
        """Answer a request for a list, with all of it on one page."""
        offers = await self._catalog.offers(self._selection, kind)
        has_uris = kind.capability == "resources" or any(offer.pages for offer in offers.values())
        merged = MergedList(
            texts=self._catalog.texts,
            kind=kind,
            offers=offers,
            addresses=await self._addresses() if has_uris else None,
            protocol_version=self._context.protocol_version,
            hosts_apps=self._hosts_apps(),
        )
        insert(self._request, Insertion(re.compile(rb'"%b":\[\]' % kind.key.encode()), merged.pieces()))

        page: Message = UNCACHED | {kind.key: []}
        notices = [held_notice(server, offer.held) for server, offer in offers.items() if offer.held]
        if notices:
            page["_meta"] = {HELD_TOOLS: notices[:_MAX_HELD_NOTICES]}
        return page

    async def call_tool(self) -> Message:
        """Answer `tools/call`."""
        name = await self._name_in_the_catalog(self._params["name"])
        call = partial(
            self._calls.call_tool,
            self._selection,
            name,
            lambda _: self._params,
            hosts_apps=self._hosts_apps(),
            context=context_of(self._params),
            keeps_bulk=True,
        )
        try:
            server, reply = await self._run(call)
            await self._put_in_stand_ins(get_object(reply, "result"))
        except (InvalidRequestError, NotFoundError, ToolHeldError):
            raise
        except BoxdError as error:
            # As a result, the failure reaches the model, which can then go on without the tool.
            failure = calling.failure_result(error)
            return failure | {"resultType": "complete", "_meta": {"boxd/error": error.as_json()}}

        result = result_of(reply)
        if self._context.protocol_version != versions.MODERN:
            result = calling.as_tool_result(reply)
        await self._readdress_links(server, result)
        return result

    async def get_prompt(self) -> Message:
        """Answer `prompts/get`."""
        server, own_name = await self._catalog.owner(self._selection, PROMPTS, self._params["name"])
        return result_of(await self._ask(server, {"name": own_name}))

    async def read_resource(self) -> Message:
        """Answer `resources/read`."""
        address = self._params["uri"]
        addresses = await self._addresses([address])
        server, uri = addresses.resolve(address)
        result = result_of(await self._ask(server, {"uri": uri}, keeps_bulk=address == uri))
        if address != uri:
            for each in _objects_in(result, "contents"):
                each["uri"] = qualified(server, str(each.get("uri")))
        if "cacheScope" in result:
            return result | {"cacheScope": "private"}
        return result

    async def complete(self) -> Message:
        """Answer `completion/complete`. A server that does not know the method has no completions."""
        reference = self._params["ref"]
        if reference["type"] == "ref/prompt":
            key = "name"
            server, own_name = await self._catalog.owner(self._selection, PROMPTS, reference["name"])
        else:
            key = "uri"
            addresses = await self._addresses([reference["uri"]])
            server, own_name = addresses.resolve(reference["uri"])
        reply = await self._ask(server, {"ref": reference | {key: own_name}})
        if get_object(reply, "error").get("code") == METHOD_NOT_FOUND:
            return {"resultType": "complete", "completion": {"values": []}}
        return result_of(reply)

    async def listen(self, params: types.SubscriptionsListenRequestParams) -> types.SubscriptionsListenResult:
        """Answer `subscriptions/listen`. A client can hear of changes to the lists, but not to single resources."""
        params.notifications.resource_subscriptions = None
        return await ListenHandler(_ListChangeBus(self._catalog, self._selection))(self._context, params)

    async def _ask(self, server: str, changes: Message, *, keeps_bulk: bool = True) -> Message:
        """Send the request on to a server, with these of its parameters replaced, and return the reply.

        With `keeps_bulk`, its large parts are stand-ins.
        """
        method = self._context.method
        ask = partial(self._calls.ask, server, self._selection.caller, method, self._params | changes)
        reply = await self._run(ask)
        if not keeps_bulk:
            return await without_bulk(reply)
        await self._put_in_stand_ins(get_object(reply, "result"))
        return reply

    async def _run(self, work: Callable[[Audience], Coroutine[Any, Any, T]]) -> T:
        return await self._questions.run(self._context, self._selection, work)

    async def _addresses(self, only: Collection[str] | None = None) -> Addresses:
        resources, templates, tools = await asyncio.gather(
            *(self._catalog.offers(self._selection, kind) for kind in _KINDS_WITH_URIS)
        )
        return await Addresses.of(resources, templates, tools, only)

    async def _put_in_stand_ins(self, result: Message) -> None:
        """Keep the large parts of a result from the SDK, unless they have links that need an address."""
        content = result.get("content")
        if isinstance(content, Bulk) and await mentions(content, b"resource_link"):
            result |= await without_bulk({"content": content})
        for key, value in result.items():
            if isinstance(value, Bulk):
                result[key] = stand_in_for(self._request, key, value)

    async def _readdress_links(self, server: str, result: Message) -> None:
        """Give each resource link in a tool's result the address by which the client can read it."""
        links = [block for block in _objects_in(result, "content") if block.get("type") == "resource_link"]
        if not links:
            return
        resources, templates, tools = [
            await self._catalog.cached_offers(self._selection, kind) for kind in _KINDS_WITH_URIS
        ]
        addresses = await Addresses.of(resources, templates, tools, {str(link.get("uri")) for link in links})
        for link in links:
            link["uri"] = addresses.address(server, str(link.get("uri")))

    def _hosts_apps(self) -> bool:
        """Whether the client has the MCP Apps extension, and so knows which tools to keep from its model."""
        capabilities = self._context.session.client_capabilities
        return bool(capabilities and APPS in (capabilities.extensions or {}))

    async def _name_in_the_catalog(self, name: str) -> str:
        """Return the catalog's name for the tool that a client calls.

        An app's page calls a tool by its server's own name. That is accepted if just one server with pages has it.
        """
        if name.startswith("mcp__") or not self._hosts_apps():
            return name

        offers = await self._catalog.cached_offers(self._selection, TOOLS)
        matches = []
        for offer in offers.values():
            if offer.pages:
                entries = offer.entries | offer.for_apps
                matches += [(offer, given) for given, own_name in entries.items() if own_name == name]
        if len(matches) != 1:
            return name
        offer, given = matches[0]
        return given if apps.is_visible_to("app", offer.entry(given).definition) else name

    def fit_to_client(self, result: Message) -> Message:
        """The result as the client's protocol version wants it, and without the name of the server behind it."""
        if self._context.protocol_version != versions.MODERN:
            return versions.for_legacy(result)
        meta = {key: value for key, value in get_object(result, "_meta").items() if key != versions.SERVER_KEY}
        return result | {"_meta": meta}


def _objects_in(result: Message, key: str) -> list[Message]:
    """The objects in the list under `key`. A server may have put anything there."""
    items = result.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


class _ListChangeBus:
    """The changes to one caller's lists, in the form that the SDK's `ListenHandler` subscribes to."""

    def __init__(self, catalog: Catalog, selection: Selection) -> None:
        self._catalog = catalog
        self._selection = selection

    async def publish(self, event: object) -> None:
        raise NotImplementedError("Its events come from the catalog.")

    def subscribe(self, listener: Callable[[Any], None]) -> Callable[[], None]:
        return self._catalog.watch(self._selection, lambda capability: listener(_CHANGE_EVENTS[capability]()))


def make_server(catalog: Catalog, calls: CatalogCalls) -> Server[Any]:
    """An MCP server that answers from the catalog. The HTTP request's `state.selection` says from which part."""
    tasks = Tasks()
    questions = MergedQuestions(tasks)

    @contextlib.asynccontextmanager
    async def lifespan(server: Server[Any]) -> AsyncIterator[Message]:
        try:
            yield {}
        finally:
            await tasks.close()

    # With no way to look up a tool's schema, the SDK would list every tool before each call to check its headers.
    server: Server[Any] = Server(
        "boxd", version=__version__, lifespan=lifespan, get_tool_input_schema=lambda name: None
    )
    # Its tracing would send tools' names and unmasked errors to whatever collector the host is set up for.
    server.middleware.clear()

    def add(method: str, params_type: type[Any], answer: Callable[[_MergedRequest], Awaitable[Message]]) -> None:
        async def handle(context: Context, params: object) -> Message:
            with as_mcp_errors():
                request = _MergedRequest(catalog, calls, questions, context)
                try:
                    return request.fit_to_client(await answer(request))
                except InputRequiredError as questions_first:
                    return questions_first.result

        server.add_request_handler(method, params_type, handle)

    for kind in KINDS:
        add(kind.method, types.PaginatedRequestParams, partial(_MergedRequest.list_entries, kind=kind))
    add("tools/call", types.CallToolRequestParams, _MergedRequest.call_tool)
    add("prompts/get", types.GetPromptRequestParams, _MergedRequest.get_prompt)
    add("resources/read", types.ReadResourceRequestParams, _MergedRequest.read_resource)
    add("completion/complete", types.CompleteRequestParams, _MergedRequest.complete)
    server.add_request_handler(
        versions.LISTEN,
        types.SubscriptionsListenRequestParams,
        lambda ctx, params: _MergedRequest(catalog, calls, questions, ctx).listen(params),
    )
    capabilities = server.get_capabilities(protocol_version=versions.MODERN)
    add("server/discover", types.RequestParams, partial(_MergedRequest.discover, capabilities=capabilities))
    return server
