"""Compares the tools of an installed server with those of its next version, and pins what the user has accepted."""

import contextlib
import hashlib
import json
from dataclasses import dataclass

from boxd.catalog.instructions import HELD_NAME
from boxd.catalog.kinds import INSTRUCTIONS, TOOLS
from boxd.catalog.listings import Listings
from boxd.errors import BoxdError
from boxd.protocol.messages import Message
from boxd.registry.agents import Caller
from boxd.registry.pins import Pins, canonical


@dataclass(frozen=True)
class OfferedTools:
    """All of a server that a model reads before any call."""

    tools: list[Message]
    instructions: str


@dataclass(frozen=True)
class ToolChange:
    """A tool that is added, and has no `before`, or is removed, and has no `after`, or is changed."""

    tool: str
    before: Message | None
    after: Message | None


def compare_tools(before: OfferedTools, after: OfferedTools) -> list[ToolChange]:
    """Return the changes, in the order of the tools' names. A change of the instructions comes last."""
    known = {canonical(tool) for tool in before.tools}
    old = {tool["name"]: json.loads(canonical(tool)) for tool in before.tools}
    changed = {tool["name"]: json.loads(canonical(tool)) for tool in after.tools if canonical(tool) not in known}
    removed = old.keys() - {tool["name"] for tool in after.tools}

    changes = [ToolChange(name, old.get(name), changed.get(name)) for name in sorted(changed.keys() | removed)]
    if before.instructions != after.instructions:
        changes.append(ToolChange(HELD_NAME, _as_definition(before.instructions), _as_definition(after.instructions)))
    return changes


def changes_digest(changes: list[ToolChange]) -> str:
    """Compute the digest with which a user accepts exactly the changes that were shown."""
    text = json.dumps([[change.tool, change.after] for change in changes], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class AcceptedTools:
    """The tools that the clients of each saved server may have."""

    pins: Pins
    listings: Listings

    def pinned(self, server: str) -> OfferedTools | None:
        """Return what is pinned, or None if the server is trusted or has never listed a tool."""
        pins = self.pins.for_server(server)
        if pins is None or not pins.has_pins:
            return None
        return OfferedTools(pins.common_tools(), self.listings.instruction_pins.pinned_text(server) or "")

    async def present(self, server: str) -> OfferedTools:
        """Return what the server offers now. It is started if its pins cannot tell."""
        pins = self.pins.for_server(server)
        tools: list[Message] = []
        instructions = ""
        if pins is None or not pins.has_pins or self.listings.instruction_pins.pinned_text(server) is None:
            # That it no longer starts may be why it is being upgraded. All of its next version then counts as new.
            with contextlib.suppress(BoxdError):
                tools = await (await self.listings.fetch(server, Caller(), TOOLS)).contents.items()
                texts = await (await self.listings.fetch(server, Caller(), INSTRUCTIONS)).contents.items()
                instructions = texts[0][INSTRUCTIONS.identity] if texts else ""
        return self.pinned(server) or OfferedTools(tools, instructions)

    def pin(self, server: str, offered: OfferedTools) -> None:
        """Let the version that has just been saved offer exactly this. All else that it comes to offer is held."""
        pins = self.pins.for_server(server)
        if pins is not None:
            version = self.pins.current_version(server)
            self.listings.instruction_pins.pin_reviewed(server, offered.instructions, version)
            pins.pin_reviewed(offered.tools, version)


def _as_definition(instructions: str) -> Message | None:
    return {"instructions": instructions} if instructions else None
