"""Pins a server's tool definitions when they are first seen, so that a later change waits for an operator."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from boxd.relay.messages import Message
from boxd.store.catalog import CatalogTables, Items


@dataclass(frozen=True)
class Difference:
    tool: str
    # None for a tool that has appeared.
    pinned: Message | None
    offered: Message
    # Set if it is what the server offers for that agent's own keys.
    agent: str | None


class Pins:
    """They are a server's, not an agent's: a new agent must not be the way that a changed tool gets in."""

    def __init__(self, tables: CatalogTables) -> None:
        self._tables = tables
        # It grows whenever a server's pins are replaced.
        self.version = 0

    def held(self, server: str, tools: Items, agent: str | None) -> list[Difference]:
        if not (pins := self._tables.pins(server)) and tools:
            self._tables.pin(server, pins := [{"agent": None, "tool": tool} for tool in tools])
        accepted = {_canonical(pin["tool"]) for pin in pins}
        closest = {pin["tool"]["name"]: pin["tool"] for pin in sorted(pins, key=lambda pin: pin["agent"] == agent)}
        changed = (tool for tool in tools if _canonical(tool) not in accepted)
        return [Difference(tool["name"], closest.get(tool["name"]), tool, agent) for tool in changed]

    def accept(self, server: str, differences: Sequence[Difference]) -> None:
        """Each replaces the definition that was accepted for the same keys, and no other agent's."""
        replaced = {(each.agent, each.tool) for each in differences}
        kept = [pin for pin in self._tables.pins(server) if (pin["agent"], pin["tool"]["name"]) not in replaced]
        self._tables.pin(server, kept + [{"agent": each.agent, "tool": each.offered} for each in differences])
        self.version += 1


def distinct(differences: Iterable[Difference]) -> list[Difference]:
    """One for each definition, and where there is a choice the one that is no agent's own."""
    ordered = sorted(differences, key=lambda each: each.agent is None)
    return list({_canonical(each.offered): each for each in ordered}.values())


def digest(differences: Iterable[Difference]) -> str:
    """Lets an operator accept exactly what was shown."""
    return hashlib.sha256("".join(sorted(_canonical(each.offered) for each in differences)).encode()).hexdigest()


def _canonical(tool: Message) -> str:
    # The catalog leaves `execution` out. It is about tasks, and a server gives it in only one of MCP's eras.
    return json.dumps({key: value for key, value in tool.items() if key != "execution"}, sort_keys=True)
