"""Applies the relay's rules to the traffic between one client and its process. It does no I/O."""

from collections.abc import Callable

from boxd.errors import BOXD_ERROR, BoxdError, CapacityError, MessageTooLargeError
from boxd.model.config import MEGABYTE
from boxd.protocol.error_masking import mask_errors
from boxd.protocol.long_text import LongText
from boxd.protocol.messages import (
    CANCELLED,
    METHOD_NOT_FOUND,
    Frame,
    Line,
    Message,
    RequestId,
    Text,
    error_reply,
    get_object,
    has_id,
    is_reply,
    is_request,
    line_of,
    parse,
    parse_mended,
    set_trace_context,
    unreadable,
)
from boxd.protocol.stdout_lines import StdoutLines, StrayLine
from boxd.protocol.text_reader import excess_error
from boxd.relay.calls import Calls
from boxd.relay.open_requests import MAX_OPEN_REQUESTS, OpenRequests, error_frame
from boxd.relay.routed import Routed
from boxd.relay.tool_rules import ToolRules
from boxd.relay.tool_screen import ToolScreen
from boxd.telemetry.lines import GAP

# What an open request is reckoned to cost, with the longest id.
_OPEN_REQUEST_BYTES = 1500
_FAILURES_IN_A_STEP = 500
_MENDED = (
    "A message had NaN, half of a surrogate pair or very deep nesting, and was mended so that clients can read it."
)


class Exchange:
    """Takes what a client and its process send, and says what has to be sent where.

    Each frame is parsed here, once. It is passed on in its original text, unless a rule has had to change it.
    """

    def __init__(
        self,
        max_message_bytes: int,
        is_enabled: Callable[[str], bool] | None = None,
        mask: Callable[[str], str] | None = None,
        calls: Calls | None = None,
        screen: ToolScreen | None = None,
        *,
        is_editable: bool = False,
    ) -> None:
        """Each optional argument adds a rule.

        `is_enabled` tells which tools the client may have, and `mask` is applied to the text of the server's errors.
        `calls` records the calls of tools, and `screen` holds back the tools that are new or have changed.
        A server that `is_editable` has `tool_rules` in any case, since an edit may give it some.
        """
        # Whether the server has sent any JSON-RPC yet.
        self.server_spoke = False
        # Once this is set, it is the answer to each new request. Replies and notifications still pass.
        self.closed_with: BoxdError | None = None

        self._max_message_bytes = max_message_bytes
        self._mask = mask
        # A line of up to twice the limit is still parsed, so that only the request that it answers has to fail.
        self._lines = StdoutLines(2 * max_message_bytes)
        self._calls = calls
        self._requests = OpenRequests(calls)
        has_rules = is_enabled or screen or is_editable
        self._tool_rules = ToolRules(is_enabled, screen, self._requests) if has_rules else None

    @property
    def tool_rules(self) -> ToolRules | None:
        return self._tool_rules

    def is_open(self, request_id: RequestId) -> bool:
        """Tell whether the client has a request of that id open."""
        return request_id in self._requests.methods

    @property
    def waiting(self) -> bool:
        """Whether the client has any request open."""
        return bool(self._requests.methods)

    @property
    def owed_replies(self) -> bool:
        """Whether the client has any request open, apart from subscriptions."""
        return self._requests.owed_replies

    @property
    def has_running_calls(self) -> bool:
        """Whether the client has any request open, apart from subscriptions and the handshake."""
        return self._requests.has_running_calls

    @property
    def overflowed(self) -> bool:
        """Whether a line of stdout has been too long to keep. Nothing more from the server can then be understood."""
        return self._lines.overflowed

    @property
    def held_bytes(self) -> int:
        """About how much memory the unfinished line of stdout, the open requests and the calls that wait take."""
        size = self._lines.held_bytes + _OPEN_REQUEST_BYTES * len(self._requests.methods)
        screen = self._tool_rules.screen if self._tool_rules else None
        return size + screen.waiting_bytes if screen else size

    def from_client(self, *texts: Text) -> Routed:
        """Take the text of the client's next frames."""
        routed = Routed()
        for text in texts:
            self._take_client_frame(text, routed)
        return routed

    def from_server(self, data: bytes) -> Routed:
        """Take the next piece of stdout. An empty piece is its end."""
        routed = Routed()
        for line in self._lines.feed(data):
            if isinstance(line, bytes):
                self._take_server_line(line, routed)
            elif isinstance(line, StrayLine):
                routed.to_log.append(line.start + GAP + line.end)
            else:
                self._take_long_server_line(line, routed)
        return routed

    def expect_raw_reply(self, request_id: RequestId) -> None:
        """Have the reply to a request that is about to come passed on unmended, and with all of its tools.

        This is for the catalog, which sorts the tools itself. It leaves out an entry that is not plain JSON, since
        mending could change the entry's name or schema.
        """
        self._requests.raw_ids.add(request_id)

    def fail(self, error: BoxdError) -> list[Frame]:
        """End every open request with an error, and return the replies."""
        if self._tool_rules:
            self._tool_rules.drop_waiting()
        return self._requests.fail_all(error)

    def fail_some(self, error: BoxdError) -> list[Frame]:
        """If more requests are open than `fail` should end in one step, end some of them, and return the replies."""
        if len(self._requests.methods) <= _FAILURES_IN_A_STEP:
            return []
        return self._requests.fail_oldest(error, _FAILURES_IN_A_STEP)

    def stop_waiting_for_the_list(self) -> Routed:
        """Decide on the calls that wait for the server's list of tools, though that has not come."""
        routed = Routed()
        # A server that has not spoken yet is still starting, and its start-up timeout bounds that wait.
        if self._tool_rules and self.server_spoke:
            self._tool_rules.stop_waiting(routed)
        return routed

    def refuse_probes(self, routed: Routed) -> None:
        """Take each `server/discover` out of what is routed to the server, and refuse it as a legacy server should.

        The cancellation of a probe is taken out too. A client sends one if the server has been slow to start.
        """
        probe_ids = []
        for line in list(routed.to_server):
            match parse(line.decode() if isinstance(line, bytes) else line):
                case [{"method": "server/discover", "id": request_id}]:
                    probe_ids.append(request_id)
                    routed.to_server.remove(line)
                case [{"method": "notifications/cancelled", "params": {"requestId": cancelled}}]:
                    if cancelled in probe_ids:
                        routed.to_server.remove(line)

        for request_id in probe_ids:
            if request_id in self._requests.methods:
                refusal = error_reply(request_id, METHOD_NOT_FOUND, "Method not found")
                self._requests.answer(refusal)
                routed.to_client.append(Frame.from_message(refusal))

    def too_large(self, sender: str) -> MessageTooLargeError:
        """Build the error for an oversized message from the "client" or the "server"."""
        limit_mb = self._max_message_bytes / MEGABYTE
        return MessageTooLargeError(
            f"A message from the {sender} was larger than limits.max_message_mb ({limit_mb:g} MB).",
            "Ask for less at a time, or raise that limit in boxd.toml.",
        )

    def _take_client_frame(self, text: Text, routed: Routed) -> None:
        if not isinstance(text, str) and text.excess:
            self._refuse_excess_from_client(text, routed)
            return
        messages = parse(text)
        if not messages:
            routed.to_client.append(Frame.from_message(unreadable(messages)))
            return

        if self._tool_rules and self._tool_rules.restricts_calls:
            allowed = self._tool_rules.refuse_disabled_calls(Frame(text, messages), routed)
            if allowed is None:
                return
            text = allowed.text
            messages = allowed.messages

        line = line_of(text)
        size = len(line) - 1 if isinstance(line, bytes) else line.size
        if self.closed_with and any(map(is_request, messages)):
            routed.to_client += self._requests.turn_away(messages, self.closed_with)
        elif size > self._max_message_bytes:
            self._refuse_from_client(messages, self.too_large("client"), routed)
        elif not self._requests.has_room_for(messages):
            error = CapacityError(f"{MAX_OPEN_REQUESTS} requests are open.", "Wait for replies.", phase="run")
            routed.note_refusal(error)
            routed.to_client += self._requests.turn_away(messages, error)
        else:
            self._forward_to_server(messages, line, routed)

    def _forward_to_server(self, messages: list[Message], line: Line, routed: Routed) -> None:
        for message in messages:
            if is_request(message):
                self._requests.open(message)
            if message.get("method") == CANCELLED:
                self._note_cancellation(get_object(message, "params"))
        if self._calls and self._calls.new_contexts:
            line = _with_new_contexts(line, self._calls)

        if self._tool_rules:
            self._tool_rules.forward(messages, line, routed)
        else:
            routed.to_server.append(line)

    def _note_cancellation(self, params: Message) -> None:
        if has_id(params, "requestId"):
            self._requests.cancel(params)
            if self._tool_rules:
                self._tool_rules.note_cancellation(params["requestId"])

    def _refuse_excess_from_client(self, text: LongText, routed: Routed) -> None:
        error = excess_error(text, "client")
        self._refuse_from_client(text.messages or [], error, routed)
        if text.may_hide_ids:
            routed.to_client.append(Frame.from_message(error_reply(None, BOXD_ERROR, error.message, error.as_json())))

    def _refuse_from_client(self, messages: list[Message], error: BoxdError, routed: Routed) -> None:
        """Give an error to whoever waits: the client for its requests, and the server for the client's replies."""
        routed.note_refusal(error)
        routed.to_log.append(error.message)
        routed.to_client += self._requests.turn_away(messages, error)
        routed.to_server += [_error_line(reply["id"], error) for reply in filter(is_reply, messages)]

    def _take_server_line(self, line: bytes, routed: Routed) -> None:
        text = line.decode(errors="replace").removeprefix("\ufeff").removesuffix("\r")
        # Failing to parse is slow, and a server may print lines by the million.
        parsed = parse_mended(text) if '"jsonrpc"' in text else None
        if parsed is None:
            routed.to_log.append(text)
            return
        was_mended = parsed.text is not text
        frame = self._filter_from_server(parsed, routed, was_mended=was_mended)
        if frame is None:
            return
        # The text as it was written would undo whatever a rule has changed.
        if was_mended and frame is parsed:
            frame = self._unmended_if_wanted(frame, text)
        self._forward_to_client(frame, len(line.removesuffix(b"\r")), routed)

    def _take_long_server_line(self, text: LongText, routed: Routed) -> None:
        if text.excess or not text.messages:
            self.server_spoke = True
            error = excess_error(text, "server")
            self._refuse_from_server(text.messages or [], error, routed)
            if text.may_hide_ids:
                # Any open request may be the one that it answers, and would then wait for ever.
                routed.to_client += self.fail(error)
            return

        frame = self._filter_from_server(Frame(text, text.messages), routed, was_mended=text.was_mended)
        if frame:
            self._forward_to_client(frame, text.size, routed)

    def _filter_from_server(self, parsed: Frame, routed: Routed, *, was_mended: bool) -> Frame | None:
        """Return what the client may see of a server's frame. That is the same frame, unless a rule has changed it."""
        self.server_spoke = True
        if was_mended:
            routed.to_log.append(_MENDED)
        frame = self._tool_rules.filter_from_server(parsed, routed) if self._tool_rules else parsed
        if frame and self._mask and mask_errors(frame.messages, self._mask):
            return frame.with_messages(frame.messages)
        return frame

    def _forward_to_client(self, frame: Frame, written_bytes: int, routed: Routed) -> None:
        if written_bytes > self._max_message_bytes:
            self._refuse_from_server(frame.messages, self.too_large("server"), routed)
            return
        for message in frame.messages:
            if is_reply(message):
                self._requests.answer(message)
        routed.to_client.append(frame)

    def _unmended_if_wanted(self, mended: Frame, written: str) -> Frame:
        """Return the frame as the server wrote it, if it has only a reply that is wanted so."""
        first = mended.messages[0]
        if len(mended.messages) > 1 or not is_reply(first) or first["id"] not in self._requests.raw_ids:
            return mended
        messages = parse(written)
        return Frame(written, messages) if messages else mended

    def _refuse_from_server(self, messages: list[Message], error: BoxdError, routed: Routed) -> None:
        """Give an error to whoever waits: the client for the server's replies, and the server for its requests."""
        routed.note_refusal(error)
        routed.to_log.append(error.message)
        for message in messages:
            if is_reply(message):
                self._requests.answer(message, error.code)
                routed.to_client.append(error_frame(message["id"], error))
            elif is_request(message):
                routed.to_server.append(_error_line(message["id"], error))


def _with_new_contexts(line: Line, calls: Calls) -> Line:
    """Return a line whose requests were just noted, with the trace contexts that the server has to get."""
    if isinstance(line, bytes):
        return calls.with_new_contexts(line)
    messages = line.messages or []
    for request in filter(is_request, messages):
        if request["id"] in calls.new_contexts:
            set_trace_context(request, calls.new_contexts[request["id"]])
    calls.new_contexts.clear()
    return line_of(Frame(line, messages).with_messages(messages).text)


def _error_line(request_id: RequestId, error: BoxdError) -> Line:
    return line_of(error_frame(request_id, error).text)
