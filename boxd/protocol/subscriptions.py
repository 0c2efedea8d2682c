"""Who among a shared process's clients hears of which change. Free of I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from boxd.protocol.messages import Message, RequestId, get_object, notification
from boxd.protocol.versions import SUBSCRIPTION

UPDATED = "notifications/resources/updated"

# A client, and the id of its `subscriptions/listen`. A legacy client has no such request.
Listener = tuple[int, RequestId | None]


@dataclass
class Interest:
    lists: set[str] = field(default_factory=set)
    uris: set[str] = field(default_factory=set)


class Subscriptions:
    """They outlast a process. The next one is asked for them again."""

    def __init__(self) -> None:
        self._interests: dict[Listener, Interest] = {}

    def __contains__(self, listener: Listener) -> bool:
        return listener in self._interests

    @property
    def any_asked_for(self) -> bool:
        """Every legacy client hears of changed lists, whether it wants to or not."""
        return any(number is not None or interest.uris for (_, number), interest in self._interests.items())

    def of(self, listener: Listener) -> Interest:
        return self._interests.setdefault(listener, Interest())

    def count_for(self, client: int) -> int:
        return sum(1 + len(interest.uris) for (owner, _), interest in self._interests.items() if owner == client)

    def uris(self) -> set[str]:
        return {uri for interest in self._interests.values() for uri in interest.uris}

    def end(self, listener: Listener) -> None:
        self._interests.pop(listener, None)

    def end_all_of(self, client: int) -> None:
        self._interests = {listener: each for listener, each in self._interests.items() if listener[0] != client}

    def spread(self, method: str, params: Message, only: str | None = None) -> Iterator[tuple[int, Message]]:
        """A copy of an event for each that wants it. `only` is the URI whose subscription it is known to be for."""
        meta = {key: value for key, value in get_object(params, "_meta").items() if key != SUBSCRIPTION}
        plain = {key: value for key, value in params.items() if key != "_meta"}
        if only is None and method == UPDATED and (uri := str(params.get("uri"))) in self.uris():
            only = uri
        for (client, number), interest in self._interests.items():
            if method != UPDATED:
                is_wanted = changed_list(method) in interest.lists
            elif only is not None:
                is_wanted = only in interest.uris
            else:  # A server may tell of a resource below the one that was asked for.
                is_wanted = any(str(params.get("uri")).startswith(f"{each.rstrip('/')}/") for each in interest.uris)
            if is_wanted:
                own = meta if number is None else meta | {SUBSCRIPTION: number}
                yield client, notification(method, plain | ({"_meta": own} if own else {}))


def changed_list(method: str) -> str | None:
    """`tools` for notifications/tools/list_changed."""
    return method.split("/")[1] if method.endswith("/list_changed") else None
