"""Pins each server's tool definitions when they are first seen, so that a later change waits for an operator.

A change that the operator makes needs no approval. So the pins remember the spec and the source that they were taken
from, and the first list of a process that was started from others is pinned in turn.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol
from weakref import WeakSet

from boxd.errors import DiskFullError
from boxd.model.server import ServerSpec
from boxd.registry.changes import Changes, PinsChanged, ToolDefinition
from boxd.store import Store
from boxd.store.catalog import CatalogTables

Tool = dict[str, Any]
# A tool's name, an agent and a kind of client.
Place = tuple[str, str | None, str | None]

# What in a spec can change its tools. An edit of anything else must not let a change of the server's own through.
_DECIDING_KEYS = {"command", "args", "env", "cwd", "url", "headers"}
_DECIDING_OPTIONS = {"image", "host_path", "mounts", "network", "profile", "constraints", "exclude_newer"}
# A server can offer tools without end. Past these sizes they are held back, and not remembered.
MAX_PINNED_CHARS = 64 * 2**20
MAX_HELD_CHARS = 16 * 2**20


@dataclass(frozen=True)
class Definition:
    """A tool as a server has offered it, and to whom."""

    tool: Tool
    # Set if the process had that agent's own keys or HOME.
    agent: str | None = None
    # The protocol version and the capabilities of the client, by which a server may choose what it offers.
    client: str | None = None
    # Whether the process had run a call before. Its list then says nothing of what a new process would offer.
    after_use: bool = False

    @property
    def name(self) -> str:
        return str(self.tool["name"])

    @cached_property
    def text(self) -> str:
        return canonical(self.tool)

    @property
    def place(self) -> Place:
        """Two definitions with the same place are an earlier and a later version of one tool."""
        return self.name, self.agent, self.client

    def stored(self) -> dict[str, Any]:
        return {"tool": self.tool, "agent": self.agent, "client": self.client, "after_use": self.after_use}


# It is given a server, and the definitions that have just been accepted or held back.
OnChange = Callable[[str, list[Definition]], None]


@dataclass(frozen=True)
class Difference:
    """A definition that is held back, beside the pinned one that is most like it."""

    tool: str
    # None for a tool that has appeared.
    pinned: Tool | None
    offered: Tool
    # Set if it is what the server offers for that agent's own keys or HOME.
    agent: str | None


@dataclass
class ServerVersion:
    """What the operator had made of a server when a process was started."""

    # A digest of the spec and of the number of updates.
    spec: str
    # None where there is no source that only the operator can write.
    source: str | None = None
    # A later start has a higher number.
    order: int = 0


class Witness(Protocol):
    """Whatever watches the lists of one running process."""

    def holding(self) -> Iterable[Definition]:
        """What it keeps from its client."""

    def reconsider(self) -> None:
        """Some definitions have been accepted."""


@dataclass
class _Opening:
    """The leave to pin one list without approval."""

    # The names that earlier pages of that list had.
    names: set[str] = field(default_factory=set)


class ServerPins:
    """One server's accepted definitions, and those that wait for approval.

    They are the server's, not an agent's or a client's: a new one must not be the way that a changed tool gets in.
    """

    def __init__(self, server: str, spec: ServerSpec, tables: CatalogTables, on_change: OnChange) -> None:
        self.witnesses: WeakSet[Witness] = WeakSet()
        # It grows whenever the accepted definitions change.
        self.version = 0
        self.is_removed = False
        self._server = server
        self._tables = tables
        self._on_change = on_change
        self._set_pins([Definition(**pin) for pin in tables.pins(server)])
        state = tables.pin_state(server) or {}
        self.updates: int = state.get("updates", 0)
        self._basis = ServerVersion(state.get("spec") or spec_digest(spec, self.updates), state.get("source"))
        # By the agent whose list it is for. None stands for everyone who has no keys or pins of their own.
        self._openings = {agent: _Opening(set(names)) for agent, names in state.get("openings", ())}
        self._held = {each.place: each for each in (Definition(**held) for held in state.get("held", ()))}
        # The order of the last start that offered each of those. An earlier process cannot tell that one is gone.
        self._offered_since: dict[Place, int] = {}
        self._is_saved = True
        if self._pins and not state:
            self._recover_held()

    def __bool__(self) -> bool:
        """Whether anything is pinned."""
        return bool(self._pins)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def accepts(self, tool: Tool) -> bool:
        return canonical(tool) in self.accepted

    def holds(self, name: str) -> bool:
        """Whether a definition of that name waits for approval."""
        return any(each.name == name for each in self._held.values())

    def held(self) -> list[Definition]:
        running = (each for witness in self.witnesses for each in witness.holding())
        return [each for each in (*self._held.values(), *running) if each.text not in self.accepted]

    def differences(self) -> list[Difference]:
        """One for each definition, and where there is a choice the one that is no agent's own."""
        distinct = {each.text: each for each in sorted(self.held(), key=lambda each: each.agent is None)}
        by_name: dict[str, list[Definition]] = {}
        for pin in self._pins:
            by_name.setdefault(pin.name, []).append(pin)
        return [
            Difference(each.name, _closest(by_name.get(each.name, []), each), each.tool, each.agent)
            for each in distinct.values()
        ]

    def see(self, page: list[Definition], basis: ServerVersion, owner: str | None, *, is_first_page: bool) -> None:
        """Pin a page of a list if it is the first since the operator's last change, and note what is held back.

        `owner` is the agent whose own keys the process has.
        """
        if page:
            self._follow(basis, owner)
        opening = self._openings.get(self._opener(owner)) if self._is_current(basis) else None
        # Many clients never ask for the later pages. What a first page has gained by the next time is a change.
        if opening and not (is_first_page and opening.names):
            self._adopt(page, opening, owner)
        self._note_held(page, basis)

    def end_list(self, basis: ServerVersion, owner: str | None) -> None:
        """A process has given all of its list, or all that it is going to give."""
        if self.is_open(basis, owner):
            del self._openings[self._opener(owner)]
            self._is_saved = False
        self.save()

    def is_behind(self, basis: ServerVersion) -> bool:
        """Whether the operator has made a change that no list has shown yet."""
        return not self._is_current(basis)

    def is_open(self, basis: ServerVersion, owner: str | None) -> bool:
        """Whether a list is being pinned, and its last page has not come yet."""
        opening = self._openings.get(self._opener(owner))
        return bool(opening and opening.names) and self._is_current(basis)

    async def approve(self) -> None:
        """Accept all that is held back.

        Each definition replaces the one that new processes gave to the same agent and kind of client. All others stay,
        since they may be offered still, and would then be held back in turn.
        """
        approved = list({(each.place, each.text): each for each in self.held()}.values())
        places = {each.place for each in approved if not each.after_use}
        # A pin that does not say which client it was for is replaced by any client's.
        places |= {(name, agent, None) for name, agent, _ in places}
        pins = [pin for pin in self._pins if pin.after_use or pin.place not in places] + approved
        self._held = {}
        self._replace_pins(pins, approved)
        self._is_saved = False
        self.save()
        try:
            await self._tables.flush_pins()
        except DiskFullError as error:
            error.advice = f"The tools are accepted, but may be held back again after a restart. {error.advice}"
            raise

    def withdraw_all_but(
        self, names: Collection[str], basis: ServerVersion, agent: str | None, client: str | None
    ) -> None:
        """A new process has given its whole list, so what earlier new ones had beside these names is gone."""
        gone = {
            each.place
            for each in self._held.values()
            if not each.after_use and each.agent == agent and each.client == client and each.name not in names
        }
        self._set_held(self._held_without(gone, basis))

    def forget_held(self) -> None:
        """Forget what is held back, unless a process that runs offers it."""
        running = {each.text for witness in self.witnesses for each in witness.holding()}
        self._set_held({place: each for place, each in self._held.items() if each.text in running})
        self.save()

    def note_update(self) -> None:
        self.updates += 1
        self._is_saved = False
        self.save()

    def save(self) -> None:
        """Hand the pins to the store, which writes them in the background."""
        if self._is_saved or self.is_removed:
            return
        self._tables.put_pins(self._server, list(map(Definition.stored, self._pins)), self._state())
        self._is_saved = True

    def _follow(self, basis: ServerVersion, owner: str | None) -> None:
        """Let a list be pinned if this process is the first to show an edit."""
        if self._pins and basis.order < self._basis.order:
            return
        if not self._pins or not self._is_current(basis):
            agents = {None, owner, *(pin.agent for pin in self._pins)} if self._pins else {None}
            self._openings = {agent: _Opening() for agent in agents}
            self._basis = ServerVersion(basis.spec, basis.source)
            self._is_saved = False
        elif basis.source and not self._basis.source:
            self._basis.source = basis.source
            self._is_saved = False
        self._basis.order = basis.order

    def _is_current(self, basis: ServerVersion) -> bool:
        """A source that could not be read is no sign of an edit."""
        is_edited = basis.source and self._basis.source and basis.source != self._basis.source
        return basis.spec == self._basis.spec and not is_edited

    def _opener(self, owner: str | None) -> str | None:
        """An agent with keys of its own may use everyone's opening only for the server's very first list."""
        is_first_list = not self._pins or bool(self._openings.get(None, _Opening()).names)
        return None if owner not in self._openings and is_first_list else owner

    def _adopt(self, page: list[Definition], opening: _Opening, owner: str | None) -> None:
        # What was held back before the operator's change did not come from that change.
        known = self.accepted | {each.text for each in self.held()}
        new = [each for each in page if each.name not in opening.names and each.text not in known]
        opening.names.update(each.name for each in page)
        self._is_saved = False
        if not new or _size(self._pins) + _size(new) > MAX_PINNED_CHARS:
            return
        agent = self._opener(owner)
        names = {each.name for each in new}
        kept = [pin for pin in self._pins if pin.agent != agent or pin.name not in names]
        self._replace_pins(kept + [Definition(each.tool, agent, each.client) for each in new], new)

    def _held_without(self, places: Collection[Place], basis: ServerVersion) -> dict[Place, Definition]:
        """What stays held back once a process with this basis has shown that it does not offer these."""
        gone = {place for place in places if self._offered_since.get(place, 0) <= basis.order}
        return {place: each for place, each in self._held.items() if place not in gone}

    def _note_held(self, page: list[Definition], basis: ServerVersion) -> None:
        held = self._held_without({each.place for each in page}, basis)
        room = MAX_HELD_CHARS - _size(held.values())
        for each in page:
            if each.text not in self.accepted and len(each.text) <= room:
                held[each.place] = each
                self._offered_since[each.place] = basis.order
                room -= len(each.text)
        self._set_held(held)

    def _set_held(self, held: dict[Place, Definition]) -> None:
        self._offered_since = {place: order for place, order in self._offered_since.items() if place in held}
        if held == self._held:
            return
        known = {each.text for each in self._held.values()}
        self._held = held
        self._is_saved = False
        # What a process offers after a call may be that process's alone.
        self._on_change(self._server, [each for each in held.values() if each.text not in known and not each.after_use])

    def _recover_held(self) -> None:
        """Before schema 4, only the kept lists told what was held back."""
        for agent in self._tables.listed_agents(self._server):
            kept = self._tables.listing(self._server, agent, "tools")
            offered = (Definition(tool, agent) for tool in (kept.items if kept else ()))
            self._held |= {each.place: each for each in offered if each.text not in self.accepted}
        self._is_saved = False
        self.save()

    def _set_pins(self, pins: list[Definition]) -> None:
        self._pins = pins
        # The canonical text of each.
        self.accepted = {pin.text for pin in pins}

    def _replace_pins(self, pins: list[Definition], added: list[Definition]) -> None:
        self._set_pins(pins)
        self.version += 1
        for witness in list(self.witnesses):
            witness.reconsider()
        self._on_change(self._server, added)

    def _state(self) -> dict[str, Any]:
        return {
            "spec": self._basis.spec,
            "source": self._basis.source,
            "updates": self.updates,
            "openings": [(agent, sorted(opening.names)) for agent, opening in self._openings.items()],
            "held": list(map(Definition.stored, self._held.values())),
        }


class Pins:
    """The pins of all saved servers."""

    def __init__(self, store: Store, changes: Changes) -> None:
        self._changes = changes
        self._store = store
        self._servers: dict[str, ServerPins] = {}
        self._starts = itertools.count(1)
        # Pins that do not say which spec they are from must learn it before that spec can be edited.
        for server in store.catalog.servers_without_pin_state():
            self.for_server(server)

    def for_server(self, server: str) -> ServerPins | None:
        """None for a server that is trusted or not saved."""
        spec = self._store.snapshot.servers.get(server)
        if spec is None or spec.trusted:
            return None
        if server not in self._servers:
            self._servers[server] = ServerPins(server, spec, self._store.catalog, self._tell)
        return self._servers[server]

    def current_version(self, server: str) -> ServerVersion:
        """For a process of a saved server that starts now."""
        spec = self._store.snapshot.servers.get(server)
        pins = self.for_server(server)
        digest = "" if spec is None or pins is None else spec_digest(spec, pins.updates)
        return ServerVersion(digest, order=next(self._starts))

    def follow(self, server: str) -> None:
        """The store has deleted the pins of a server that was removed or became trusted."""
        if self.for_server(server) is None and server in self._servers:
            self._servers.pop(server).is_removed = True

    def _tell(self, server: str, definitions: list[Definition]) -> None:
        changed = tuple(ToolDefinition(each.text, each.agent) for each in definitions)
        self._changes.publish(PinsChanged(server, changed))


def canonical(tool: Tool) -> str:
    # `execution` is about tasks, and a server gives it in only one of MCP's eras.
    return json.dumps({key: value for key, value in tool.items() if key != "execution"}, sort_keys=True)


def digest(differences: Iterable[Difference]) -> str:
    """Lets an operator accept exactly what was shown."""
    return hashlib.sha256("".join(sorted(canonical(each.offered) for each in differences)).encode()).hexdigest()


def spec_digest(spec: ServerSpec, updates: int) -> str:
    keys = spec.model_dump(mode="json", include=_DECIDING_KEYS, exclude_defaults=True)
    options = spec.box.model_dump(mode="json", include=_DECIDING_OPTIONS, exclude_defaults=True)
    return hashlib.sha256(json.dumps([keys, options, updates], sort_keys=True).encode()).hexdigest()


def _closest(pins: list[Definition], offered: Definition) -> Tool | None:
    ranked = sorted(pins, key=lambda pin: (pin.agent == offered.agent, pin.client == offered.client))
    return ranked[-1].tool if ranked else None


def _size(definitions: Iterable[Definition]) -> int:
    return sum(len(each.text) for each in definitions)
