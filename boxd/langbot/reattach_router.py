"""Clients take turns with one process, and none gets what was meant for an earlier one. Free of I/O.

Every client counts its ids from the start, so the process is given ids and progress tokens that are chosen here.
"""

import itertools
import json
from dataclasses import dataclass

from boxd.errors import CapacityError, MessageTooLargeError, StoppedError
from boxd.protocol.messages import CANCELLED, Message, RequestId, dump, failure, get_object, has_id, parse, unreadable
from boxd.relay.exchange import MAX_OPEN_REQUESTS, Routed

_NO_CLIENT = StoppedError("No client is attached.", "Ask again later.")
_CROWDED = CapacityError(f"{MAX_OPEN_REQUESTS} requests are open.", "Wait for replies.", phase="run")


@dataclass(frozen=True)
class _Asked:
    id: RequestId
    progress_token: RequestId | None


class ReattachRouter:
    def __init__(self, max_bytes: int, too_large: MessageTooLargeError) -> None:
        """A client takes no message above `max_bytes`, and gets `too_large` for such a reply."""
        self._max_bytes = max_bytes
        self._too_large = too_large
        self._numbers = itertools.count(1)
        self._is_taken = False
        self._by_client: dict[int, _Asked] = {}
        self._by_server: set[RequestId] = set()

    def hand_over(self, *, is_taken: bool) -> Routed:
        """The last client's calls are not cancelled, since some servers die of that. Their replies are dropped."""
        unanswered, self._by_server, self._by_client, self._is_taken = self._by_server, set(), {}, is_taken
        return Routed(to_server=[_encoded(failure(number, _NO_CLIENT)) for number in unanswered])

    def from_client(self, frame: str) -> Routed:
        if not (messages := parse(frame)):
            return Routed(to_client=[json.dumps(unreadable(messages))])
        return Routed(to_server=[_encoded(each) for each in map(self._for_server, messages) if each])

    def from_server(self, frame: str) -> Routed:
        routed = Routed()
        for message in parse(frame) or ():
            if "method" not in message and not has_id(message):  # It does not say whose it is.
                routed.to_log.append(json.dumps(message))
            elif "method" in message and has_id(message):
                self._ask_client(message, routed)
            elif (own := self._for_client(message)) and not self._pass_on(own, routed) and "method" not in own:
                routed.to_client.append(json.dumps(failure(own["id"], self._too_large)))
        return routed

    def _for_server(self, message: Message) -> Message | None:
        params = get_object(message, "params")
        if "method" not in message:
            if not (has_id(message) and message["id"] in self._by_server):
                return None
            self._by_server.remove(message["id"])
            return message
        if has_id(message):
            number, meta = next(self._numbers), get_object(params, "_meta")
            token = meta["progressToken"] if has_id(meta, "progressToken") else None
            self._by_client[number] = _Asked(message["id"], token)
            renamed = {} if token is None else {"params": params | {"_meta": meta | {"progressToken": number}}}
            return message | {"id": number} | renamed
        if message["method"] != CANCELLED:
            return message
        for number, asked in self._by_client.items():
            if asked.id == params.get("requestId"):
                del self._by_client[number]
                return message | {"params": params | {"requestId": number}}
        return None

    def _for_client(self, message: Message) -> Message | None:
        params = get_object(message, "params")
        if "method" not in message:
            asked = self._by_client.pop(message["id"], None)
            return message | {"id": asked.id} if asked else None
        if message["method"] == "notifications/progress":
            asked = self._by_client.get(params["progressToken"]) if has_id(params, "progressToken") else None
            if asked is None or asked.progress_token is None:
                return None
            return message | {"params": params | {"progressToken": asked.progress_token}}
        if message["method"] == CANCELLED and has_id(params, "requestId"):
            self._by_server.discard(params["requestId"])
        return message if self._is_taken else None

    def _ask_client(self, request: Message, routed: Routed) -> None:
        if not self._is_taken or len(self._by_server) >= MAX_OPEN_REQUESTS:
            routed.to_server.append(_encoded(failure(request["id"], _CROWDED if self._is_taken else _NO_CLIENT)))
        elif self._pass_on(request, routed):
            self._by_server.add(request["id"])
        else:
            routed.to_server.append(_encoded(failure(request["id"], self._too_large)))

    def _pass_on(self, message: Message, routed: Routed) -> bool:
        """Tells whether it fits."""
        if fits := len(data := _encoded(message)) <= self._max_bytes:
            routed.to_client.append(data.decode())
        else:
            routed.refusals.append((self._too_large.code, self._too_large.message))
            routed.to_log.append(self._too_large.message)
        return fits


def _encoded(message: Message) -> bytes:
    # Escapes would make other scripts two or three times as long. Half a surrogate pair becomes its JSON escape.
    try:
        text = json.dumps(message, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except ValueError:
        text = dump(message)
    return text.encode(errors="backslashreplace")
