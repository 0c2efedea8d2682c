"""Keeps track of subscriptions to changes: those of a shared process's clients, and those made for them.

A modern client subscribes with a `subscriptions/listen` request, which stays open. Each event is then stamped with
that request's id, in its `_meta`. A legacy client subscribes to resources one by one, and hears of every changed list.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from boxd.protocol.messages import (
    CANCELLED,
    Message,
    RequestId,
    get_object,
    notification,
    request,
    with_meta,
    without_keys,
)
from boxd.protocol.versions import ENVELOPE, LISTEN, LISTS, SUBSCRIPTION_KEY, Greeting

SUBSCRIBE = "resources/subscribe"
UNSUBSCRIBE = "resources/unsubscribe"
UPDATED = "notifications/resources/updated"


class Addressed(NamedTuple):
    """A message, and the number of the client that it is for."""

    client: int
    message: Message


class Subscriber(NamedTuple):
    """A client, and the id of its `subscriptions/listen`. A legacy client has no such request."""

    client: int
    listen_id: RequestId | None = None


@dataclass
class Interest:
    """The lists and the resources whose changes one subscriber hears of."""

    lists: set[str] = field(default_factory=set)
    uris: set[str] = field(default_factory=set)


class ClientSubscriptions:
    """What each client of a shared process has subscribed to. This outlasts the process, and holds for the next."""

    def __init__(self) -> None:
        self._interests: dict[Subscriber, Interest] = {}

    def __contains__(self, subscriber: Subscriber) -> bool:
        return subscriber in self._interests

    @property
    def any_asked_for(self) -> bool:
        """Whether a client has asked for any. Legacy clients hear of changed lists unasked, which does not count."""
        return any(each.listen_id is not None or interest.uris for each, interest in self._interests.items())

    def interest_of(self, subscriber: Subscriber) -> Interest:
        """Return what a subscriber hears of, for the caller to change. A new subscriber starts with nothing."""
        return self._interests.setdefault(subscriber, Interest())

    def interests_of(self, client: int) -> list[Interest]:
        """Return what a client hears of, for each of its subscriptions."""
        return [interest for each, interest in self._interests.items() if each.client == client]

    def uris(self) -> set[str]:
        """Return the resources that any client is subscribed to."""
        return {uri for interest in self._interests.values() for uri in interest.uris}

    def end(self, subscriber: Subscriber) -> None:
        self._interests.pop(subscriber, None)

    def end_all_of(self, client: int) -> None:
        self._interests = {each: interest for each, interest in self._interests.items() if each.client != client}

    def distribute(self, method: str, params: Message, subscribed_uri: str | None) -> Iterator[Addressed]:
        """Yield a copy of a server's event for each subscriber that wants it.

        `subscribed_uri` is the resource whose subscription the event belongs to, if the server has said so.
        """
        uri = str(params.get("uri"))
        if subscribed_uri is None and method == UPDATED and uri in self.uris():
            subscribed_uri = uri
        meta = without_keys(get_object(params, "_meta"), SUBSCRIPTION_KEY)

        for subscriber, interest in self._interests.items():
            if method != UPDATED:
                is_wanted = changed_list(method) in interest.lists
            elif subscribed_uri is not None:
                is_wanted = subscribed_uri in interest.uris
            else:
                # A server may tell of a resource below the one that was asked for.
                is_wanted = any(uri.startswith(parent.rstrip("/") + "/") for parent in interest.uris)

            if is_wanted:
                stamp = {} if subscriber.listen_id is None else {SUBSCRIPTION_KEY: subscriber.listen_id}
                yield Addressed(subscriber.client, notification(method, with_meta(params, meta | stamp)))


class ServerSubscriptions:
    """What boxd has subscribed to at one process, on behalf of its clients. The methods return what to send to it."""

    def __init__(self, next_id: Callable[[], int]) -> None:
        self._next_id = next_id
        # The id of the request that made each subscription.
        self.lists_id: int | None = None
        self.ids_by_uri: dict[str, int] = {}

    def uri_for(self, request_id: object) -> str | None:
        """Return the resource that the request with that id has subscribed to."""
        return next((uri for uri, each in self.ids_by_uri.items() if each == request_id), None)

    def is_for_lists(self, request_id: object) -> bool:
        """Tell whether the request with that id has subscribed to changes of the lists."""
        return self.lists_id is not None and self.lists_id == request_id

    def follow_lists(self, greeting: Greeting) -> list[Message]:
        """Subscribe to changes of the lists, unless that is done. A legacy server tells of those unasked."""
        wanted = {f"{kind}ListChanged": True for kind in LISTS if greeting.has(kind, "listChanged")}
        if not greeting.is_modern or not wanted or self.lists_id is not None:
            return []
        self.lists_id = self._next_id()
        return [_listen(self.lists_id, wanted)]

    def follow_resources(self, greeting: Greeting, wanted: set[str]) -> list[Message]:
        """Subscribe and unsubscribe, so that the process is subscribed to just these resources."""
        messages = []
        for uri in sorted(wanted - self.ids_by_uri.keys()):
            request_id = self._next_id()
            self.ids_by_uri[uri] = request_id
            if greeting.is_modern:
                messages.append(_listen(request_id, {"resourceSubscriptions": [uri]}))
            else:
                messages.append(request(request_id, SUBSCRIBE, {"uri": uri}))

        unwanted = [uri for uri in self.ids_by_uri if uri not in wanted]
        for uri in unwanted:
            request_id = self.ids_by_uri.pop(uri)
            if greeting.is_modern:
                messages.append(notification(CANCELLED, {"requestId": request_id}))
            else:
                messages.append(request(self._next_id(), UNSUBSCRIBE, {"uri": uri}))
        return messages


def changed_list(method: str) -> str | None:
    """Return the list that a notification says has changed, such as `tools` for notifications/tools/list_changed."""
    return method.split("/")[1] if method.endswith("/list_changed") else None


def restamped(body: Message, listen_id: RequestId) -> Message:
    """Return some params or a result with that id as its subscription's, if it is stamped with one at all."""
    meta = get_object(body, "_meta")
    if SUBSCRIPTION_KEY not in meta:
        return body
    return body | {"_meta": meta | {SUBSCRIPTION_KEY: listen_id}}


def _listen(request_id: int, notifications: Message) -> Message:
    return request(request_id, LISTEN, {"notifications": notifications, "_meta": ENVELOPE})
