"""Routes the messages of many clients to one process and back, so that none sees or affects another's. Free of I/O.

The process speaks one era, and a client of the other gets a translation. It is given only messages that are built
here, under ids that are chosen here.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from boxd.errors import CapacityError, ProtocolError
from boxd.protocol import versions
from boxd.protocol.messages import (
    CANCELLED,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Message,
    RequestId,
    dump,
    failure,
    get_object,
    has_id,
    notification,
    refusal,
    request,
    success,
)
from boxd.protocol.subscriptions import UPDATED, Subscriptions, changed_list
from boxd.protocol.tool_filters import has_respelt_key
from boxd.protocol.versions import LISTEN, SUBSCRIPTION, Greeting

MAX_OPEN_FOR_A_CLIENT = 1000
_SUBSCRIBE, _UNSUBSCRIBE = "resources/subscribe", "resources/unsubscribe"
_LEGACY_ONLY = ("ping", "logging/setLevel", _SUBSCRIBE, _UNSUBSCRIBE)
_MODERN_ONLY = ("server/discover", LISTEN)
_ALL_KNOWN = (
    *(*_LEGACY_ONLY, *_MODERN_ONLY, "tools/list", "tools/call", "prompts/list", "prompts/get"),
    *("resources/list", "resources/templates/list", "resources/read", "completion/complete"),
)
_NEEDS_INPUT = ProtocolError(
    "The server asked for input, which a client of a shared process can give only in MCP 2026-07-28.",
    'Use such a client, or give the server sharing = "per_client".',
)


@dataclass
class Switched:
    """Where the message that was just taken in has to go."""

    to_clients: list[tuple[int, Message]] = field(default_factory=list)
    to_server: list[Message] = field(default_factory=list)
    to_log: list[str] = field(default_factory=list)
    # The lists that the server says have changed.
    changed: list[str] = field(default_factory=list)
    # Whether the server has ended a subscription that `renew` would ask for again.
    is_unwatched: bool = False


@dataclass(frozen=True)
class Forwarded:
    """A client's request that the server has not answered yet."""

    client: int
    id: RequestId
    method: str
    is_modern: bool
    progress_token: RequestId | None
    # What it subscribes to, if it is a resources/subscribe.
    uri: str | None = None


class SharedRouter:
    def __init__(self) -> None:
        # None while there is no process to ask.
        self.greeting: Greeting | None = None
        # Whether the process has been asked for anything but its lists.
        self.is_touched = False
        self._is_fragile = False
        self.numbers = itertools.count(1)
        self._forwarded: dict[int, Forwarded] = {}
        self._numbers_of: dict[int, dict[RequestId, int]] = {}
        self._subscriptions = Subscriptions()
        # What the process is subscribed to on the clients' behalf, and by which request. None stands for the lists.
        self._watched: dict[str | None, int] = {}

    @property
    def in_use(self) -> bool:
        return bool(self._forwarded) or self._subscriptions.any_asked_for

    def owes_replies(self, client: int) -> bool:
        return any(self._forwarded[number].method != LISTEN for number in self._numbers_of.get(client, {}).values())

    def answered_by(self, message: Message) -> Forwarded | None:
        """The client's request that a message of the server's is the reply to."""
        return None if "method" in message else self._find(message.get("id"))

    def connected(self, greeting: Greeting, *, fragile: bool = False) -> Switched:
        """A `fragile` server dies of a method that it does not know, and its kind of a cancellation too."""
        self.greeting, self.is_touched, self._is_fragile = greeting, False, fragile
        return self.renew()

    def renew(self) -> Switched:
        """Subscribe to all that is wanted, and that the process is not subscribed to."""
        out, greeting = Switched(), self.greeting
        lists = {
            f"{kind}ListChanged": True for kind in versions.LISTS if greeting and greeting.has(kind, "listChanged")
        }
        if greeting and greeting.is_modern and lists and None not in self._watched:
            self._watch(None, LISTEN, {"notifications": lists}, out)
        self._follow_interests(out)
        return out

    def disconnected(self, error_for: Callable[[int, RequestId], Message]) -> Switched:
        """Every open request fails. None is ever sent again."""
        lost, self._forwarded, self._numbers_of = self._forwarded.values(), {}, {}
        self.greeting, self._watched = None, {}
        for each in lost:
            self._forget_interest(each)
        return Switched([(each.client, error_for(each.client, each.id)) for each in lost])

    def leave(self, client: int) -> Switched:
        out = Switched()
        for number in list(self._numbers_of.get(client, {})):
            self._cancel(client, number, "The client has left.", out)
        self._numbers_of.pop(client, None)
        self._subscriptions.end_all_of(client)
        self._follow_interests(out)
        return out

    def from_client(self, client: int, message: Message) -> Switched:
        """A message that `needs_a_process` must wait until this is connected."""
        out, method, params = Switched(), message.get("method"), get_object(message, "params")
        if "id" not in message and method == CANCELLED and has_id(params, "requestId"):
            self._cancel(client, params["requestId"], params.get("reason"), out)
        elif "id" in message and method is not None and (reply := self._request(client, message, out)):
            out.to_clients.insert(0, (client, reply))
        return out

    def from_server(self, message: Message) -> Switched:
        out = Switched()
        if "method" not in message:
            self._reply(message, out)
        elif has_id(message):
            refused = refusal(message["id"], METHOD_NOT_FOUND, "A shared process cannot ask anything of its clients.")
            out.to_server.append(success(message["id"], {}) if message["method"] == "ping" else refused)
        else:
            self._event(str(message["method"]), get_object(message, "params"), out)
        return out

    def _request(self, client: int, message: Message, out: Switched) -> Message | None:
        """Gives the reply, unless that is the server's to give."""
        if not has_id(message):
            return refusal(None, INVALID_REQUEST, "Invalid Request")
        number, method, params = message["id"], message["method"], get_object(message, "params")
        meta, own = get_object(params, "_meta"), self._numbers_of.get(client, {})
        # Some servers go by the method alone, or take "_Meta" for "_meta".
        is_sound = isinstance(method, str) and not method.strip().casefold().startswith("notifications/")
        if not is_sound or has_respelt_key(params, "_meta") or has_respelt_key(meta, "progressToken"):
            return refusal(number, INVALID_REQUEST, "Invalid Request")
        if number in own or (client, number) in self._subscriptions:
            return refusal(number, INVALID_REQUEST, "A request with this id is open.")
        is_modern = versions.VERSION in meta
        if method == "ping" and not is_modern:
            return success(number, {})
        assert self.greeting
        if method == "initialize":
            self._subscriptions.of((client, None)).lists = set(versions.LISTS)
            return success(number, self.greeting.as_handshake(params.get("protocolVersion")))
        subscribed = self._subscriptions.count_for(client) if method in (LISTEN, _SUBSCRIBE) else 0
        if max(len(own), subscribed) >= MAX_OPEN_FOR_A_CLIENT:
            crowded = f"This client has {MAX_OPEN_FOR_A_CLIENT} requests or subscriptions open."
            return failure(number, CapacityError(crowded, "Wait for replies, or end some.", phase="run"))
        if is_modern and meta[versions.VERSION] != versions.MODERN:
            supported = {"supported": [versions.MODERN], "requested": str(meta[versions.VERSION])}
            return refusal(number, versions.UNSUPPORTED_VERSION, "Unsupported protocol version", supported)
        # A legacy process has one list of tasks for all.
        is_native = is_modern and self.greeting.is_modern
        is_unsafe = (method.startswith("tasks/") and not is_native) or (self._is_fragile and method not in _ALL_KNOWN)
        if method in (_LEGACY_ONLY if is_modern else _MODERN_ONLY) or is_unsafe:
            return refusal(number, METHOD_NOT_FOUND, "Method not found", method)
        if method == "logging/setLevel":
            return success(number, {})
        if method in (_SUBSCRIBE, _UNSUBSCRIBE):
            return self._subscribe(client, number, method, params.get("uri"), out)
        if method == "server/discover" and not is_native:
            return success(number, self.greeting.as_discovery())
        if method == LISTEN and not is_native:
            return self._listen(client, number, get_object(params, "notifications"), out)
        if not is_native:
            params = {key: value for key, value in params.items() if key != "task"}
            meta = versions.without_envelope(meta) | (versions.ENVELOPE if self.greeting.is_modern else {})
        token = meta["progressToken"] if has_id(meta, "progressToken") else None
        self._forward(Forwarded(client, number, method, is_modern, token), params, meta, out)
        return None

    def _forward(self, forwarded: Forwarded, params: Message, meta: Message, out: Switched) -> int:
        number = self._numbers_of.setdefault(forwarded.client, {})[forwarded.id] = next(self.numbers)
        self._forwarded[number] = forwarded
        self.is_touched |= not forwarded.method.endswith(("/list", "/discover"))
        meta = {key: value for key, value in meta.items() if key != "progressToken"}
        meta |= {} if forwarded.progress_token is None else {"progressToken": number}
        params = {key: value for key, value in params.items() if key != "_meta"} | ({"_meta": meta} if meta else {})
        out.to_server.append(request(number, forwarded.method, params))
        return number

    def _subscribe(self, client: int, number: RequestId, method: str, uri: object, out: Switched) -> Message | None:
        assert self.greeting
        if not isinstance(uri, str):
            return refusal(number, INVALID_PARAMS, "uri must be text.")
        if self.greeting.is_modern and not self.greeting.has("resources", "subscribe"):
            return refusal(number, METHOD_NOT_FOUND, "Method not found", method)
        uris = self._subscriptions.of((client, None)).uris
        (uris.add if method == _SUBSCRIBE else uris.discard)(uri)
        if method == _SUBSCRIBE and not self.greeting.is_modern:  # The server may refuse it.
            forwarded = Forwarded(client, number, method, is_modern=False, progress_token=None, uri=uri)
            self._watched[uri] = self._forward(forwarded, {"uri": uri}, {}, out)
            return None
        self._follow_interests(out)
        return success(number, {})

    def _listen(self, client: int, number: RequestId, wanted: Message, out: Switched) -> Message | None:
        """A modern client's subscription to a legacy process."""
        assert self.greeting
        uris = wanted.get("resourceSubscriptions") or []
        if not isinstance(uris, list) or len(uris) > MAX_OPEN_FOR_A_CLIENT or not all(type(uri) is str for uri in uris):
            return refusal(number, INVALID_PARAMS, f"resourceSubscriptions is up to {MAX_OPEN_FOR_A_CLIENT} URIs.")
        interest = self._subscriptions.of((client, number))
        offered = (kind for kind in versions.LISTS if self.greeting.has(kind, "listChanged"))
        interest.lists = {kind for kind in offered if wanted.get(f"{kind}ListChanged")}
        interest.uris = set(uris if self.greeting.has("resources", "subscribe") else ())
        honoured: Message = {f"{kind}ListChanged": True for kind in sorted(interest.lists)}
        honoured |= {"resourceSubscriptions": uris} if interest.uris else {}
        params = {"notifications": honoured, "_meta": {SUBSCRIPTION: number}}
        out.to_clients.append((client, notification("notifications/subscriptions/acknowledged", params)))
        self._follow_interests(out)
        return None

    def _cancel(self, client: int, own_id: RequestId, reason: object, out: Switched) -> None:
        if (number := self._numbers_of.get(client, {}).pop(own_id, None)) is not None:
            del self._forwarded[number]
            why = {"reason": reason} if isinstance(reason, str) else {}
            out.to_server += [] if self._is_fragile else [notification(CANCELLED, {"requestId": number, **why})]
        elif (client, own_id) in self._subscriptions:
            self._subscriptions.end((client, own_id))
            self._follow_interests(out)

    def _follow_interests(self, out: Switched) -> None:
        """Keep the process subscribed to just those resources that some client wants."""
        if self.greeting is None:
            return
        wanted, is_modern = self._subscriptions.uris(), self.greeting.is_modern
        for uri in sorted(wanted - self._watched.keys()):
            listen = {"notifications": {"resourceSubscriptions": [uri]}}
            self._watch(uri, LISTEN if is_modern else _SUBSCRIBE, listen if is_modern else {"uri": uri}, out)
        for uri in [uri for uri in self._watched if uri is not None and uri not in wanted]:
            number = self._watched.pop(uri)
            ending = notification(CANCELLED, {"requestId": number})
            out.to_server.append(ending if is_modern else request(next(self.numbers), _UNSUBSCRIBE, {"uri": uri}))

    def _watch(self, uri: str | None, method: str, params: Message, out: Switched) -> None:
        self._watched[uri] = next(self.numbers)
        out.to_server.append(
            request(self._watched[uri], method, params | ({"_meta": versions.ENVELOPE} if method == LISTEN else {}))
        )

    def _unwatch(self, number: object, out: Switched) -> None:
        for uri in [uri for uri, each in self._watched.items() if each == number]:
            if self.greeting and self.greeting.is_modern:
                del self._watched[uri]
                out.is_unwatched = True
                out.changed += versions.LISTS if uri is None else ()

    def _forget_interest(self, forwarded: Forwarded) -> None:
        if forwarded.uri is not None:
            self._subscriptions.of((forwarded.client, None)).uris.discard(forwarded.uri)

    def _find(self, number: object) -> Forwarded | None:
        return self._forwarded.get(number) if type(number) is int else None

    def _close(self, forwarded: Forwarded) -> None:
        del self._forwarded[self._numbers_of[forwarded.client].pop(forwarded.id)]

    def _reply(self, message: Message, out: Switched) -> None:
        if not (forwarded := self._find(message.get("id"))) or not self.greeting:
            if message.get("id") is None:
                out.to_log.append(dump(message))
            elif get_object(message, "error").get("code") != METHOD_NOT_FOUND:
                self._unwatch(message["id"], out)
            return
        self._close(forwarded)
        result = message.get("result")
        if "error" in message:
            reply = {"jsonrpc": "2.0", "id": forwarded.id, "error": message["error"]}
            self._forget_interest(forwarded)
            if forwarded.uri is not None:
                self._follow_interests(out)
        elif not isinstance(result, dict):
            reply = success(forwarded.id, result)
        elif forwarded.is_modern and not self.greeting.is_modern:
            reply = success(forwarded.id, self.greeting.for_modern(forwarded.method, result))
        elif forwarded.is_modern or not self.greeting.is_modern:
            reply = success(forwarded.id, _restamped(result, forwarded.id))
        elif result.get("resultType", "complete") == "complete":
            reply = success(forwarded.id, versions.for_legacy(result))
        else:
            reply = failure(forwarded.id, _NEEDS_INPUT)
        out.to_clients.append((forwarded.client, reply))

    def _event(self, method: str, params: Message, out: Switched) -> None:
        stamp, kind = get_object(params, "_meta").get(SUBSCRIPTION), changed_list(method)
        if method == "notifications/progress":
            if (call := self._find(params.get("progressToken"))) and call.progress_token is not None:
                own = params | {"progressToken": call.progress_token}
                out.to_clients.append((call.client, notification(method, own)))
        elif method == CANCELLED:  # From a legacy server, it names a request of the server's own.
            if (listen := self._find(params.get("requestId"))) and listen.method == LISTEN:
                self._close(listen)
                own = _restamped(params, listen.id) | {"requestId": listen.id}
                out.to_clients.append((listen.client, notification(method, own)))
            else:
                self._unwatch(params.get("requestId"), out)
        elif (listen := self._find(stamp)) and listen.method == LISTEN:
            out.to_clients.append((listen.client, notification(method, _restamped(params, listen.id))))
        elif kind or method == UPDATED:
            watched = [uri for uri, number in self._watched.items() if number == stamp]
            if stamp is None or watched:
                out.to_clients += self._subscriptions.spread(method, params, *watched)
                out.changed += [kind] if kind else []
        elif stamp is None:  # It does not say which client it is for.
            out.to_log.append(f"{method} {dump(params)}")


def needs_a_process(message: Message) -> bool:
    is_legacy = versions.VERSION not in get_object(get_object(message, "params"), "_meta")
    return "method" in message and has_id(message) and not (message["method"] == "ping" and is_legacy)


def _restamped(body: Message, number: RequestId) -> Message:
    meta = get_object(body, "_meta")
    return body | {"_meta": meta | {SUBSCRIPTION: number}} if SUBSCRIPTION in meta else body
