"""Keeps calls of held tools from reaching a server, even if the client has never listed the tools. It does no I/O.

A call of a tool whose definition the process has not shown yet waits while boxd asks for the list itself. The client's
later requests and notifications wait behind it, so that the server gets them in their order.
"""

import itertools
import secrets
from collections import deque
from dataclasses import dataclass, field

from boxd.protocol import versions
from boxd.protocol.messages import (
    Line,
    Message,
    RequestId,
    get_object,
    has_id,
    line_of,
    request,
    write,
)
from boxd.protocol.paging import MAX_PAGES, Paging
from boxd.protocol.tool_filters import called_tool, has_a_name, is_a_listing
from boxd.relay.tool_guard import ToolGuard
from boxd.tasks import Wakeup

TOOLS_CHANGED = "notifications/tools/list_changed"

_MAX_CURSOR_CHARS = 1024


@dataclass
class Screened:
    """What has to be done with the frames that need not wait any longer."""

    # The lines to send, which may end with a request of boxd's own.
    to_server: list[Line] = field(default_factory=list)
    # The calls of held tools.
    refused: list[Message] = field(default_factory=list)


@dataclass(frozen=True)
class _WaitingFrame:
    """A client's message or batch, both parsed and as a line for the server."""

    messages: list[Message]
    line: Line


@dataclass
class _OwnReading:
    """How far boxd has come in reading the server's list of tools for itself."""

    # That of the call for whose sake the list is read. A legacy client's is empty.
    envelope: Message = field(default_factory=dict)
    paging: Paging = field(default_factory=Paging)
    names: set[str] = field(default_factory=set)

    def turn_page(self, page: Message) -> bool:
        """Take in a page, and tell whether there is another that is worth asking for."""
        names = {tool["name"] for tool in page["tools"] if has_a_name(tool)}
        has_more = self.paging.advance(page.get("nextCursor"), had_news=not names <= self.names)
        self.names |= names
        return has_more and self.paging.pages_read < MAX_PAGES


class ToolScreen:
    """Makes one client's calls wait until a `ToolGuard` can decide on them, and shows that guard the server's lists."""

    def __init__(self, guard: ToolGuard) -> None:
        self.guard = guard
        # The id of boxd's own request for a page of the list, while that is open.
        self.own_request_id: str | None = None
        # Notified whenever such a request is made.
        self.began_asking = Wakeup()
        # The size of the frames that wait.
        self.waiting_bytes = 0

        self._waiting: deque[_WaitingFrame] = deque()
        self._reading = _OwnReading()
        # The prefix is random, so that no client's id can pass for one of boxd's own.
        self._own_id_prefix = f"boxd-{secrets.token_hex(8)}-"
        self._own_id_numbers = itertools.count(1)
        # The cursor of each open request for a page of tools, by that request's `_loose_id`.
        self._asked_cursors: dict[str, object] = {}

    def lets_pass(self, messages: list[Message]) -> bool:
        """Note a client's frame, and tell whether it can go straight to the server. If not, give it to `take`."""
        may_pass = True
        for message in messages:
            # A reply never waits, since the server may need it before it can give its list.
            if "method" not in message:
                continue

            name = called_tool(message)
            if name is None:
                self._note_other_request(message)
                if self._waiting:
                    may_pass = False
            elif self._waiting or not self.guard.admits_call(name):
                may_pass = False
        return may_pass

    def take(self, messages: list[Message], line: Line) -> Screened:
        """Take a frame that `lets_pass` has not let pass, both parsed and as its line for the server."""
        self._waiting.append(_WaitingFrame(messages, line))
        self.waiting_bytes += len(line)
        if self.own_request_id:
            return Screened()
        return self._decide_on_waiting()

    def is_own_reply(self, message: Message) -> bool:
        """Tell whether a message of the server's answers a request of boxd's own. If so, give it to `take_reply`."""
        request_id = message.get("id")
        return isinstance(request_id, str) and request_id.startswith(self._own_id_prefix) and "method" not in message

    def take_reply(self, reply: Message) -> Screened:
        """Take the server's answer to a request of boxd's own."""
        result = get_object(reply, "result")
        has_a_page = is_a_listing(result)
        if has_a_page:
            self.see(reply)
        self.end_request(reply["id"])

        if reply["id"] != self.own_request_id:
            # It comes too late: boxd has stopped waiting for it.
            return Screened()
        if not has_a_page and not self._reading.paging.may_be_past_the_end:
            return self.give_up()
        if has_a_page and self._reading.turn_page(result) and not self.guard.has_overflowed:
            return Screened(to_server=[self._ask_for_a_page()])

        self.own_request_id = None
        self.guard.end_list()
        return self._decide_on_waiting()

    def see(self, reply: Message) -> None:
        """Show the guard a reply that has a page of tools.

        A page that nobody asked for is not shown. A server could send those without end, and the cost of each grows
        with the number of its pins.
        """
        if has_id(reply) and _loose_id(reply["id"]) in self._asked_cursors:
            cursor = self._asked_cursors.pop(_loose_id(reply["id"]))
            self.guard.see(reply["result"], cursor)

    def give_up(self) -> Screened:
        """Stop waiting for the list. The calls that wait are decided by what other processes have shown."""
        self.own_request_id = None
        if self._reading.paging.pages_read:
            self.guard.end_pinning()
        return self._decide_on_waiting(may_ask=False)

    def drop_waiting(self) -> None:
        """Forget the frames that wait, and stop reading the list."""
        self.own_request_id = None
        self.waiting_bytes = 0
        self._waiting.clear()

    def end_request(self, request_id: RequestId) -> None:
        """Forget a request that has been answered or cancelled."""
        if self._asked_cursors:
            self._asked_cursors.pop(_loose_id(request_id), None)

    def expect_page(self, request_id: RequestId) -> None:
        """Take over a request for a page of tools that the server was sent before there was a screen."""
        self._asked_cursors[_loose_id(request_id)] = None

    def _note_other_request(self, message: Message) -> None:
        """Note what matters in a client's request that is no call."""
        method = message["method"]
        params = get_object(message, "params")
        if method == "initialize":
            self.guard.note_request(message)
        elif method == "tools/list" and has_id(message):
            self.guard.note_request(message)
            self._asked_cursors[_loose_id(message["id"])] = _kept_cursor(params.get("cursor"))

    def _decide_on_waiting(self, *, may_ask: bool = True) -> Screened:
        """Decide on the frames that wait, in their order. With `may_ask`, stop at one that needs the list read."""
        screened = Screened()
        while self._waiting:
            frame = self._waiting[0]
            undecidable = self._find_undecidable_call(frame)
            if undecidable and may_ask:
                screened.to_server.append(self._begin_reading_for(undecidable))
                break
            self._waiting.popleft()
            self.waiting_bytes -= len(frame.line)
            self._decide(frame, screened)
        return screened

    def _find_undecidable_call(self, frame: _WaitingFrame) -> Message | None:
        for message in frame.messages:
            name = called_tool(message)
            if name is not None and not self.guard.can_judge(name):
                return message
        return None

    def _decide(self, frame: _WaitingFrame, screened: Screened) -> None:
        passed = []
        for message in frame.messages:
            name = called_tool(message)
            if name is None:
                passed.append(message)
            elif self.guard.refuses(name):
                screened.refused.append(message)
            else:
                passed.append(message)
                self.guard.note_call()

        if len(passed) == len(frame.messages):
            screened.to_server.append(frame.line)
        elif passed:
            screened.to_server.append(line_of(write(passed)))

    def _begin_reading_for(self, call: Message) -> Line:
        """Ask for the first page with the call's envelope, so that it is the list which this client would be given."""
        self.guard.note_request(call)
        meta = get_object(get_object(call, "params"), "_meta")
        self._reading = _OwnReading(envelope={key: meta[key] for key in versions.ENVELOPE if key in meta})
        return self._ask_for_a_page()

    def _ask_for_a_page(self) -> Line:
        """Open boxd's own request for the next page, and return its line."""
        cursor = self._reading.paging.cursor
        self.own_request_id = f"{self._own_id_prefix}{next(self._own_id_numbers)}"
        self._asked_cursors[self.own_request_id] = cursor
        self.began_asking.notify()

        params: Message = {}
        if cursor is not None:
            params["cursor"] = cursor
        if self._reading.envelope:
            params["_meta"] = self._reading.envelope
        return line_of(write(request(self.own_request_id, "tools/list", params)))


def _loose_id(request_id: RequestId) -> str:
    """Return one key for 1, 1.0 and "1", which some clients take for the same id."""
    return str(request_id).removesuffix(".0")


def _kept_cursor(cursor: object) -> object:
    """Return what is remembered of a client's cursor. An odd one follows no page, so boxd reads the list itself."""
    is_usual = cursor is None or type(cursor) is int or (isinstance(cursor, str) and len(cursor) <= _MAX_CURSOR_CHARS)
    return cursor if is_usual else object()
