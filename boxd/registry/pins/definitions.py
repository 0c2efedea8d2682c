"""A tool's definition as the pins see it, and the difference that an operator is asked to approve."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from boxd.protocol.listed_tools import canonical

# One entry of a server's answer to `tools/list`.
Tool = dict[str, Any]


class ToolKey(NamedTuple):
    """Says which tool a definition is of. Two definitions with one key are an earlier and a later version of it."""

    name: str
    agent: str | None
    client: str | None


@dataclass(init=False, slots=True)
class Definition:
    """A tool as a server has offered it, and to whom. The names of its constructor's arguments are stored.

    It keeps only the tool's text. Parsed, all the pins would be enough objects to make each garbage collection slow.
    """

    name: str
    # The tool's canonical text. Whether a tool is accepted depends on this alone.
    text: str
    # Set if the process had that agent's own keys or HOME.
    agent: str | None
    # The protocol version and the capabilities of the client, by which a server may choose what it offers.
    client: str | None
    # Whether the process had run a call before. Its list then says nothing of what a new process would offer.
    after_use: bool

    def __init__(
        self, tool: Tool, agent: str | None = None, client: str | None = None, after_use: bool = False
    ) -> None:
        self.name = str(tool["name"])
        self.text = canonical(tool)
        self.agent = agent
        self.client = client
        self.after_use = after_use

    @classmethod
    def from_text(cls, name: str, text: str, agent: str | None, client: str | None, after_use: bool) -> "Definition":
        """Make the definition of a tool whose canonical text is known."""
        definition = cls.__new__(cls)
        definition.name = name
        definition.text = text
        definition.agent = agent
        definition.client = client
        definition.after_use = after_use
        return definition

    @property
    def tool(self) -> Tool:
        """All of the definition that counts for the pins."""
        return dict(json.loads(self.text))

    @property
    def key(self) -> ToolKey:
        return ToolKey(self.name, self.agent, self.client)

    def as_pin(self, agent: str | None) -> "Definition":
        """Return the same definition as a pin for that agent."""
        if self.agent == agent and not self.after_use:
            return self
        return self.from_text(self.name, self.text, agent, self.client, after_use=False)


@dataclass(frozen=True)
class Difference:
    """A definition that is held back, beside the pinned one that is most like it."""

    tool: str
    # None for a tool that has appeared.
    pinned: Tool | None
    offered: Tool
    # Set if it is what the server offers for that agent's own keys or HOME.
    agent: str | None


def total_chars(definitions: Iterable[Definition]) -> int:
    return sum(len(definition.text) for definition in definitions)


def find_differences(pins: Iterable[Definition], held: Iterable[Definition]) -> list[Difference]:
    """Pair each held definition with the pin that it is most like.

    A definition that was offered several times is given once. It names an agent only if it was offered to none but
    agents with keys or HOMEs of their own.
    """
    pins_by_name: defaultdict[str, list[Definition]] = defaultdict(list)
    for pin in pins:
        pins_by_name[pin.name].append(pin)

    agents_own_first = sorted(held, key=lambda definition: definition.agent is None)
    last_with_each_text = {definition.text: definition for definition in agents_own_first}

    differences = []
    for offered in last_with_each_text.values():
        pinned = _closest_pin(pins_by_name[offered.name], offered)
        differences.append(Difference(offered.name, pinned, offered.tool, offered.agent))
    return differences


def differences_digest(differences: Iterable[Difference]) -> str:
    """Compute the digest with which an operator accepts exactly the definitions that were shown."""
    texts = sorted(canonical(difference.offered) for difference in differences)
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def _closest_pin(pins: list[Definition], offered: Definition) -> Tool | None:
    """Prefer a pin for the same agent, then one for the same kind of client, and then the latest."""
    if not pins:
        return None
    closest_last = sorted(pins, key=lambda pin: (pin.agent == offered.agent, pin.client == offered.client))
    return closest_last[-1].tool
