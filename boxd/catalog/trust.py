"""Pins a server's tool definitions when they are first seen, so that a later change waits for an operator."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

from boxd.relay.messages import Message
from boxd.store.catalog import CatalogTables, Items


@dataclass(frozen=True)
class Difference:
    tool: str
    # None for a tool that has appeared.
    pinned: Message | None
    offered: Message


class Pins:
    """They are a server's, not an agent's: a new agent must not be the way that a changed tool gets in."""

    def __init__(self, tables: CatalogTables) -> None:
        self._tables = tables
        # It grows whenever a server's pins are replaced.
        self.version = 0

    def held(self, server: str, tools: Items) -> list[Difference]:
        if (pinned := self._tables.pins(server)) is None:
            self._tables.pin(server, pinned := tools)
        accepted, by_name = set(map(_canonical, pinned)), {tool["name"]: tool for tool in pinned}
        changed = (tool for tool in tools if _canonical(tool) not in accepted)
        return [Difference(tool["name"], by_name.get(tool["name"]), tool) for tool in changed]

    def accept(self, server: str, offered: Items) -> None:
        """A definition that one of these replaces is no longer accepted."""
        names = {tool["name"] for tool in offered}
        kept = [tool for tool in self._tables.pins(server) or () if tool["name"] not in names]
        self._tables.pin(server, kept + distinct(offered))
        self.version += 1


def distinct(tools: Iterable[Message]) -> Items:
    return list({_canonical(tool): tool for tool in tools}.values())


def digest(differences: Iterable[Difference]) -> str:
    """Lets an operator accept exactly what was shown."""
    return hashlib.sha256("".join(sorted(_canonical(each.offered) for each in differences)).encode()).hexdigest()


def _canonical(tool: Message) -> str:
    # `execution` is about tasks, and a server gives it in only one of MCP's eras.
    return json.dumps({key: value for key, value in tool.items() if key != "execution"}, sort_keys=True)
