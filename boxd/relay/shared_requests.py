"""One request of a shared process's client: whether it may be passed on, and how it and its reply are translated."""

from dataclasses import dataclass

from boxd.errors import ProtocolError
from boxd.protocol import versions
from boxd.protocol.messages import (
    METHOD_NOT_FOUND,
    Message,
    boxd_error_reply,
    error_reply,
    get_object,
    result_reply,
    with_meta,
    without_keys,
)
from boxd.protocol.request_ids import ClientRequest
from boxd.protocol.subscriptions import (
    SUBSCRIBE,
    UNSUBSCRIBE,
    Interest,
    restamped,
)
from boxd.protocol.tool_filters import has_respelt_key, is_a_listing, requires_tasks
from boxd.protocol.versions import LISTEN, Greeting

MAX_OPEN_FOR_A_CLIENT = 1000
# What is remembered of a client must have a bound in size too: all the URIs that it has subscribed to, and each method.
MAX_SUBSCRIBED_CHARS = 256 * 1024
_MAX_METHOD_CHARS = 256

_LEGACY_METHODS = {"ping", "logging/setLevel", SUBSCRIBE, UNSUBSCRIBE}
_MODERN_METHODS = {"server/discover", LISTEN}
_COMMON_METHODS = {
    "tools/list",
    "tools/call",
    "prompts/list",
    "prompts/get",
    "resources/list",
    "resources/templates/list",
    "resources/read",
    "completion/complete",
}
_KNOWN_METHODS = _LEGACY_METHODS | _MODERN_METHODS | _COMMON_METHODS

_NEEDS_INPUT = ProtocolError(
    "The server asked for input, which a client of a shared process can give only in MCP 2026-07-28.",
    "Use such a client, or run `boxd edit NAME --sharing per_client` with the server's name.",
)


@dataclass(slots=True, kw_only=True)
class SharedRequest(ClientRequest):
    """A client's request, with what is needed to translate its reply."""

    method: str
    is_modern: bool
    wants_whole_lists: bool
    # The resource that it subscribes to, if it is a resources/subscribe for a legacy process.
    subscribed_uri: str | None = None
    # What it wants to hear of, if it is a subscriptions/listen for a modern process.
    interest: Interest | None = None


def is_offered(asked: SharedRequest, greeting: Greeting, *, is_fragile: bool) -> bool:
    """Tell whether a shared process serves a request's method. One that `is_fragile` dies of any that is not known."""
    methods_of_the_other_version = _LEGACY_METHODS if asked.is_modern else _MODERN_METHODS
    if asked.method in methods_of_the_other_version:
        return False
    # A legacy process has one list of tasks for all of its clients.
    if asked.method.startswith("tasks/") and not (asked.is_modern and greeting.is_modern):
        return False
    return not is_fragile or asked.method in _KNOWN_METHODS


def translate_params(params: Message, greeting: Greeting) -> Message:
    """Return params that ask for no task, and that have boxd's own envelope if the process needs one."""
    meta = versions.without_envelope(get_object(params, "_meta"))
    if greeting.is_modern:
        meta |= versions.ENVELOPE
    return with_meta(without_keys(params, "task"), meta)


def uris_asked_for(method: str, params: Message) -> set[str]:
    """Return the resources that a request would subscribe to."""
    if method == LISTEN:
        return interest_in(get_object(params, "notifications")).uris
    uri = params.get("uri")
    return {uri} if isinstance(uri, str) else set()


def could_be_misread(method: object, params: Message) -> bool:
    """Tell whether a lax server could take a request for something that touches another client's.

    Some servers go by the method alone to tell a notification, and some take "_Meta" for "_meta".
    """
    if not isinstance(method, str) or len(method) > _MAX_METHOD_CHARS:
        return True
    if method.strip().casefold().startswith("notifications/"):
        return True
    return has_respelt_key(params, "_meta") or has_respelt_key(get_object(params, "_meta"), "progressToken")


def interest_in(wanted: Message) -> Interest:
    """Read what a `subscriptions/listen` asks for."""
    uris = wanted.get("resourceSubscriptions") or []
    lists = {kind for kind in versions.LISTS if wanted.get(f"{kind}ListChanged")}
    return Interest(lists, set(uris) if is_a_list_of_uris(uris) else set())


def is_a_list_of_uris(value: object) -> bool:
    if not isinstance(value, list) or len(value) > MAX_OPEN_FOR_A_CLIENT:
        return False
    return all(isinstance(uri, str) for uri in value)


def method_not_found(asked: SharedRequest) -> Message:
    return error_reply(asked.id, METHOD_NOT_FOUND, "Method not found", asked.method)


def translate_result(asked: SharedRequest, result: object, greeting: Greeting) -> Message:
    """Build a client's reply from the server's result, in that client's protocol version."""
    if not isinstance(result, dict):
        return result_reply(asked.id, result)

    # The tasks of a legacy process cannot be shared, so no client could call a tool that requires them.
    is_legacy_listing = asked.method == "tools/list" and not greeting.is_modern and is_a_listing(result)
    if is_legacy_listing and not asked.wants_whole_lists:
        result = result | {"tools": [tool for tool in result["tools"] if not requires_tasks(tool)]}

    if asked.is_modern == greeting.is_modern:
        return result_reply(asked.id, restamped(result, asked.id))
    if asked.is_modern:
        return result_reply(asked.id, greeting.for_modern(asked.method, result))
    if result.get("resultType", "complete") == "complete":
        return result_reply(asked.id, versions.for_legacy(result))
    return boxd_error_reply(asked.id, _NEEDS_INPUT)
