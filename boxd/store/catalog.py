"""What the catalog keeps: the lists of stopped servers, the pinned definitions, and the names that it has given."""

import json
from dataclasses import dataclass
from typing import Any

from boxd.store.memory_table import MemoryTable

Items = list[dict[str, Any]]

LISTING_VALUE_COLUMNS = ("items", "source")
PIN_VALUE_COLUMNS = ("tools", "state", "instructions")

# Stands in a list's key for all the agents that have no lists of their own. The methods below write it None.
_EVERYONE = ""


@dataclass(frozen=True)
class KeptList:
    """One of a server's lists, as a process gave it."""

    # A JSON array of its items.
    text: str
    # The digest of the source that the process was started from.
    source: str | None

    @property
    def items(self) -> Items:
        return list(json.loads(self.text))


@dataclass(frozen=True)
class GivenName:
    """A name in the catalog, with its server and the server's own name for that tool or prompt."""

    name: str
    server: str
    own: str


class CatalogTables:
    """The catalog's part of the database."""

    def __init__(self, listings: MemoryTable, agent_homes: MemoryTable, pins: MemoryTable, names: MemoryTable) -> None:
        self._listings = listings
        self._agent_homes = agent_homes
        self._pins = pins
        self._names = names

    def listing(self, server: str, agent: str | None, kind: str) -> KeptList | None:
        values = self._listings.get((server, agent or _EVERYONE, kind))
        if values is None:
            return None
        return KeptList(*values)

    def listed_agents(self, server: str) -> set[str | None]:
        """The agents for which any list of the server is kept."""
        return {agent or None for _, agent, _ in self._listings.group(server)}

    def servers_listed_by_agent(self) -> dict[str, set[str]]:
        """For each agent that has lists of its own, the servers that those are of."""
        servers: dict[str, set[str]] = {}
        for (server, agent, _), _ in self._listings.rows():
            if agent != _EVERYONE:
                servers.setdefault(agent, set()).add(server)
        return servers

    def put_listing(self, server: str, agent: str | None, kind: str, kept: KeptList) -> None:
        self._listings.put((server, agent or _EVERYONE, kind), (kept.text, kept.source))

    def drop_listing(self, server: str, agent: str | None, kind: str) -> None:
        self._listings.delete((server, agent or _EVERYONE, kind))

    def drop_listings(self, server: str, agent: str | None) -> None:
        """Drop a server's lists for one agent, or without `agent` for every agent."""
        for _, listed_agent, kind in list(self._listings.group(server)):
            if agent in (None, listed_agent):
                self._listings.delete((server, listed_agent, kind))

    def has_home(self, server: str, agent: str) -> bool:
        """Whether a process of the server has had a kept HOME of that agent's."""
        return self._agent_homes.get((server, agent)) is not None

    async def add_home(self, server: str, agent: str) -> None:
        """Record that a process is about to get that agent's kept HOME. It is on the disk when this returns."""
        if not self.has_home(server, agent):
            await self._agent_homes.put_on_disk((server, agent), ())

    def pins(self, server: str) -> Items:
        """The pinned definitions. Each has a `tool`, and says for whom it was accepted."""
        values = self._pins.get((server,))
        if values is None:
            return []
        tools, _, _ = values
        return list(json.loads(tools))

    def pin_state(self, server: str) -> dict[str, Any] | None:
        """What the pins were taken from, and what is held back."""
        values = self._pins.get((server,))
        if values is None:
            return None
        _, state, _ = values
        return json.loads(state) if state else None

    def pin_texts(self, server: str) -> tuple[str, str]:
        """The JSON of `pins` and that of `pin_state`, for a caller that need not parse all of them."""
        tools, state, _ = self._pins.get((server,)) or ("[]", None, None)
        return tools, state or "{}"

    def servers_without_pin_state(self) -> list[str]:
        """The servers whose pins are older than schema 4."""
        return [server for (server,), (_, state, _) in self._pins.rows() if state is None]

    def put_pins(self, server: str, tools: str, state: str) -> None:
        """Both are given as JSON, so that a definition need not be parsed only to be written."""
        self._pins.put((server,), (tools, state, self.instruction_pins(server)))

    def instruction_pins(self, server: str) -> str | None:
        """The JSON that says which of the server's instructions are accepted, and which are held back."""
        values = self._pins.get((server,))
        if values is None:
            return None
        _, _, instructions = values
        return str(instructions) if instructions else None

    def put_instruction_pins(self, server: str, instructions: str) -> None:
        tools, state, stored = self._pins.get((server,)) or ("[]", "{}", None)
        if instructions != stored:
            self._pins.put((server,), (tools, state, instructions))

    def drop_pins(self, server: str) -> None:
        self._pins.delete((server,))

    async def flush_pins(self) -> None:
        """Return once all pins are on the disk."""
        await self._pins.flush()

    def names(self, kind: str) -> list[GivenName]:
        """All the names that tools, or prompts, have been given. None is ever removed."""
        return [GivenName(name, server, own) for (_, name), (server, own) in self._names.group(kind).items()]

    def add_name(self, kind: str, given: GivenName) -> None:
        self._names.put((kind, given.name), (given.server, given.own))

    async def flush_names(self) -> None:
        """Return once all names are on the disk."""
        await self._names.flush()

    def forget_server(self, server: str) -> None:
        self._listings.delete_group(server)
        self._agent_homes.delete_group(server)
        self.drop_pins(server)
