"""Keeps track of the requests that a process has been sent and has not answered."""

import itertools
from collections.abc import Iterable

from boxd.errors import BoxdError
from boxd.protocol.messages import Frame, Message, RequestId, boxd_error_reply, is_request
from boxd.protocol.versions import LISTEN
from boxd.relay.calls import Calls

MAX_OPEN_REQUESTS = 10_000
_MAX_METHOD_CHARS = 200
_NOT_CALLS = (LISTEN, "initialize", "server/discover")


class OpenRequests:
    """One client's open requests, so that each can be given an error if its process ends.

    Every request ends in one of its methods, which is how the call history learns each outcome.
    """

    def __init__(self, calls: Calls | None) -> None:
        # The method of each open request, by its id. Only this class changes it.
        self.methods: dict[RequestId, object] = {}
        # The ids of the requests whose replies are wanted as the server wrote them. See `Exchange.expect_raw_reply`.
        self.raw_ids: set[RequestId] = set()
        self._calls = calls

    @property
    def owed_replies(self) -> bool:
        """Whether any is open apart from subscriptions, which stay open for as long as the client does."""
        return any(method != LISTEN for method in self.methods.values())

    @property
    def has_running_calls(self) -> bool:
        """Whether any is open apart from subscriptions and the handshake, in which a server does no work."""
        return any(method not in _NOT_CALLS for method in self.methods.values())

    def has_room_for(self, messages: list[Message]) -> bool:
        """Tell whether the requests among these messages may all be opened."""
        room = MAX_OPEN_REQUESTS - len(self.methods)
        return len(messages) <= room or sum(map(is_request, messages)) <= room

    def open(self, request: Message) -> None:
        method = request["method"]
        # Only its name is kept, and no known method has a long one.
        self.methods[request["id"]] = method[:_MAX_METHOD_CHARS] if isinstance(method, str) else ""
        if self._calls:
            self._calls.note_request(request)

    def answer(self, reply: Message, error_code: str | None = None) -> None:
        """End a request with the server's reply. `error_code` is that of an error that the client gets in its place."""
        self._close(reply["id"])
        if self._calls:
            self._calls.note_reply(reply, error_code)

    def cancel(self, params: Message) -> None:
        """End the request that a client's cancellation names, since the server may never answer it."""
        self._close(params["requestId"])
        if self._calls:
            self._calls.note_cancellation(params)

    def fail(self, request_id: RequestId, error: BoxdError) -> list[Frame]:
        """End a request with an error, and return the reply. There is none if the request is no longer open."""
        if request_id not in self.methods:
            return []
        self._close(request_id)
        if self._calls:
            self._calls.end(request_id, error.code)
        return [error_frame(request_id, error)]

    def fail_all(self, error: BoxdError) -> list[Frame]:
        """End every request with an error, and return the replies."""
        replies = _error_frames(self.methods, error)
        self.methods.clear()
        self.raw_ids.clear()
        if self._calls:
            self._calls.end_all(error.code)
        return replies

    def fail_oldest(self, error: BoxdError, count: int) -> list[Frame]:
        """End up to so many requests with an error, and return the replies."""
        request_ids = list(itertools.islice(self.methods, count))
        for request_id in request_ids:
            self._close(request_id)
            if self._calls:
                self._calls.end(request_id, error.code)
        return _error_frames(request_ids, error)

    def turn_away(self, messages: list[Message], error: BoxdError) -> list[Frame]:
        """Refuse the requests among these messages without opening them, and return the replies."""
        request_ids = [message["id"] for message in messages if is_request(message)]
        self.raw_ids.difference_update(request_ids)
        if self._calls:
            self._calls.record_turned_away(messages, error.code)
        return _error_frames(request_ids, error)

    def note_disabled(self, messages: list[Message]) -> None:
        """Record messages that were never opened, because they call a tool that is not enabled."""
        if self._calls:
            self._calls.record_disabled(messages)

    def _close(self, request_id: RequestId) -> None:
        self.methods.pop(request_id, None)
        self.raw_ids.discard(request_id)


def _error_frames(request_ids: Iterable[RequestId], error: BoxdError) -> list[Frame]:
    # There may be thousands, so the error is put into words only once.
    reply = boxd_error_reply(0, error)
    return [Frame.from_message(reply | {"id": request_id}) for request_id in request_ids]


def error_frame(request_id: RequestId, error: BoxdError) -> Frame:
    """Build the frame that answers a request with an error of boxd's own."""
    return Frame.from_message(boxd_error_reply(request_id, error))
