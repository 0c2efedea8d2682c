"""Keeps the calls of held-back tools from a server, even if the client has not listed them. Free of I/O.

A call of a tool whose definition the process has not shown yet waits while boxd asks for the list itself. The client's
later requests and notifications wait behind it, so that the server gets them in their order.
"""

import secrets
from collections import deque
from dataclasses import dataclass, field

from boxd.protocol import versions
from boxd.protocol.messages import Frame, Message, RequestId, dump, get_object, has_id, notification, request
from boxd.protocol.paging import MAX_PAGES, Paging
from boxd.protocol.tool_filters import called_tool, has_a_name, is_a_listing
from boxd.relay.tool_guard import ToolGuard
from boxd.tasks import Wakeup

TOOLS_CHANGED = "notifications/tools/list_changed"


@dataclass(frozen=True)
class _WaitingFrame:
    """A client's message or batch, parsed and as a line for the server."""

    messages: list[Message]
    line: bytes


@dataclass
class Screened:
    """What is to be done with the frames that need not wait any longer."""

    to_server: list[bytes] = field(default_factory=list)
    refused: list[Message] = field(default_factory=list)


class ToolScreen:
    """The frames of one client on their way past a guard."""

    def __init__(self, guard: ToolGuard) -> None:
        self.guard = guard
        # The id of boxd's own request for a page of the list, while that is open.
        self.asking: str | None = None
        self.began_asking = Wakeup()
        self.waiting_bytes = 0
        self._waiting: deque[_WaitingFrame] = deque()
        self._id_prefix = f"boxd-{secrets.token_hex(8)}-"
        self._requests = 0
        self._envelope: Message = {}
        # How far boxd has come in its own reading of the list, and the names that it has read.
        self._paging = Paging()
        self._names_read: set[str] = set()
        self._subscriptions: set[RequestId] = set()
        # The cursor of each request for a page of tools that is open, by its id as `_loosely` writes it.
        self._pages: dict[str, object] = {}

    def lets_pass(self, messages: list[Message]) -> bool:
        """Whether a frame can go straight to the server. If not, it must be given to `take`."""
        is_clear = True
        for message in messages:
            if "method" not in message:  # The server may need this reply before it can give its list.
                continue
            name = called_tool(message)
            if name is None:
                self._note(message)
            if self._waiting or (name is not None and (not self.guard.can_judge(name) or self.guard.refuses(name))):
                is_clear = False
            elif name is not None:
                self.guard.note_call()
        return is_clear

    def take(self, messages: list[Message], line: bytes) -> Screened:
        """Take a frame that `lets_pass` has not let pass, both parsed and as its line for the server."""
        self._waiting.append(_WaitingFrame(messages, line))
        self.waiting_bytes += len(line)
        return Screened() if self.asking else self._advance()

    def is_own_reply(self, message: Message) -> bool:
        number = message.get("id")
        return isinstance(number, str) and number.startswith(self._id_prefix) and "method" not in message

    def see(self, reply: Message) -> None:
        """Show the guard a reply that has a page of tools.

        One that nobody asked for is not shown. A server could send those without end, and the cost of each grows with
        its pins.
        """
        if has_id(reply) and _loosely(reply["id"]) in self._pages:
            self.guard.see(reply["result"], self._pages.pop(_loosely(reply["id"])))

    def take_reply(self, reply: Message) -> Screened:
        """Take the server's answer to a request of boxd's own."""
        result = get_object(reply, "result")
        if is_a_listing(result):
            self.see(reply)
        self.end_request(reply["id"])
        if reply["id"] != self.asking:
            return Screened()
        if not is_a_listing(result) and not self._paging.may_be_past_the_end:
            return self.give_up()
        if is_a_listing(result) and self._turn_page(result):
            return Screened([self._ask({"cursor": self._paging.cursor})])
        self.asking = None
        self.guard.end_list()
        return self._advance()

    def give_up(self) -> Screened:
        """The server gives no list. The calls that wait are judged by what other processes have shown."""
        self.asking = None
        if self._paging.pages_read:
            self.guard.end_pinning()
        return self._advance(may_ask=False)

    def drop_waiting(self) -> None:
        self.asking = None
        self.waiting_bytes = 0
        self._waiting.clear()

    def end_request(self, number: RequestId) -> None:
        """It has been answered or cancelled."""
        self._subscriptions.discard(number)
        self._pages.pop(_loosely(number), None)

    def announcements(self, *, even_unasked: bool) -> list[Frame]:
        """What tells the client that its tools have changed. In the modern era only a subscriber may be told."""
        stamps = [{"_meta": {versions.SUBSCRIPTION: number}} for number in self._subscriptions]
        if not self.guard.is_modern or (even_unasked and not stamps):
            return [Frame.from_message(notification(TOOLS_CHANGED))]
        return [Frame.from_message(notification(TOOLS_CHANGED, stamp)) for stamp in stamps]

    def _note(self, message: Message) -> None:
        if message["method"] == "initialize":
            self.guard.note_request(message)
        elif message["method"] == "tools/list" and has_id(message):
            self.guard.note_request(message)
            self._pages[_loosely(message["id"])] = get_object(message, "params").get("cursor")
        elif message["method"] == versions.LISTEN and has_id(message):
            wanted = get_object(get_object(message, "params"), "notifications")
            if wanted.get("toolsListChanged"):
                self._subscriptions.add(message["id"])

    def _turn_page(self, result: Message) -> bool:
        """Tells whether to ask for another page."""
        names = {tool["name"] for tool in result["tools"] if has_a_name(tool)}
        has_more = self._paging.turn(result.get("nextCursor"), had_news=not names <= self._names_read)
        self._names_read |= names
        return has_more and self._paging.pages_read < MAX_PAGES and not self.guard.has_overflowed

    def _advance(self, *, may_ask: bool = True) -> Screened:
        screened = Screened()
        while self._waiting:
            frame = self._waiting[0]
            unknown = next(filter(self._is_unknown, frame.messages), None)
            if unknown and may_ask:
                screened.to_server.append(self._ask_on_behalf_of(unknown))
                break
            self._waiting.popleft()
            self.waiting_bytes -= len(frame.line)
            self._judge(frame, screened)
        return screened

    def _is_unknown(self, message: Message) -> bool:
        name = called_tool(message)
        return name is not None and not self.guard.can_judge(name)

    def _judge(self, frame: _WaitingFrame, screened: Screened) -> None:
        passed = []
        for message in frame.messages:
            name = called_tool(message)
            if name is not None and self.guard.refuses(name):
                screened.refused.append(message)
                continue
            passed.append(message)
            if name is not None:
                self.guard.note_call()
        if len(passed) == len(frame.messages):
            screened.to_server.append(frame.line)
        elif passed:
            screened.to_server.append(dump(passed).encode() + b"\n")

    def _ask_on_behalf_of(self, call: Message) -> bytes:
        """With the call's envelope, so that the server gives the list that it would give this client."""
        self.guard.note_request(call)
        meta = get_object(get_object(call, "params"), "_meta")
        self._envelope = {key: meta[key] for key in versions.ENVELOPE if key in meta}
        self._paging = Paging()
        self._names_read = set()
        return self._ask({})

    def _ask(self, params: Message) -> bytes:
        self._requests += 1
        self.asking = f"{self._id_prefix}{self._requests}"
        self.began_asking.notify()
        self._pages[self.asking] = params.get("cursor")
        if self._envelope:
            params = params | {"_meta": self._envelope}
        return dump(request(self.asking, "tools/list", params)).encode() + b"\n"


def _loosely(number: RequestId) -> str:
    """Some clients take 1, 1.0 and "1" for the same id."""
    return str(number).removesuffix(".0")
