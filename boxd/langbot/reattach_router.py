"""Routes messages between one process and the clients that attach to it, one after another. It does no I/O.

No client gets what was meant for an earlier one. Each counts its ids from the start, so the process is given ids and
progress tokens that are chosen here.
"""

import json

from boxd.errors import BoxdError, CapacityError, MessageTooLargeError, StoppedError
from boxd.protocol.messages import (
    CANCELLED,
    PROGRESS,
    Frame,
    Line,
    Message,
    RequestId,
    Text,
    boxd_error_reply,
    dump_for_a_log,
    get_object,
    has_id,
    is_request,
    line_of,
    parse,
    pieces_of,
    unreadable,
    write,
)
from boxd.protocol.request_ids import ClientRequest, RequestIds, progress_token_in
from boxd.protocol.text_reader import MAX_WHOLE_VALUES, bulks_in, excess_error
from boxd.relay.open_requests import MAX_OPEN_REQUESTS, error_frame
from boxd.relay.routed import Routed

_NO_CLIENT = StoppedError("No client is attached.", "Ask again later.")
_TOO_MANY_REQUESTS = CapacityError(f"{MAX_OPEN_REQUESTS} requests are open.", "Wait for replies.", phase="run")
# Only the attached client has open requests, so one number serves for every client.
_CLIENT = 0
# A character that is written as an escape takes up to this many times its size in UTF-8.
_ESCAPES_GROWTH = 3


class ReattachRouter:
    """The open requests between a process and the client that is attached to it now, in both directions."""

    def __init__(self, max_bytes: int, too_large: MessageTooLargeError) -> None:
        """A client takes no message above `max_bytes`. In the place of such a reply it gets `too_large`."""
        self._max_bytes = max_bytes
        self._too_large = too_large
        self._is_attached = False
        self._client_requests = RequestIds[ClientRequest]()
        self._server_request_ids: set[RequestId] = set()

    def change_client(self, *, is_attached: bool) -> Routed:
        """Forget the last client, and fail what the server has asked of it. `is_attached` says if another has come."""
        self._is_attached = is_attached
        # Its calls are not cancelled, since some servers die of that. Their replies will be dropped.
        self._client_requests.remove_all()

        routed = Routed()
        for request_id in self._server_request_ids:
            _fail_server_request(request_id, _NO_CLIENT, routed)
        self._server_request_ids.clear()
        return routed

    def from_client(self, text: Text) -> Routed:
        """Route the text of a frame from the attached client."""
        routed = Routed()
        messages = parse(text)
        if not isinstance(text, str) and text.excess and text.messages:
            error = excess_error(text, "client")
            routed.note_refusal(error)
            routed.to_client += [error_frame(each["id"], error) for each in filter(is_request, text.messages)]
            return routed
        if not messages:
            routed.to_client.append(Frame.from_message(unreadable(messages)))
            return routed

        for message in messages:
            translated = self._for_server(message)
            if translated:
                routed.to_server.append(_encode(translated))
        return routed

    def from_server(self, frame: Frame) -> Routed:
        """Route a frame from the server. The client gets a batch as single messages."""
        routed = Routed()
        for message in frame.messages:
            if "method" not in message:
                self._take_server_reply(message, routed)
            elif has_id(message):
                self._take_server_request(message, routed)
            else:
                self._take_server_notification(message, routed)
        return routed

    def _for_server(self, message: Message) -> Message | None:
        """Return a client's message as the server gets it, or None if it is about a request that is not open."""
        if "method" not in message:
            return self._reply_for_server(message)
        if has_id(message):
            return self._request_for_server(message)
        if message["method"] == CANCELLED:
            return self._cancellation_for_server(message)
        return message

    def _reply_for_server(self, reply: Message) -> Message | None:
        if not has_id(reply) or reply["id"] not in self._server_request_ids:
            return None
        self._server_request_ids.remove(reply["id"])
        return reply

    def _request_for_server(self, request: Message) -> Message:
        params = get_object(request, "params")
        asked = ClientRequest(client=_CLIENT, id=request["id"], progress_token=progress_token_in(params))
        self._client_requests.add(asked)

        translated = request | {"id": asked.server_id}
        if params:
            translated["params"] = asked.params_for_server(params)
        return translated

    def _cancellation_for_server(self, cancellation: Message) -> Message | None:
        params = get_object(cancellation, "params")
        if not has_id(params, "requestId"):
            return None
        asked = self._client_requests.find_by_client(_CLIENT, params["requestId"])
        if asked is None:
            return None
        self._client_requests.remove(asked)
        return cancellation | {"params": params | {"requestId": asked.server_id}}

    def _take_server_reply(self, reply: Message, routed: Routed) -> None:
        if not has_id(reply):
            # It does not say whose request it answers.
            routed.to_log.append(dump_for_a_log(reply))
            return
        asked = self._client_requests.find(reply["id"])
        if asked is None:
            return

        self._client_requests.remove(asked)
        if not self._send_if_it_fits(reply | {"id": asked.id}, routed):
            routed.to_client.append(error_frame(asked.id, self._too_large))

    def _take_server_request(self, request: Message, routed: Routed) -> None:
        if not self._is_attached:
            _fail_server_request(request["id"], _NO_CLIENT, routed)
        elif len(self._server_request_ids) >= MAX_OPEN_REQUESTS:
            _fail_server_request(request["id"], _TOO_MANY_REQUESTS, routed)
        elif self._send_if_it_fits(request, routed):
            self._server_request_ids.add(request["id"])
        else:
            _fail_server_request(request["id"], self._too_large, routed)

    def _take_server_notification(self, message: Message, routed: Routed) -> None:
        params = get_object(message, "params")
        if message["method"] == PROGRESS:
            asked = self._client_requests.find_by_progress(params)
            if asked:
                self._send_if_it_fits(message | {"params": asked.progress_for_client(params)}, routed)
            return

        if message["method"] == CANCELLED and has_id(params, "requestId"):
            self._server_request_ids.discard(params["requestId"])
        if self._is_attached:
            self._send_if_it_fits(message, routed)

    def _send_if_it_fits(self, message: Message, routed: Routed) -> bool:
        """Route a message to the client unless it is too large, and tell whether it was routed."""
        frame = Frame.from_message(message)
        if self._may_fit_without_escapes(message, frame):
            frame = Frame.from_message(json.loads(b"".join(pieces_of(frame.text))))
        if _size_of(frame) > self._max_bytes:
            routed.note_refusal(self._too_large)
            routed.to_log.append(self._too_large.message)
            return False
        routed.to_client.append(frame)
        return True

    def _may_fit_without_escapes(self, message: Message, frame: Frame) -> bool:
        """Tell whether to parse a message that is too large as its server wrote it, which may have been in ASCII."""
        if not self._max_bytes < _size_of(frame) <= _ESCAPES_GROWTH * self._max_bytes:
            return False
        return sum(bulk.values for bulk in bulks_in(message)) <= MAX_WHOLE_VALUES


def _size_of(frame: Frame) -> int:
    return sum(map(len, pieces_of(frame.text)))


def _fail_server_request(request_id: RequestId, error: BoxdError, routed: Routed) -> None:
    routed.to_server.append(_encode(boxd_error_reply(request_id, error)))


def _encode(message: Message) -> Line:
    return line_of(write(message))
