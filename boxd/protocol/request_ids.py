"""Gives clients' requests the ids and progress tokens that a server knows them by.

Each client chooses its ids as if it were alone. When several use one process, at once or one after another, those ids
collide. So the server is given numbers that are never used twice, and each client gets its own ids back.
"""

import itertools
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from boxd.protocol.messages import Message, RequestId, get_object, has_id


@dataclass(slots=True, kw_only=True)
class ClientRequest:
    """A client's request that a server has been sent. A router may subclass this to remember more."""

    # The number of the client that asked.
    client: int
    # The id and the progress token that the client chose.
    id: RequestId
    progress_token: RequestId | None
    # The server's id for the request, which is its progress token too. `RequestIds.add` sets it.
    server_id: int = field(init=False)

    def params_for_server(self, params: Message) -> Message:
        """Return the request's params with the server's progress token in place of the client's."""
        if self.progress_token is None:
            return params
        return params | {"_meta": get_object(params, "_meta") | {"progressToken": self.server_id}}

    def progress_for_client(self, params: Message) -> Message:
        """Return the params of a progress notification with the client's token in place of the server's."""
        return params | {"progressToken": self.progress_token}


RequestT = TypeVar("RequestT", bound=ClientRequest)


class RequestIds(Generic[RequestT]):
    """The clients' open requests, which can be looked up by the server's id or by the client's."""

    def __init__(self) -> None:
        self._counter = itertools.count(1)
        self._by_server_id: dict[float, RequestT] = {}
        # A careless client may have several requests open under one id, so each id has a list, oldest first.
        self._by_client: dict[int, dict[RequestId, list[RequestT]]] = {}

    def __bool__(self) -> bool:
        """Tell whether any request is open."""
        return bool(self._by_server_id)

    def next_id(self) -> int:
        """Return an id that the server has never been given, such as for a request of boxd's own."""
        return next(self._counter)

    def add(self, request: RequestT) -> None:
        """Open a request, and give it its `server_id`."""
        request.server_id = self.next_id()
        self._by_server_id[request.server_id] = request
        self._by_client.setdefault(request.client, {}).setdefault(request.id, []).append(request)

    def remove(self, request: RequestT) -> None:
        """Forget an open request, so that nothing more about it reaches its client."""
        del self._by_server_id[request.server_id]

        by_id = self._by_client[request.client]
        by_id[request.id].remove(request)
        if not by_id[request.id]:
            del by_id[request.id]
        if not by_id:
            del self._by_client[request.client]

    def remove_all(self) -> list[RequestT]:
        """Forget all open requests, and return them, oldest first."""
        requests = list(self._by_server_id.values())
        self._by_server_id.clear()
        self._by_client.clear()
        return requests

    def find(self, server_id: object) -> RequestT | None:
        """Return the open request that a server means by that value, which may be any JSON at all."""
        # In JSON 1.0 is the same number as 1. Neither "1" nor true is, though Python takes True for 1.
        if type(server_id) is int or type(server_id) is float:
            return self._by_server_id.get(server_id)
        return None

    def find_by_progress(self, params: Message) -> RequestT | None:
        """Return the open request that a progress notification is about, if its client has asked for progress."""
        request = self.find(params.get("progressToken"))
        return request if request and request.progress_token is not None else None

    def find_by_client(self, client: int, request_id: RequestId) -> RequestT | None:
        """Return the open request that a client means by that id."""
        requests = self._by_client.get(client, {}).get(request_id)
        return requests[0] if requests else None

    def oldest_first(self) -> list[RequestT]:
        return list(self._by_server_id.values())

    def requests_of(self, client: int) -> list[RequestT]:
        by_id = self._by_client.get(client, {})
        return list(itertools.chain.from_iterable(by_id.values()))

    def count_for(self, client: int) -> int:
        """Return how many different ids a client has open."""
        return len(self._by_client.get(client, ()))


def progress_token_in(params: Message) -> RequestId | None:
    """Return the token with which a request's params ask for progress, if they have a valid one."""
    meta = get_object(params, "_meta")
    return meta["progressToken"] if has_id(meta, "progressToken") else None
