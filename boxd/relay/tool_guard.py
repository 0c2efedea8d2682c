"""Holds one process's client to the tool definitions that are pinned."""

import shlex
from collections.abc import Callable, Iterable

from boxd.diagnostics import TrustTools
from boxd.errors import HELD_TOOLS, ToolHeldError
from boxd.protocol import versions
from boxd.protocol.messages import Message, get_object
from boxd.protocol.tool_filters import has_a_name
from boxd.registry.pins import MAX_HELD_CHARS, Definition, ServerPins, canonical
from boxd.supervisor.process import ServerProcess

APPS = "io.modelcontextprotocol/ui"

_CAPABILITIES = ("elicitation", "roots", "sampling", "tasks")
_EXTENSIONS = ("io.modelcontextprotocol/tasks", APPS)
_NAMES_TOLD = 20
_MAX_NAME_CHARS = 200


class ToolGuard:
    """What one process has offered, and which of that its client may have."""

    def __init__(self, process: ServerProcess, pins: ServerPins, on_approval: Callable[[], None]) -> None:
        """`on_approval` is called when a tool that was kept from the client is accepted."""
        self.server = process.server.name
        self.is_modern = False
        self._process = process
        self._pins = pins
        self._on_approval = on_approval
        self._client: str | None = None
        self._is_used = False
        # A definition that this process was once allowed stays so, though newer processes may have replaced its pin.
        self._allowed: set[str] = set()
        self._held: dict[str, Definition] = {}
        self._held_chars = 0
        # Set if it has offered more than can be remembered. Only what is known to be accepted may then be called.
        self.has_overflowed = False
        # What is known since the server last said that its tools had changed.
        self._callable: set[str] = set()
        self._has_whole_list = False
        # The names on the pages that have come in order from the first, and the cursor of the page that follows them.
        self._listed: set[str] = set()
        self._next_cursor: object = None
        pins.witnesses.add(self)

    @property
    def is_holding(self) -> bool:
        return bool(self._held) or self._pins.is_holding

    def close(self) -> None:
        self._pins.witnesses.discard(self)
        self._pins.save()

    def note_request(self, request: Message) -> None:
        """Learn what kind of client asks, from `initialize` or from a request that has an envelope."""
        params = get_object(request, "params")
        meta = get_object(params, "_meta")
        if request["method"] == "initialize":
            self.is_modern = False
            self._client = _kind_of_client(params.get("protocolVersion"), get_object(params, "capabilities"))
        elif versions.VERSION in meta:
            self.is_modern = True
            self._client = _kind_of_client(meta[versions.VERSION], get_object(meta, versions.CAPABILITIES))

    def note_call(self) -> None:
        self._is_used = True

    def note_change(self) -> None:
        """The server says that its tools have changed."""
        self._callable.clear()
        self._next_cursor = None
        self._has_whole_list = False

    def see(self, result: Message, cursor: object) -> None:
        """Take in a page of the server's tools. `cursor` is what it was asked for with, and None for the first."""
        process = self._process
        tools = [tool for tool in result["tools"] if has_a_name(tool)]
        page = [Definition(tool, process.own_agent, self._client, self._is_used) for tool in tools]
        replaced = self._allowed - self._pins.accepted
        current = [each for each in page if each.text not in replaced]
        self._pins.see(current, process.version, process.keyed_agent, is_first_page=cursor is None)
        for each in page:
            self._release(each.name)
        for each in page:
            if not self._allows(each.text):
                self._hold(each)
            elif each.name not in self._held:
                self._callable.add(each.name)
        if cursor is None:
            self._listed = set()
        elif cursor != self._next_cursor:  # A last page alone must not pass for the whole list.
            return
        self._listed.update(each.name for each in page)
        self._next_cursor = result.get("nextCursor")
        if self._next_cursor is None:
            self._withdraw_unlisted()
            self.end_list()

    def end_list(self) -> None:
        """The server has given all of its list, or all that it is going to give."""
        self._has_whole_list = True
        self.end_pinning()

    def end_pinning(self) -> None:
        """If its list is being pinned, a tool that the pages so far did not have needs approval."""
        self._pins.end_list(self._process.version, self._process.keyed_agent)

    def allows(self, tool: Message) -> bool:
        """Whether a definition that `see` was given may be shown."""
        return self._allows(canonical(tool))

    def can_judge(self, name: str) -> bool:
        """Whether it knows enough to decide on a call. If not, the server must be asked for its list first."""
        if self._has_whole_list or name in self._held or not self._pins:
            return True
        return name in self._callable and not self._pins.is_open(self._process.version, self._process.keyed_agent)

    def refuses(self, name: str) -> bool:
        """A tool that the server has not listed is the server's to refuse, unless it is held back elsewhere."""
        if name in self._callable:
            return False
        return name in self._held or self.has_overflowed or self._pins.holds(name)

    def report_held(self, page: Message, held: list[Message]) -> None:
        """Say in a page of tools, and in the server's log, that these have been taken out of it."""
        notice = held_notice(self.server, [tool["name"] for tool in held])
        page["_meta"] = get_object(page, "_meta") | {HELD_TOOLS: [notice]}
        self._process.progress.log(notice)

    def holding(self) -> Iterable[Definition]:
        return self._held.values()

    def reconsider(self) -> None:
        accepted = [name for name, each in self._held.items() if self._allows(each.text)]
        for name in accepted:
            self._release(name)
        if accepted:
            # The next call has the list read again, since the tool may have changed once more.
            self._has_whole_list = False
            self._on_approval()

    def _withdraw_unlisted(self) -> None:
        for name in self._held.keys() - self._listed:
            self._release(name)
        if not self._is_used:
            self._pins.withdraw_all_but(self._listed, self._process.version, self._process.own_agent, self._client)

    def _allows(self, text: str) -> bool:
        if text in self._pins.accepted:
            self._allowed.add(text)
        return text in self._allowed

    def _hold(self, definition: Definition) -> None:
        self._release(definition.name)
        self._callable.discard(definition.name)
        if self._held_chars + len(definition.text) > MAX_HELD_CHARS:
            self.has_overflowed = True
        else:
            self._held[definition.name] = definition
            self._held_chars += len(definition.text)

    def _release(self, name: str) -> None:
        if definition := self._held.pop(name, None):
            self._held_chars -= len(definition.text)


def held_error(server: str, tool: str) -> ToolHeldError:
    """Most clients show only an error's message, so that has the command too."""
    command = f"`boxd trust {shlex.quote(server)}`"
    return ToolHeldError(
        f"The tool {tool[:_MAX_NAME_CHARS]} is new or has changed, and is held back until an admin runs {command}.",
        fixes=[TrustTools(server)],
    )


def held_notice(server: str, names: list[str]) -> str:
    listed = ", ".join(name[:_MAX_NAME_CHARS] for name in names[:_NAMES_TOLD])
    if len(names) > _NAMES_TOLD:
        listed += f" and {len(names) - _NAMES_TOLD} more"
    command = f"`boxd trust {shlex.quote(server)}`"
    return f"These tools are new or have changed, and are held back until an admin runs {command}: {listed}"


def _kind_of_client(version: object, capabilities: Message) -> str:
    """Only known words count, so that clients cannot make up kinds without end."""
    words = [str(version) if version in (*versions.LEGACY, versions.MODERN) else "unknown"]
    words += [name for name in _CAPABILITIES if name in capabilities]
    words += [name for name in _EXTENSIONS if name in get_object(capabilities, "extensions")]
    return " ".join(words)
