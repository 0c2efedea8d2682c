"""A caller's servers as one MCP server, under the catalog's names."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.server.subscriptions import ListenHandler, PromptsListChanged, ResourcesListChanged, ToolsListChanged
from mcp_types.methods import serialize_server_result

from boxd import __version__
from boxd.api.streamable.replies import Context, as_mcp_errors, passing_on, result_of
from boxd.catalog import apps, calling
from boxd.catalog.calling import CatalogCalls
from boxd.catalog.catalog import Catalog, CatalogEntry, Offer, Selection
from boxd.catalog.formats import FORMATS
from boxd.catalog.kinds import KINDS, PROMPTS, RESOURCES, TEMPLATES, TOOLS, ListKind
from boxd.catalog.resources import Addresses, qualified
from boxd.errors import HELD_TOOLS, BoxdError, NotFoundError, ToolHeldError
from boxd.protocol import versions
from boxd.protocol.messages import METHOD_NOT_FOUND, Message, get_object
from boxd.relay.tool_guard import APPS, held_notice

_EVENTS = {"tools": ToolsListChanged, "prompts": PromptsListChanged, "resources": ResourcesListChanged}
# A server could take another key, such as "Name", for the one that was checked.
_PASSED_ON = ("name", "uri", "ref", "argument", "arguments", "context", "inputResponses", "requestState", "_meta")
_UNCACHED = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


class _Request:
    """One request to the merged server. Its methods give the result for each kind of request."""

    def __init__(self, catalog: Catalog, calls: CatalogCalls, context: Context) -> None:
        assert context.request
        self._catalog = catalog
        self._calls = calls
        self._context = context
        self._scope: Selection = context.request.state.catalog_scope
        self._params = {key: value for key, value in (context.params or {}).items() if key in _PASSED_ON}

    async def list(self, kind: ListKind) -> Message:
        offers = await self._catalog.offers(self._scope, kind)
        items = [(server, item) for server, offer in offers.items() for item in self._served(offer, kind)]
        if kind.capability == "resources":
            addresses = await self._addresses()
            key = kind.identity
            items = [(server, item | {key: addresses.address(server, item[key])}) for server, item in items]
        elif any(offer.pages for offer in offers.values()):
            addresses = await self._addresses()
            items = [(server, _with_page_address(tool, server, addresses)) for server, tool in items]
        page = _UNCACHED | {kind.key: [item for _, item in items]}
        notices = [held_notice(server, offer.held) for server, offer in offers.items() if offer.held]
        return page | {"_meta": {HELD_TOOLS: notices}} if notices else page

    async def call_tool(self) -> Message:
        name = self._name_in_the_catalog(self._params["name"])
        on_event = passing_on(self._context)
        try:
            server, reply = await self._calls.call_tool(
                self._scope, name, lambda _: self._params, on_event, hosts_apps=self._hosts_apps()
            )
        except (NotFoundError, ToolHeldError):
            raise
        except BoxdError as error:  # A model should hear that the tool failed, and go on.
            return calling.error_result(error.message) | {
                "resultType": "complete",
                "_meta": {"boxd/error": error.as_json()},
            }
        result = result_of(reply)
        if self._context.protocol_version != versions.MODERN:
            result = calling.as_tool_result(reply)
        addresses = None
        for block in _objects_in(result, "content"):
            if block.get("type") == "resource_link":
                known = (self._catalog.cached_offers(self._scope, kind) for kind in (RESOURCES, TEMPLATES, TOOLS))
                addresses = addresses or Addresses(*known)
                block["uri"] = addresses.address(server, str(block.get("uri")))
        return result

    async def get_prompt(self) -> Message:
        server, own = await self._catalog.owner(self._scope, PROMPTS, self._params["name"])
        return result_of(await self._ask(server, {"name": own}))

    async def read_resource(self) -> Message:
        address = self._params["uri"]
        server, uri = (await self._addresses()).resolve(address)
        result = result_of(await self._ask(server, {"uri": uri}))
        if address != uri:
            for each in _objects_in(result, "contents"):
                each["uri"] = qualified(server, str(each.get("uri")))
        return result | {"cacheScope": "private"} if "cacheScope" in result else result

    async def complete(self) -> Message:
        reference = self._params["ref"]
        if reference["type"] == "ref/prompt":
            key = "name"
            server, own = await self._catalog.owner(self._scope, PROMPTS, reference["name"])
        else:
            key = "uri"
            server, own = (await self._addresses()).resolve(reference["uri"])
        reply = await self._ask(server, {"ref": reference | {key: own}})
        is_unknown = get_object(reply, "error").get("code") == METHOD_NOT_FOUND
        return {"resultType": "complete", "completion": {"values": []}} if is_unknown else result_of(reply)

    async def listen(self, params: types.SubscriptionsListenRequestParams) -> types.SubscriptionsListenResult:
        params.notifications.resource_subscriptions = None
        return await ListenHandler(_Bus(self._catalog, self._scope))(self._context, params)

    async def _ask(self, server: str, changes: Message) -> Message:
        method = self._context.method
        on_event = passing_on(self._context)
        return await self._calls.ask(server, self._scope.caller, method, self._params | changes, on_event)

    async def _addresses(self) -> Addresses:
        asked = (self._catalog.offers(self._scope, kind) for kind in (RESOURCES, TEMPLATES, TOOLS))
        return Addresses(*await asyncio.gather(*asked))

    def _hosts_apps(self) -> bool:
        """Whether the client has the MCP Apps extension, and so knows which tools to keep from its model."""
        capabilities = self._context.session.client_capabilities
        return bool(capabilities and APPS in (capabilities.extensions or {}))

    def _name_in_the_catalog(self, name: str) -> str:
        """An app's page calls a tool by its server's own name, which counts if just one server with pages has it."""
        if name.startswith("mcp__") or not self._hosts_apps():
            return name
        offers = self._catalog.cached_offers(self._scope, TOOLS).values()
        entries = (entry for offer in offers if offer.pages for entry in (offer.entries | offer.for_apps).values())
        matches = [each for each in entries if each.definition["name"] == name]
        return matches[0].name if len(matches) == 1 and apps.is_visible_to("app", matches[0].definition) else name

    def _served(self, offer: Offer, kind: ListKind) -> Iterator[Message]:
        """One entry that a client's SDK rejects would cost it the whole list."""
        entries = offer.entries | offer.for_apps if self._hosts_apps() else offer.entries
        for entry in entries.values():
            page = self.fitted(_UNCACHED | {kind.key: [_definition(entry, kind)]})
            with contextlib.suppress(ValueError):
                yield serialize_server_result(kind.method, self._context.protocol_version, page)[kind.key][0]

    def fitted(self, result: Message) -> Message:
        """The result as the client's protocol version wants it, and without the name of the server behind it."""
        if self._context.protocol_version != versions.MODERN:
            return versions.for_legacy(result)
        return result | {
            "_meta": {key: value for key, value in get_object(result, "_meta").items() if key != versions.SERVER}
        }


def _objects_in(result: Message, key: str) -> list[Message]:
    """The objects in the list under `key`. A server may have put anything there."""
    items = result.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _definition(entry: CatalogEntry, kind: ListKind) -> Message:
    if kind is TOOLS:
        return FORMATS["mcp"].tool(entry)
    meta = get_object(entry.definition, "_meta") | {"boxd/server": entry.server}
    return entry.definition | {kind.identity: entry.name, "_meta": meta}


def _with_page_address(tool: Message, server: str, addresses: Addresses) -> Message:
    page = apps.page_of(tool)
    return apps.with_page(tool, addresses.address(server, page)) if page else tool


class _Bus:
    """The changes to one caller's lists."""

    def __init__(self, catalog: Catalog, scope: Selection) -> None:
        self._catalog = catalog
        self._scope = scope

    async def publish(self, event: object) -> None:
        raise NotImplementedError("Its events come from the catalog.")

    def subscribe(self, listener: Callable[[Any], None]) -> Callable[[], None]:
        return self._catalog.watch(self._scope, lambda capability: listener(_EVENTS[capability]()))


def make_server(catalog: Catalog, calls: CatalogCalls) -> Server[Any]:
    """An MCP server that answers from the catalog. The HTTP request's `state.catalog_scope` says from which part."""
    # With no way to look up a tool's schema, the SDK would list every tool before each call to check its headers.
    server: Server[Any] = Server("boxd", version=__version__, get_tool_input_schema=lambda name: None)

    def add(method: str, params_type: type[Any], answer: Callable[[_Request], Awaitable[Message]]) -> None:
        async def handle(context: Context, params: object) -> Message:
            with as_mcp_errors():
                request = _Request(catalog, calls, context)
                return request.fitted(await answer(request))

        server.add_request_handler(method, params_type, handle)

    for kind in KINDS:
        add(kind.method, types.PaginatedRequestParams, partial(_Request.list, kind=kind))
    add("tools/call", types.CallToolRequestParams, _Request.call_tool)
    add("prompts/get", types.GetPromptRequestParams, _Request.get_prompt)
    add("resources/read", types.ReadResourceRequestParams, _Request.read_resource)
    add("completion/complete", types.CompleteRequestParams, _Request.complete)
    server.add_request_handler(
        versions.LISTEN,
        types.SubscriptionsListenRequestParams,
        lambda ctx, params: _Request(catalog, calls, ctx).listen(params),
    )
    return server
