"""The relay's rules, free of I/O. It notes which requests are open, and forwards the original text."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from boxd.errors import BoxdError, CapacityError, MessageTooLargeError
from boxd.model.config import MEGABYTE
from boxd.protocol.error_masking import mask_errors
from boxd.protocol.messages import (
    CANCELLED,
    INVALID_PARAMS,
    Message,
    RequestId,
    dump,
    failure,
    get_object,
    has_id,
    parse,
    parse_mended,
    refusal,
    unreadable,
)
from boxd.protocol.tool_filters import called_tool, drop_respelt_keys, hide_tools, is_a_listing, may_pass
from boxd.relay.calls import Calls
from boxd.relay.tool_guard import held_error
from boxd.relay.tool_screen import TOOLS_CHANGED, Frame, Screened, ToolScreen

MAX_OPEN_REQUESTS = 10_000
_MENDED = (
    "A message had NaN, half of a surrogate pair or very deep nesting, and was mended so that clients can read it."
)


@dataclass(slots=True)
class Routed:
    """Where the input that was just taken in has to go."""

    to_client: list[str] = field(default_factory=list)
    to_server: list[bytes] = field(default_factory=list)
    to_log: list[str] = field(default_factory=list)
    # The client's frames that had waited for the server's list of tools, and boxd's own requests for that list.
    released: list[bytes] = field(default_factory=list)
    # The code and the message of each refusal.
    refusals: list[tuple[str, str]] = field(default_factory=list)


class Exchange:
    """The traffic between one client and its process."""

    def __init__(
        self,
        max_message_bytes: int,
        allows_tool: Callable[[str], bool] | None = None,
        mask: Callable[[str], str] | None = None,
        calls: Calls | None = None,
        screen: ToolScreen | None = None,
        *,
        for_a_hub: bool = False,
    ) -> None:
        """`mask` is applied to the text of the server's errors.

        A hub gets the server's messages unmended and its lists whole, since the catalog must see them as they are.
        """
        self._for_a_hub = for_a_hub
        self._screen = screen
        self._mask = mask
        self._calls = calls
        self._allows_tool = allows_tool
        self._cap = max_message_bytes
        self._partial = bytearray()
        # With each one's method.
        self._open: dict[RequestId, object] = {}
        self.server_spoke = False
        # Set when a line has passed twice the cap. Nothing more from the server can then be understood.
        self.overflowed = False
        # Once set, it is the answer to each new request. Replies and notifications still pass.
        self.closed_with: BoxdError | None = None

    @property
    def waiting(self) -> bool:
        return bool(self._open)

    @property
    def owed_replies(self) -> bool:
        """Like `waiting`, but for subscriptions, which stay open as long as the client does."""
        return any(method != "subscriptions/listen" for method in self._open.values())

    def from_client(self, *frames: str) -> Routed:
        routed = Routed()
        for frame in frames:
            self._client_frame(frame, routed)
        return routed

    def from_server(self, data: bytes) -> Routed:
        """Take in the next piece of stdout. An empty one is its end."""
        routed = Routed()
        *ends, rest = (data or b"\n" * bool(self._partial)).split(b"\n")
        for end in ends:
            line: bytes | bytearray = end
            if self._partial:
                self._partial += end
                line, self._partial = self._partial, bytearray()
            self.overflowed |= len(line) > 2 * self._cap
            if not self.overflowed:
                self._server_line(line, routed)
        self.overflowed |= len(self._partial) + len(rest) > 2 * self._cap
        if not self.overflowed:
            self._partial += rest
        return routed

    def fail(self, error: BoxdError) -> list[str]:
        """A reply for each open request."""
        requests, self._open = self._open, {}
        if self._screen:
            self._screen.drop_waiting()
        if self._calls:
            self._calls.end_all(error.code)
        return [error_reply(request, error) for request in requests]

    def stop_waiting_for_the_list(self) -> Routed:
        """A server that has not spoken yet is still starting, and its startup timeout bounds that wait."""
        routed = Routed()
        if self._screen and self.server_spoke:
            routed.released += self._carry_out(self._screen.give_up(), routed)
        return routed

    def too_large(self, sender: str) -> MessageTooLargeError:
        return MessageTooLargeError(
            f"A message from the {sender} was larger than limits.max_message_mb ({self._cap / MEGABYTE:g} MB).",
            "Ask for less at a time, or raise that limit in boxd.toml.",
        )

    def _client_frame(self, frame: str, routed: Routed) -> None:
        messages = parse(frame)
        if not messages:
            routed.to_client.append(dump(unreadable(messages)))
            return
        if self._allows_tool or (self._screen and self._screen.guard.is_holding):
            # What was parsed is forwarded, so that the server cannot read the frame differently.
            judged = [(message, may_pass(message, self._allows_tool or bool)) for message in messages]
            refused = [message for message, passes in judged if not passes]
            unknown = "Unknown tool: it is not enabled for this server."
            routed.to_client += [dump(refusal(request, INVALID_PARAMS, unknown)) for request in _asked(refused)]
            if self._calls:
                self._calls.refused(refused)
            routed.refusals += [("tool_disabled", "A call of a tool that is not enabled.")] * bool(refused)
            if not (messages := [message for message, passes in judged if passes]):
                return
            frame = _dump(messages, like=frame)
        # In valid JSON a raw line break can only stand between tokens.
        line = frame.replace("\n", " ").replace("\r", " ").encode()
        if self.closed_with and _asked(messages):
            self._turn_away(messages, self.closed_with, routed)
        elif len(line) > self._cap:
            error = self.too_large("client")
            routed.refusals.append((error.code, error.message))
            routed.to_log.append(error.message)
            self._turn_away(messages, error, routed)
            routed.to_server += [_line(error_reply(answered, error)) for answered in _answered(messages)]
        elif len(messages) > (room := MAX_OPEN_REQUESTS - len(self._open)) and len(_asked(messages)) > room:
            crowded = CapacityError(f"{MAX_OPEN_REQUESTS} requests are open.", "Wait for replies.", phase="run")
            routed.refusals.append((crowded.code, crowded.message))
            self._turn_away(messages, crowded, routed)
        else:
            for message in messages:
                self._note(message)
            if self._screen is None or self._screen.lets_pass(messages):
                routed.to_server.append(line + b"\n")
            else:
                routed.to_server += self._carry_out(self._screen.take(Frame(messages, line + b"\n")), routed)

    def _turn_away(self, messages: list[Message], error: BoxdError, routed: Routed) -> None:
        routed.to_client += [error_reply(request, error) for request in _asked(messages)]
        if self._calls:
            self._calls.turned_away(messages, error.code)

    def _carry_out(self, screened: Screened, routed: Routed) -> list[bytes]:
        """Answer the calls that were refused. Gives the lines for the server."""
        assert self._screen
        for call in screened.refused:
            error = held_error(self._screen.guard.server, str(called_tool(call)))
            routed.refusals.append((error.code, error.message))
            if has_id(call) and self._open.pop(call["id"], None):
                routed.to_client.append(error_reply(call["id"], error))
                if self._calls:
                    self._calls.end(call["id"], error.code)
        return screened.to_server

    def _server_line(self, line: bytes | bytearray, routed: Routed) -> None:
        written = line.decode(errors="replace").removeprefix("\ufeff").removesuffix("\r")
        # Failing to parse is slow, and a server may print lines by the million.
        parsed = parse_mended(written) if '"jsonrpc"' in written else None
        if not parsed:
            routed.to_log.append(written)
            return
        messages = parsed.messages
        text = parsed.text
        self.server_spoke = True
        if text is not written:
            routed.to_log.append(_MENDED)
            text = written if self._for_a_hub else text
        if self._screen and self._screen_replies(messages, routed):
            if not messages:
                return
            text = _dump(messages, like=text)
        if self._allows_tool and not self._for_a_hub and hide_tools(messages, self._allows_tool):
            text = _dump(messages, like=text)
        if self._mask and mask_errors(messages, self._mask):
            text = _dump(messages, like=text)
        fits = len(line) - line.endswith(b"\r") <= self._cap
        for message in messages:
            if "method" not in message and has_id(message):
                self._open.pop(message["id"], None)
                if self._calls:
                    self._calls.answered(message, None if fits else MessageTooLargeError.code)
        if fits:
            routed.to_client.append(text)
            return
        error = self.too_large("server")
        routed.refusals.append((error.code, error.message))
        routed.to_log.append(error.message)
        routed.to_client += [error_reply(request, error) for request in _answered(messages)]
        routed.to_server += [_line(error_reply(request, error)) for request in _asked(messages)]

    def _screen_replies(self, messages: list[Message], routed: Routed) -> bool:
        """Take out the replies to boxd's own requests, and the tools that are held back. Tells whether it did."""
        assert self._screen
        screen = self._screen
        is_changed = False
        kept = []
        for message in messages:
            if message.get("method") == TOOLS_CHANGED:
                screen.guard.note_change()
            elif screen.is_own_reply(message):
                routed.released += self._carry_out(screen.take_reply(message), routed)
                is_changed = True
                continue
            kept.append(message)
            is_a_reply = "method" not in message and has_id(message)
            asked = self._open.get(message["id"]) if is_a_reply else None
            # A client may take the id "1" for 1, so a list under an id that is not open is filtered too.
            may_be_a_listing = asked in (None, "tools/list")
            if may_be_a_listing:
                is_changed |= drop_respelt_keys(message, "result") | drop_respelt_keys(
                    get_object(message, "result"), "tools"
                )
            if may_be_a_listing and is_a_listing(message.get("result")):
                screen.see(message)
                is_changed |= not self._for_a_hub and screen.guard.hide(message["result"], self._allows_tool)
            if is_a_reply:
                screen.end_request(message["id"])
        messages[:] = kept
        return is_changed

    def _note(self, message: Message) -> None:
        if "method" in message and has_id(message):
            self._open[message["id"]] = message["method"]
            if self._calls:
                self._calls.asked(message)
        if message.get("method") == CANCELLED and has_id(params := get_object(message, "params"), "requestId"):
            self._open.pop(params["requestId"], None)  # It may never be answered.
            if self._screen:
                self._screen.end_request(params["requestId"])
            if self._calls:
                self._calls.cancelled(params)


def error_reply(request: RequestId, error: BoxdError) -> str:
    return json.dumps(failure(request, error))


def _dump(messages: list[Message], *, like: str) -> str:
    return dump(messages if like.lstrip().startswith("[") else messages[0])


def _line(text: str) -> bytes:
    return text.encode() + b"\n"


def _asked(messages: list[Message]) -> list[RequestId]:
    return [message["id"] for message in messages if "method" in message and has_id(message)]


def _answered(messages: list[Message]) -> list[RequestId]:
    return [message["id"] for message in messages if "method" not in message and has_id(message)]
