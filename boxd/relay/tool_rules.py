"""Keeps disabled and held tools from a client: out of the lists that it gets, and out of the calls that it makes.

A tool is disabled by its server's spec, or by an agent's binding. It is held if its definition is new or has changed,
until an admin accepts it.
"""

from collections.abc import Callable

from boxd.errors import TOOL_DISABLED
from boxd.protocol.messages import (
    INVALID_PARAMS,
    Frame,
    Line,
    Message,
    RequestId,
    error_reply,
    get_object,
    has_id,
    is_reply,
    is_request,
)
from boxd.protocol.tool_filters import called_tool, drop_respelt_keys, is_a_listing, may_pass, sort_tools
from boxd.relay.conversation import Conversation
from boxd.relay.open_requests import OpenRequests
from boxd.relay.routed import NotedRefusal, Routed
from boxd.relay.tool_guard import held_error
from boxd.relay.tool_screen import TOOLS_CHANGED, Screened, ToolScreen

_UNKNOWN_TOOL = "Unknown tool: it is not enabled for this server."
_DISABLED = NotedRefusal("tool_disabled", "A call of a tool that is not enabled.")


class ToolRules:
    """The part of an `Exchange` that deals with tools. It does no I/O.

    Without `is_enabled` no tool is disabled, and without `screen` none is held.
    """

    def __init__(
        self, is_enabled: Callable[[str], bool] | None, screen: ToolScreen | None, requests: OpenRequests
    ) -> None:
        self._is_enabled = is_enabled
        self.screen = screen
        self._requests = requests
        self.conversation = Conversation()

    def switch_tools(self, is_enabled: Callable[[str], bool] | None) -> None:
        """Go by other switches from now on. A call that has been taken in is not checked again."""
        self._is_enabled = is_enabled

    def start_screening(self, screen: ToolScreen) -> None:
        """Hold back changed tools from now on, since the server is no longer trusted."""
        self.screen = screen
        for request_id, method in self._requests.methods.items():
            if method == "tools/list":
                screen.expect_page(request_id)

    @property
    def restricts_calls(self) -> bool:
        """Whether there may be a tool that the client must not call."""
        return self._is_enabled is not None or (self.screen is not None and self.screen.guard.is_holding)

    def refuse_disabled_calls(self, frame: Frame, routed: Routed) -> Frame | None:
        """Answer whatever in a client's frame could be a call of a disabled tool. Return the rest, if there is any."""
        passed = []
        refused = []
        for message in frame.messages:
            if may_pass(message, self._is_enabled or bool):
                passed.append(message)
            else:
                refused.append(message)

        if refused:
            self._requests.note_disabled(refused)
            routed.refusals.append(_DISABLED)
            for request in filter(is_request, refused):
                reply = error_reply(request["id"], INVALID_PARAMS, _UNKNOWN_TOOL, TOOL_DISABLED)
                routed.to_client.append(Frame.from_message(reply))

        # What was parsed is written anew, so that the server cannot read the frame differently.
        return frame.with_messages(passed) if passed else None

    def forward(self, messages: list[Message], line: Line, routed: Routed) -> None:
        """Send a client's frame on to the server, unless it calls a held tool or must wait for the list of tools."""
        for message in messages:
            if message.get("method") != "tools/call":
                self.conversation.note_from_client(message)

        if self.screen is None or self.screen.lets_pass(messages):
            routed.to_server.append(line)
        else:
            screened = self.screen.take(messages, line)
            self._refuse_held_calls(self.screen, screened, routed)
            routed.to_server += screened.to_server

    def filter_from_server(self, frame: Frame, routed: Routed) -> Frame | None:
        """Take out of a server's frame what its client must not see. Return the rest, if there is any.

        That is the disabled and held tools, and the replies to boxd's own requests. If nothing had to be changed, the
        same frame is returned.
        """
        first = frame.messages[0]
        answers_a_call = is_reply(first) and self._requests.methods.get(first["id"]) == "tools/call"
        if answers_a_call and len(frame.messages) == 1 and self._is_enabled is None:
            # Most frames are of this kind, and no rule changes one.
            return frame

        screen = self.screen
        kept = []
        is_changed = False
        for message in frame.messages:
            if screen and screen.is_own_reply(message):
                self.conversation.note_reply("tools/list", message)
                self._release(screen, screen.take_reply(message), routed)
                is_changed = True
            else:
                kept.append(message)
                is_changed |= self._filter_message(message)

        if not is_changed:
            return frame
        return frame.with_messages(kept) if kept else None

    def note_cancellation(self, request_id: RequestId) -> None:
        self.conversation.end_request(request_id)
        if self.screen:
            self.screen.end_request(request_id)

    def drop_waiting(self) -> None:
        """Forget the frames that wait for the list of tools."""
        if self.screen:
            self.screen.drop_waiting()

    def stop_waiting(self, routed: Routed) -> None:
        """Decide on the frames that wait for the list of tools, though that has not come."""
        if self.screen:
            self._release(self.screen, self.screen.give_up(), routed)

    def _filter_message(self, message: Message) -> bool:
        """Filter one message of the server's in place, and tell whether its text has to be written anew."""
        request_id = message["id"] if is_reply(message) else None
        asked_method = None if request_id is None else self._requests.methods.get(request_id)
        if asked_method is not None and asked_method != "tools/call":
            self.conversation.note_reply(asked_method, message)

        screen = self.screen
        if screen is None:
            return self._is_enabled is not None and self._hide_tools(message, request_id, None)

        if message.get("method") == TOOLS_CHANGED:
            screen.guard.note_change()

        # A client may take the id "1" for 1, so a list under an id that is not open is screened too.
        if asked_method is None or asked_method == "tools/list":
            is_changed = self._screen_possible_listing(message, request_id, screen)
        else:
            is_changed = self._is_enabled is not None and self._hide_tools(message, request_id, None)

        if request_id is not None:
            screen.end_request(request_id)
        return is_changed

    def _screen_possible_listing(self, message: Message, request_id: RequestId | None, screen: ToolScreen) -> bool:
        is_changed = drop_respelt_keys(message, "result")
        is_changed |= drop_respelt_keys(get_object(message, "result"), "tools")
        if is_a_listing(message.get("result")):
            screen.see(message)
            is_changed |= self._hide_tools(message, request_id, screen)
        return is_changed

    def _hide_tools(self, message: Message, request_id: RequestId | None, screen: ToolScreen | None) -> bool:
        """If the message has a page of tools, take out the disabled ones, and with `screen` the held ones too."""
        if not is_a_listing(message.get("result")) or request_id in self._requests.raw_ids:
            return False

        page = message["result"]
        tools = sort_tools(page["tools"], self._is_enabled, screen.guard.allows if screen else None)
        page["tools"] = tools.shown
        if screen and tools.held:
            screen.guard.report_held(page, tools.held)

        # Under a filter every page is written anew, or a repeated key could show the client what was never checked.
        return self._is_enabled is not None or bool(tools.held)

    def _release(self, screen: ToolScreen, screened: Screened, routed: Routed) -> None:
        self._refuse_held_calls(screen, screened, routed)
        routed.released += screened.to_server

    def _refuse_held_calls(self, screen: ToolScreen, screened: Screened, routed: Routed) -> None:
        for call in screened.refused:
            error = held_error(screen.guard.server, str(called_tool(call)))
            routed.note_refusal(error)
            if has_id(call):
                routed.to_client += self._requests.fail(call["id"], error)
