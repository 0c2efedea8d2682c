"""Routes messages between many clients and one process, so that no client sees or affects another's. It does no I/O.

The process is given only messages that are built here, under ids that are chosen here. It speaks either the modern or
a legacy protocol version (see `boxd.protocol.versions`), and a client of the other kind gets a translation.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from boxd.errors import CapacityError
from boxd.protocol import versions
from boxd.protocol.messages import (
    CANCELLED,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    PROGRESS,
    Message,
    RequestId,
    boxd_error_reply,
    dump_for_a_log,
    error_reply,
    get_object,
    has_id,
    invalid_request,
    is_request,
    notification,
    request,
    result_reply,
    with_meta,
    without_keys,
)
from boxd.protocol.request_ids import RequestIds, progress_token_in
from boxd.protocol.subscriptions import (
    SUBSCRIBE,
    UNSUBSCRIBE,
    UPDATED,
    Addressed,
    ClientSubscriptions,
    ServerSubscriptions,
    Subscriber,
    changed_list,
    restamped,
)
from boxd.protocol.versions import LISTEN, SUBSCRIPTION_KEY, Greeting
from boxd.relay.questions import ELICIT, Questions
from boxd.relay.shared_requests import (
    MAX_OPEN_FOR_A_CLIENT,
    MAX_SUBSCRIBED_CHARS,
    SharedRequest,
    could_be_misread,
    interest_in,
    is_a_list_of_uris,
    is_offered,
    method_not_found,
    translate_params,
    translate_result,
    uris_asked_for,
)

# What a remembered URI is reckoned to cost, beside its text.
_URI_OVERHEAD_CHARS = 64


@dataclass(slots=True)
class Deliveries:
    """What has to be done as a result of something that a `SharedRouter` was told."""

    to_clients: list[Addressed] = field(default_factory=list)
    to_server: list[Message] = field(default_factory=list)
    to_log: list[str] = field(default_factory=list)
    # If a client's request is forwarded, the id that the server knows it by.
    forwarded_id: int | None = None
    # The lists that the server says have changed, such as "tools".
    changed_lists: list[str] = field(default_factory=list)
    # Whether the server has ended a subscription that `renew` would ask for again.
    needs_renewal: bool = False


class SharedRouter:
    """The open requests and the subscriptions of a shared process's clients, each of which is known by a number.

    It outlasts each process, and is told when one has `connected` or `disconnected`.
    """

    def __init__(self) -> None:
        # None while there is no process to ask.
        self.greeting: Greeting | None = None
        # Whether the process has been asked for anything but its lists.
        self.has_served_more_than_lists = False
        self.questions = Questions()
        self._is_fragile = False
        self._requests = RequestIds[SharedRequest]()
        self._client_subscriptions = ClientSubscriptions()
        self._server_subscriptions = ServerSubscriptions(self._requests.next_id)

    @property
    def in_use(self) -> bool:
        """Whether any client has a request or a subscription open."""
        return bool(self._requests) or self._client_subscriptions.any_asked_for

    def next_id(self) -> int:
        """Return an id for a request of boxd's own, which no client's request will have."""
        return self._requests.next_id()

    def owes_replies(self, client: int) -> bool:
        """Tell whether a client waits for a reply. A subscription, which has no end of its own, does not count."""
        return any(asked.method != LISTEN for asked in self._requests.requests_of(client))

    def connected(self, greeting: Greeting, *, fragile: bool = False) -> Deliveries:
        """Start to route to a new process, whose handshake is done.

        Some old servers crash on an unknown method or on a cancellation. With `fragile=True`, boxd sends them neither.
        """
        self.greeting = greeting
        self.has_served_more_than_lists = False
        self._is_fragile = fragile
        return self.renew()

    def renew(self) -> Deliveries:
        """Subscribe to all that is wanted, and that the process is not subscribed to."""
        out = Deliveries()
        if self.greeting:
            out.to_server += self._server_subscriptions.follow_lists(self.greeting)
        self._follow_resources(out)
        return out

    def disconnected(self, error_for: Callable[[int, RequestId], Message]) -> Deliveries:
        """Fail every open request, with the reply that `error_for` gives for its client and id. None is sent again."""
        self.greeting = None
        self._server_subscriptions = ServerSubscriptions(self._requests.next_id)
        self.questions.forget_process()

        out = Deliveries()
        for lost in self._requests.remove_all():
            self._undo_subscription(lost)
            out.to_clients.append(Addressed(lost.client, error_for(lost.client, lost.id)))
        return out

    def hand_over(self, clients: Iterable[int]) -> "SharedRouter":
        """Return the router for a process that takes this one's place. It gets all the subscriptions of `clients`.

        This router goes on with the other requests that are open.
        """
        successor = SharedRouter()
        successor._client_subscriptions = self._client_subscriptions
        self._client_subscriptions = ClientSubscriptions()
        for asked in [asked for client in clients for asked in self._requests.requests_of(client)]:
            if asked.interest is None:
                continue
            self._requests.remove(asked)
            interest = successor._client_subscriptions.interest_of(Subscriber(asked.client, asked.id))
            interest.lists = asked.interest.lists
            interest.uris = asked.interest.uris
        return successor

    def announce_changed_tools(self, clients: Iterable[int]) -> Deliveries:
        """Tell each subscriber that boxd has changed which tools it gets. `clients` are all that there are."""
        method = "notifications/tools/list_changed"
        out = Deliveries(to_clients=list(self._client_subscriptions.distribute(method, {}, None)))
        for client in clients:
            for asked in self._requests.requests_of(client):
                if asked.interest and "tools" in asked.interest.lists:
                    stamp = {"_meta": {SUBSCRIPTION_KEY: asked.id}}
                    out.to_clients.append(Addressed(client, notification(method, stamp)))
        return out

    def leave(self, client: int) -> Deliveries:
        """Cancel the requests of a client that has gone, and end its subscriptions."""
        out = Deliveries()
        for asked in self._requests.requests_of(client):
            self._cancel(asked, "The client has left.", out)
        out.to_server += self.questions.leave(client)
        self._client_subscriptions.end_all_of(client)
        self._follow_resources(out)
        return out

    def from_client(self, client: int, message: Message, *, wants_whole_lists: bool = False) -> Deliveries:
        """Route a client's message. One that `needs_a_process` must wait until the router is connected.

        With `wants_whole_lists`, a list of tools keeps even those that cannot be called through a shared process.
        """
        out = Deliveries()
        method = message.get("method")
        if "id" not in message:
            # No other notification is passed on, since the server could not tell which client it is from.
            if method == CANCELLED:
                self._take_cancellation(client, get_object(message, "params"), out)
        elif method is not None:
            reply = self._take_request(client, message, wants_whole_lists, out)
            if reply:
                out.to_clients.append(Addressed(client, reply))
        else:
            out.to_server += self.questions.answer(client, message)
        return out

    def from_server(self, message: Message) -> Deliveries:
        """Route a message of the server's."""
        out = Deliveries()
        if "method" not in message:
            self._take_reply(message, out)
        elif has_id(message) and message["method"] == ELICIT:
            self._take_question(message, out)
        elif has_id(message):
            out.to_server.append(_answer_for_the_server(message))
        else:
            self._take_notification(str(message["method"]), get_object(message, "params"), out)
        return out

    @property
    def _greeting(self) -> Greeting:
        """The greeting, for the steps that are taken only while there is a process."""
        assert self.greeting
        return self.greeting

    # A client's messages. Each method that takes a request returns its reply, or None if that is to come later.

    def _take_request(self, client: int, message: Message, wants_whole_lists: bool, out: Deliveries) -> Message | None:
        if not has_id(message):
            return invalid_request(None)
        params = get_object(message, "params")
        if could_be_misread(message["method"], params):
            return invalid_request(message["id"])
        if self._is_open(client, message["id"]):
            return error_reply(message["id"], INVALID_REQUEST, "A request with this id is open.")

        asked = SharedRequest(
            client=client,
            id=message["id"],
            progress_token=progress_token_in(params),
            method=message["method"],
            is_modern=versions.has_envelope(params),
            wants_whole_lists=wants_whole_lists,
        )
        if asked.method == "ping" and not asked.is_modern:
            return result_reply(asked.id, {})
        if asked.method == "initialize":
            if "elicitation" in get_object(params, "capabilities"):
                self.questions.admit(client, conversation=client)
            self._client_subscriptions.interest_of(Subscriber(client)).lists = set(versions.LISTS)
            return result_reply(asked.id, self._greeting.as_handshake(params.get("protocolVersion")))
        return self._refusal_of(asked, params) or self._serve(asked, params, out)

    def _is_open(self, client: int, request_id: RequestId) -> bool:
        if self._requests.find_by_client(client, request_id):
            return True
        return Subscriber(client, request_id) in self._client_subscriptions

    def _refusal_of(self, asked: SharedRequest, params: Message) -> Message | None:
        if self._is_at_its_limit(asked, params):
            crowded = f"This client has {MAX_OPEN_FOR_A_CLIENT} requests or subscriptions open, or 256 KB of URIs."
            return boxd_error_reply(asked.id, CapacityError(crowded, "Wait for replies, or end some.", phase="run"))

        if asked.is_modern and params["_meta"][versions.VERSION_KEY] != versions.MODERN:
            details = {"supported": [versions.MODERN], "requested": str(params["_meta"][versions.VERSION_KEY])}
            return error_reply(asked.id, versions.UNSUPPORTED_VERSION, "Unsupported protocol version", details)

        if not is_offered(asked, self._greeting, is_fragile=self._is_fragile):
            return method_not_found(asked)
        return None

    def _is_at_its_limit(self, asked: SharedRequest, params: Message) -> bool:
        if self._requests.count_for(asked.client) >= MAX_OPEN_FOR_A_CLIENT:
            return True
        if asked.method not in (LISTEN, SUBSCRIBE):
            return False
        interests = self._client_subscriptions.interests_of(asked.client)
        if sum(1 + len(interest.uris) for interest in interests) >= MAX_OPEN_FOR_A_CLIENT:
            return True
        interests += [each.interest for each in self._requests.requests_of(asked.client) if each.interest]
        uris = itertools.chain(uris_asked_for(asked.method, params), *(interest.uris for interest in interests))
        return sum(_URI_OVERHEAD_CHARS + len(uri) for uri in uris) > MAX_SUBSCRIBED_CHARS

    def _are_both_modern(self, asked: SharedRequest) -> bool:
        return asked.is_modern and self._greeting.is_modern

    def _serve(self, asked: SharedRequest, params: Message, out: Deliveries) -> Message | None:
        """Answer here a request that would change the process for all of its clients, and forward any other."""
        if asked.method == "logging/setLevel":
            return result_reply(asked.id, {})
        if asked.method in (SUBSCRIBE, UNSUBSCRIBE):
            return self._change_subscription(asked, params.get("uri"), out)

        if not self._are_both_modern(asked):
            if asked.method == "server/discover":
                return result_reply(asked.id, self._greeting.as_discovery())
            if asked.method == LISTEN:
                return self._listen_to_a_legacy_process(asked, get_object(params, "notifications"), out)
            params = translate_params(params, self._greeting)
        elif asked.method == LISTEN:
            asked.interest = interest_in(get_object(params, "notifications"))
        self._forward(asked, params, out)
        return None

    def _forward(self, asked: SharedRequest, params: Message, out: Deliveries) -> None:
        self._requests.add(asked)
        out.forwarded_id = asked.server_id
        if not asked.method.endswith(("/list", "/discover")):
            self.has_served_more_than_lists = True

        # Even a token that is not valid is taken out, since the server might take it for another request's.
        meta = without_keys(get_object(params, "_meta"), "progressToken")
        params = asked.params_for_server(with_meta(params, meta))
        out.to_server.append(request(asked.server_id, asked.method, params))

    def _change_subscription(self, asked: SharedRequest, uri: object, out: Deliveries) -> Message | None:
        """Take a legacy client's resources/subscribe or resources/unsubscribe."""
        if not isinstance(uri, str):
            return error_reply(asked.id, INVALID_PARAMS, "uri must be text.")
        if self._greeting.is_modern and not self._greeting.has("resources", "subscribe"):
            return method_not_found(asked)

        interest = self._client_subscriptions.interest_of(Subscriber(asked.client))
        if asked.method == SUBSCRIBE:
            interest.uris.add(uri)
        else:
            interest.uris.discard(uri)

        if asked.method == SUBSCRIBE and not self._greeting.is_modern:
            # A legacy server may refuse the subscription, so the reply is its to give.
            asked.subscribed_uri = uri
            asked.progress_token = None
            self._forward(asked, {"uri": uri}, out)
            self._server_subscriptions.ids_by_uri[uri] = asked.server_id
            return None
        self._follow_resources(out)
        return result_reply(asked.id, {})

    def _listen_to_a_legacy_process(self, asked: SharedRequest, wanted: Message, out: Deliveries) -> Message | None:
        """Take a modern client's subscription, which a legacy process would not understand."""
        uris = wanted.get("resourceSubscriptions") or []
        if not is_a_list_of_uris(uris):
            return error_reply(
                asked.id, INVALID_PARAMS, f"resourceSubscriptions is up to {MAX_OPEN_FOR_A_CLIENT} URIs."
            )

        interest = self._client_subscriptions.interest_of(Subscriber(asked.client, asked.id))
        granted: Message = {}
        for kind in sorted(versions.LISTS):
            if wanted.get(f"{kind}ListChanged") and self._greeting.has(kind, "listChanged"):
                interest.lists.add(kind)
                granted[f"{kind}ListChanged"] = True
        if uris and self._greeting.has("resources", "subscribe"):
            interest.uris = set(uris)
            granted["resourceSubscriptions"] = uris

        params = {"notifications": granted, "_meta": {SUBSCRIPTION_KEY: asked.id}}
        out.to_clients.append(Addressed(asked.client, notification("notifications/subscriptions/acknowledged", params)))
        self._follow_resources(out)
        return None

    def _take_cancellation(self, client: int, params: Message, out: Deliveries) -> None:
        if not has_id(params, "requestId"):
            return
        asked = self._requests.find_by_client(client, params["requestId"])
        subscriber = Subscriber(client, params["requestId"])
        if asked:
            self._cancel(asked, params.get("reason"), out)
        elif subscriber in self._client_subscriptions:
            self._client_subscriptions.end(subscriber)
            self._follow_resources(out)

    def _cancel(self, asked: SharedRequest, reason: object, out: Deliveries) -> None:
        self._requests.remove(asked)
        self.questions.note_cancellation(asked.client, asked.server_id, asked.method)
        self._withdraw_idle_clients_questions(asked.client, out)
        if self._is_fragile:
            return
        params: Message = {"requestId": asked.server_id}
        if isinstance(reason, str):
            params["reason"] = reason
        out.to_server.append(notification(CANCELLED, params))

    def _withdraw_idle_clients_questions(self, client: int, out: Deliveries) -> None:
        """A question is part of a request, so none stays open for a client that has no request left."""
        if not self._requests.count_for(client):
            out.to_server += self.questions.withdraw_from(client)

    def _follow_resources(self, out: Deliveries) -> None:
        """Keep the process subscribed to just those resources that some client wants."""
        if self.greeting:
            wanted = self._client_subscriptions.uris()
            out.to_server += self._server_subscriptions.follow_resources(self.greeting, wanted)

    def _undo_subscription(self, failed: SharedRequest) -> None:
        if failed.subscribed_uri is not None:
            self._client_subscriptions.interest_of(Subscriber(failed.client)).uris.discard(failed.subscribed_uri)

    # The server's messages.

    def _take_reply(self, message: Message, out: Deliveries) -> None:
        asked = self._requests.find(message.get("id"))
        if asked is None:
            self._take_reply_for_no_client(message, out)
            return

        self._requests.remove(asked)
        self._withdraw_idle_clients_questions(asked.client, out)
        if "error" in message:
            reply = {"jsonrpc": "2.0", "id": asked.id, "error": message["error"]}
            if asked.subscribed_uri is not None:
                self._undo_subscription(asked)
                self._follow_resources(out)
        else:
            reply = translate_result(asked, message.get("result"), self._greeting)
        out.to_clients.append(Addressed(asked.client, reply))

    def _take_question(self, message: Message, out: Deliveries) -> None:
        methods_by_client: dict[int, list[str]] = {}
        for asked in self._requests.oldest_first():
            methods_by_client.setdefault(asked.client, []).append(asked.method)
        routing = self.questions.ask(message, methods_by_client)
        out.to_clients += routing.to_clients
        out.to_server += routing.to_server

    def _take_reply_for_no_client(self, message: Message, out: Deliveries) -> None:
        self.questions.note_late_reply(message)
        if message.get("id") is None:
            out.to_log.append(dump_for_a_log(message))
        elif get_object(message, "error").get("code") != METHOD_NOT_FOUND:
            # A subscription that has ended is asked for again, unless the server does not know the method at all.
            self._note_ended_subscription(message["id"], out)

    def _take_notification(self, method: str, params: Message, out: Deliveries) -> None:
        if method == PROGRESS:
            asked = self._requests.find_by_progress(params)
            if asked:
                out.to_clients.append(Addressed(asked.client, notification(method, asked.progress_for_client(params))))
        elif method == CANCELLED:
            self._take_cancellation_by_server(params, out)
        else:
            self._take_event(method, params, out)

    def _take_cancellation_by_server(self, params: Message, out: Deliveries) -> None:
        """A modern server may end a subscription this way. A legacy one means a request of its own, and no client's."""
        if self.greeting and not self.greeting.is_modern:
            out.to_clients += self.questions.take_back(params.get("requestId"))
            return
        listen = self._find_listen(params.get("requestId"))
        if listen is None:
            self._note_ended_subscription(params.get("requestId"), out)
            return
        self._requests.remove(listen)
        params = restamped(params, listen.id) | {"requestId": listen.id}
        out.to_clients.append(Addressed(listen.client, notification(CANCELLED, params)))

    def _take_event(self, method: str, params: Message, out: Deliveries) -> None:
        stamp = get_object(params, "_meta").get(SUBSCRIPTION_KEY)
        listen = self._find_listen(stamp)
        if listen:
            out.to_clients.append(Addressed(listen.client, notification(method, restamped(params, listen.id))))
        elif changed_list(method) or method == UPDATED:
            self._distribute_change(method, params, stamp, out)
        elif stamp is None:
            # It does not say which client it is for, and may tell of any client's call.
            out.to_log.append(f"{method} {dump_for_a_log(params)}")

    def _distribute_change(self, method: str, params: Message, stamp: object, out: Deliveries) -> None:
        uri = self._server_subscriptions.uri_for(stamp)
        is_for_boxd = stamp is None or uri is not None or self._server_subscriptions.is_for_lists(stamp)
        if not is_for_boxd:
            return
        out.to_clients += self._client_subscriptions.distribute(method, params, uri)
        kind = changed_list(method)
        if kind:
            out.changed_lists.append(kind)

    def _find_listen(self, server_id: object) -> SharedRequest | None:
        asked = self._requests.find(server_id)
        return asked if asked and asked.method == LISTEN else None

    def _note_ended_subscription(self, request_id: object, out: Deliveries) -> None:
        """Note that a request of boxd's own has ended. At a modern process, a subscription ends with its request."""
        if not self.greeting or not self.greeting.is_modern:
            return
        subscriptions = self._server_subscriptions
        uri = subscriptions.uri_for(request_id)
        if uri is not None:
            del subscriptions.ids_by_uri[uri]
            out.needs_renewal = True
        elif subscriptions.is_for_lists(request_id):
            subscriptions.lists_id = None
            out.needs_renewal = True
            # Until it is renewed, any list could change unnoticed.
            out.changed_lists += versions.LISTS


def needs_a_process(message: Message) -> bool:
    """Tell whether a client's message can be routed only once a process runs. That is any request but a legacy ping."""
    if not is_request(message):
        return False
    return message["method"] != "ping" or versions.has_envelope(get_object(message, "params"))


def _answer_for_the_server(message: Message) -> Message:
    """Answer a request of the server's. No client is asked, since it does not say which client's call it is for."""
    if message["method"] == "ping":
        return result_reply(message["id"], {})
    return error_reply(message["id"], METHOD_NOT_FOUND, "A shared process cannot ask that of its clients.")
