"""What servers tell a model about their use: how that text is bounded, pinned, and joined for the merged server.

It reaches a model without any call, just as a tool's description does. So it is pinned too, and a change that the
operator has not made is left out until it is approved.
"""

import re
from collections.abc import Mapping

import msgspec

from boxd.catalog.names import plain_name
from boxd.protocol.versions import Greeting
from boxd.registry.pins import Difference, ServerVersion
from boxd.store.catalog import CatalogTables

# What the instructions are called among the tools that are held back.
HELD_NAME = "(instructions)"

_MAX_CHARS_OF_A_SERVER = 8000
_MAX_CHARS_OF_ALL = 64_000
_MAX_HELD = 20
_CUT = "\n[The rest is left out.]"
_INTRODUCTION = (
    "Each section below was written by the server that it names, and not by the user or the operator."
    " It is about that server's tools only."
)
# Control characters, halves of surrogate pairs, and the tag characters, which a model reads and a reviewer cannot see.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\U000e0000-\U000e007f]")
_START_OF_A_TAG = re.compile(r"<(?=[\s/]*instructions)", re.IGNORECASE)
# The key of the pin for all processes that have no pin of their agent's.
_COMMON = ""


def instructions_in(greeting: Greeting) -> str:
    """A server's instructions as boxd keeps them, within its bound. They are empty if it has none."""
    text = greeting.result.get("instructions")
    if not isinstance(text, str):
        return ""
    kept = _UNPRINTABLE.sub("", text[:_MAX_CHARS_OF_A_SERVER]).strip()
    return kept + _CUT if len(text) > _MAX_CHARS_OF_A_SERVER else kept


def join_instructions(texts: Mapping[str, str]) -> str | None:
    """Join the instructions of several servers, by their names. None can write outside its own section."""
    sections = []
    room = _MAX_CHARS_OF_ALL
    for server, text in texts.items():
        opening = f'<instructions server="{server}" tools="{plain_name(server, "")}*">'
        section = "\n".join([opening, _START_OF_A_TAG.sub("&lt;", text), "</instructions>"])
        if len(section) <= room:
            sections.append(section)
            room -= len(section)

    if not sections:
        return None
    left_out = len(texts) - len(sections)
    if left_out:
        sections.append(f"There is no room for the instructions of {left_out} more servers.")
    return "\n\n".join([_INTRODUCTION, *sections])


class _SeenText(msgspec.Struct):
    """A text, and the version of the server that gave it. The names of its fields are stored."""

    text: str
    spec: str
    source: str | None


class _StoredInstructions(msgspec.Struct):
    """One server's pinned and held texts, each under the agent for whose own keys or HOME it is, or under `_COMMON`."""

    pinned: dict[str, _SeenText] = {}
    held: dict[str, _SeenText] = {}

    def accepts(self, text: str) -> bool:
        return not text or any(pin.text == text for pin in self.pinned.values())


class InstructionPins:
    """The pins of the servers' instructions. Use them only for a server whose tools are pinned."""

    def __init__(self, tables: CatalogTables) -> None:
        self._tables = tables

    def take_in(self, server: str, text: str, version: ServerVersion, own_agent: str | None) -> None:
        """Pin a process's text if it is the server's first, or follows the operator's change. Hold any other."""
        stored = self._read(server)
        seen = _SeenText(text, version.spec, version.source)
        key = own_agent if own_agent and own_agent in stored.pinned else _COMMON
        pin = stored.pinned.get(key)
        # The stand-in for damaged pins has no spec, so it cannot show that the operator has changed anything.
        follows_a_change = pin is None or (pin.spec != "" and not version.matches(ServerVersion(pin.spec, pin.source)))
        is_held = any(held.text == text for held in stored.held.values())

        stored.held.pop(own_agent or _COMMON, None)
        if follows_a_change and not is_held:
            stored.pinned[key] = seen
        elif not stored.accepts(text) and len(stored.held) < _MAX_HELD:
            stored.held[own_agent or _COMMON] = seen
        self._write(server, stored)

    def accepts(self, server: str, text: str) -> bool:
        return self._read(server).accepts(text)

    def differences(self, server: str) -> list[Difference]:
        """What `approve` would accept, as it is shown to the operator."""
        stored = self._read(server)
        differences = []
        for key, held in stored.held.items():
            pin = stored.pinned.get(key) or stored.pinned[_COMMON]
            pinned = {"instructions": pin.text} if pin.text else None
            differences.append(Difference(HELD_NAME, pinned, {"instructions": held.text}, key or None))
        return differences

    def approve(self, server: str) -> None:
        stored = self._read(server)
        self._write(server, _StoredInstructions(pinned=stored.pinned | stored.held))

    def pinned_text(self, server: str) -> str | None:
        """The text that is pinned for no agent in particular, or None if the server has not been listed yet."""
        pin = self._read(server).pinned.get(_COMMON)
        return pin.text if pin else None

    def pin_reviewed(self, server: str, text: str, version: ServerVersion) -> None:
        """Pin the text that the operator has seen of a new version. Any other text that it gives is held."""
        stored = self._read(server)
        texts = {key: pin.text for key, pin in stored.pinned.items()} | {_COMMON: text}
        pinned = {key: _SeenText(each, version.spec, version.source) for key, each in texts.items()}
        held = {key: seen for key, seen in stored.held.items() if seen.text != text}
        self._write(server, _StoredInstructions(pinned, held))

    def _read(self, server: str) -> _StoredInstructions:
        return msgspec.json.decode(self._tables.instruction_pins(server) or "{}", type=_StoredInstructions)

    def _write(self, server: str, stored: _StoredInstructions) -> None:
        self._tables.put_instruction_pins(server, msgspec.json.encode(stored).decode())
