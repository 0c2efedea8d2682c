"""Compares the tools that one process offers with its server's pins, and decides which its client may have.

A pin is a tool's definition that has been accepted. A definition that is new or has changed is held: the client
neither sees the tool nor can call it, until an admin accepts it. `boxd.registry.pins` keeps the pins.
"""

import shlex
from collections.abc import Callable, Iterable

from boxd.diagnostics import TrustTools
from boxd.errors import HELD_TOOLS, ToolHeldError
from boxd.protocol import versions
from boxd.protocol.messages import Message, get_object
from boxd.protocol.tool_filters import has_a_name
from boxd.registry.pins import MAX_HELD_CHARS, MAX_HELD_TOOLS, Definition, ServerPins, canonical
from boxd.supervisor.process import ServerProcess

# The extension that a client declares if it can show the pages of MCP Apps.
APPS = "io.modelcontextprotocol/ui"

# A server may offer other tools to a client that declares one of these.
_CAPABILITIES = ("elicitation", "roots", "sampling", "tasks")
_EXTENSIONS = ("io.modelcontextprotocol/tasks", APPS)

# How much of the held tools' names a message quotes.
_MAX_NAMES_QUOTED = 20
_MAX_NAME_CHARS = 200


class ToolGuard:
    """Remembers what one process has offered, and says which of that its client may see and call.

    It is a `Witness` of its server's pins until it is closed.
    """

    def __init__(self, process: ServerProcess, pins: ServerPins, on_approval: Callable[[], None]) -> None:
        """`on_approval` is called when a tool that was kept from the client is accepted."""
        self.server = process.server.name
        # Set if the process has offered more than can be remembered. Then only accepted tools may be called.
        self.has_overflowed = False

        self._process = process
        self._pins = pins
        self._on_approval = on_approval
        self._kind_of_client: str | None = None
        # After a call, the process's list no longer says what a new process would offer.
        self._has_had_a_call = False
        self._is_trusting = False

        # A definition that this process was once allowed stays so, though newer processes may have replaced its pin.
        self._allowed_texts: set[str] = set()
        # The definitions that are held, by their tools' names, and their total length.
        self._held: dict[str, Definition] = {}
        self._held_chars = 0

        # What is known since the server last said that its tools had changed.
        self._callable_names: set[str] = set()
        self._has_whole_list = False
        # The names on the pages that have come in order from the first, and the cursor of the page that follows them.
        self._listed_names: set[str] = set()
        self._next_cursor: object = None

        pins.witnesses.add(self)

    @property
    def is_holding(self) -> bool:
        """Whether any of the server's tools is held, by this process's guard or by the pins."""
        return not self._is_trusting and (bool(self._held) or self._pins.is_holding)

    def close(self) -> None:
        """Stop following the pins, and have what this process has added to them saved."""
        self._pins.witnesses.discard(self)
        self._pins.save()
        # It leads back to the connection, which would otherwise stay until a full garbage collection.
        self._on_approval = lambda: None

    def trust(self) -> None:
        """Allow every tool from now on, since the server has become trusted and has no pins any more."""
        self._is_trusting = True
        self._pins.witnesses.discard(self)
        if self._held:
            self._held.clear()
            self._on_approval()

    def note_request(self, request: Message) -> None:
        """Learn what kind of client asks, from `initialize` or from a request that has an envelope."""
        params = get_object(request, "params")
        meta = get_object(params, "_meta")
        if request["method"] == "initialize":
            self._kind_of_client = _describe_client(params.get("protocolVersion"), get_object(params, "capabilities"))
        elif versions.VERSION_KEY in meta:
            self._kind_of_client = _describe_client(
                meta[versions.VERSION_KEY], get_object(meta, versions.CAPABILITIES_KEY)
            )

    def note_call(self) -> None:
        """Note that the process is sent a call of a tool."""
        self._has_had_a_call = True

    def note_change(self) -> None:
        """Note that the server says that its tools have changed, so that they are read again before the next call."""
        self._callable_names.clear()
        self._next_cursor = None
        self._has_whole_list = False

    def see(self, page: Message, cursor: object) -> None:
        """Take in a page of the server's tools. `cursor` is what it was asked for with, and None for the first."""
        if self._is_trusting:
            return
        agent = self._process.own_agent
        tools = filter(has_a_name, page["tools"])
        definitions = [Definition(tool, agent, self._kind_of_client, self._has_had_a_call) for tool in tools]
        self._show_to_the_pins(definitions, is_first_page=cursor is None)
        self._hold_or_allow(definitions)
        self._follow_the_list(definitions, cursor, page.get("nextCursor"))

    def end_list(self) -> None:
        """Note that the server has given all of its list, or all that it is going to give."""
        self._has_whole_list = True
        self.end_pinning()

    def end_pinning(self) -> None:
        """Stop pinning the server's first list. A tool that the pages so far did not have will need approval."""
        self._pins.end_list(self._process.version, self._process.keyed_agent)

    def allows(self, tool: Message) -> bool:
        """Tell whether a definition that `see` was given may be shown."""
        return self._is_trusting or self._allows_text(canonical(tool))

    def admits_call(self, name: str) -> bool:
        """Tell whether a call may go to the server now, and note it if so. Every call comes through here."""
        is_listed = self._has_whole_list and name in self._callable_names
        if not is_listed and (not self.can_judge(name) or self.refuses(name)):
            return False
        self._has_had_a_call = True
        return True

    def can_judge(self, name: str) -> bool:
        """Tell whether enough is known to decide on a call. If not, the server must be asked for its list first."""
        if self._has_whole_list or self._is_trusting or name in self._held or not self._pins.has_pins:
            return True
        if name not in self._callable_names:
            return False
        # While the first list is still being pinned, it has to be read to its end before any call.
        return not self._pins.is_pinning(self._process.version, self._process.keyed_agent)

    def refuses(self, name: str) -> bool:
        """Tell whether a call of that tool must not reach the server.

        A tool that this process has not listed is the server's own to refuse, unless the pins hold it.
        """
        if name in self._callable_names or self._is_trusting:
            return False
        return name in self._held or self.has_overflowed or self._pins.holds(name)

    def report_held(self, page: Message, held: list[Message]) -> None:
        """Say in a page of tools, and in the server's log, that these have been taken out of it."""
        notice = held_notice(self.server, [tool["name"] for tool in held])
        page["_meta"] = get_object(page, "_meta") | {HELD_TOOLS: [notice]}
        self._process.progress.log(notice)

    def holding(self) -> Iterable[Definition]:
        """Return the definitions that are kept from the client."""
        return self._held.values()

    def reconsider(self) -> None:
        """Release the held tools that have been accepted by now."""
        accepted_names = [name for name, definition in self._held.items() if self._allows_text(definition.text)]
        for name in accepted_names:
            self._release(name)
        if accepted_names:
            # The next call has the list read again, since the tool may have changed once more.
            self._has_whole_list = False
            self._on_approval()

    def _show_to_the_pins(self, definitions: list[Definition], *, is_first_page: bool) -> None:
        # A definition whose pin has been replaced since this process was allowed it is no change to approve.
        replaced_texts = self._allowed_texts - self._pins.accepted
        current = [definition for definition in definitions if definition.text not in replaced_texts]
        self._pins.take_in_page(current, self._process.version, self._process.keyed_agent, is_first_page=is_first_page)

    def _hold_or_allow(self, definitions: list[Definition]) -> None:
        # There are two passes, so that a name which a page has twice is held if either of its definitions is.
        for definition in definitions if self._held else ():
            self._release(definition.name)
        for definition in definitions:
            if not self._allows_text(definition.text):
                self._hold(definition)
            elif definition.name not in self._held:
                self._callable_names.add(definition.name)

    def _follow_the_list(self, definitions: list[Definition], cursor: object, next_cursor: object) -> None:
        """Notice when every page has come, in order from the first."""
        if cursor is None:
            self._listed_names = set()
        elif cursor != self._next_cursor:
            # A last page alone must not pass for the whole list.
            return

        self._listed_names.update(definition.name for definition in definitions)
        self._next_cursor = next_cursor
        if next_cursor is None:
            self._withdraw_unlisted()
            self.end_list()

    def _withdraw_unlisted(self) -> None:
        """Stop holding the tools that the server no longer offers."""
        for name in self._held.keys() - self._listed_names:
            self._release(name)
        if not self._has_had_a_call:
            process = self._process
            self._pins.withdraw_all_but(self._listed_names, process.version, process.own_agent, self._kind_of_client)

    def _allows_text(self, text: str) -> bool:
        if text in self._pins.accepted:
            self._allowed_texts.add(text)
        return text in self._allowed_texts

    def _hold(self, definition: Definition) -> None:
        self._release(definition.name)
        self._callable_names.discard(definition.name)
        if self._held_chars + len(definition.text) > MAX_HELD_CHARS or len(self._held) >= MAX_HELD_TOOLS:
            self.has_overflowed = True
        else:
            self._held[definition.name] = definition
            self._held_chars += len(definition.text)

    def _release(self, name: str) -> None:
        definition = self._held.pop(name, None)
        if definition:
            self._held_chars -= len(definition.text)


def held_error(server: str, tool: str) -> ToolHeldError:
    """Build the error for a call of a held tool."""
    # Most clients show only an error's message and not its fixes, so the message has the command too.
    command = _trust_command(server)
    return ToolHeldError(
        f"The tool {tool[:_MAX_NAME_CHARS]} is new or has changed, and is held back until an admin runs {command}.",
        fixes=[TrustTools(server)],
    )


def held_notice(server: str, names: list[str]) -> str:
    """Return the sentence that tells a client which tools were left out of its list."""
    listed = ", ".join(name[:_MAX_NAME_CHARS] for name in names[:_MAX_NAMES_QUOTED])
    if len(names) > _MAX_NAMES_QUOTED:
        listed += f" and {len(names) - _MAX_NAMES_QUOTED} more"
    command = _trust_command(server)
    return f"These tools are new or have changed, and are held back until an admin runs {command}: {listed}"


def _trust_command(server: str) -> str:
    return f"`boxd trust {shlex.quote(server)}`"


def _describe_client(version: object, capabilities: Message) -> str:
    """Describe a client by what could change the tools that it is offered. This text is stored with each pin.

    Only known words count, so that clients cannot make up kinds without end.
    """
    words = [str(version) if version in (*versions.LEGACY, versions.MODERN) else "unknown"]
    words += [name for name in _CAPABILITIES if name in capabilities]
    words += [name for name in _EXTENSIONS if name in get_object(capabilities, "extensions")]
    return " ".join(words)
