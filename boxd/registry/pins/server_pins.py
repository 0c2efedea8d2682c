"""The pins of one server. The package's docstring has the states that a definition moves through."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Protocol
from weakref import WeakSet

from boxd.errors import DiskFullError
from boxd.model.server import ServerSpec
from boxd.protocol.listed_tools import canonical
from boxd.registry.pins.definitions import (
    Definition,
    Difference,
    Tool,
    ToolKey,
    find_differences,
    total_chars,
)
from boxd.registry.pins.held import HeldDefinitions
from boxd.registry.pins.stored import StoredPins
from boxd.registry.pins.versions import ServerVersion, spec_digest
from boxd.registry.pins.windows import PinningWindows, WindowState
from boxd.store.catalog import CatalogTables

# A server can offer tools without end. Past this size they are held back, even while a pinning window is open.
MAX_PINNED_CHARS = 64 * 2**20
# So many definitions take long to write, so that is not done in the step that has taken them in.
_MANY_DEFINITIONS = 2000
_SAVING_DELAY_SEC = 0.02
# A pin of this name stands for a reviewed list that is empty. With no pins at all, the next list would be accepted.
NO_TOOLS = "(no tools)"

# It is given a server, and the definitions that have just been accepted or held back.
OnChange = Callable[[str, list[Definition]], None]


class Witness(Protocol):
    """Whatever enforces the pins on one running process."""

    def holding(self) -> Iterable[Definition]:
        """Give the definitions that are being kept from that process's client."""

    def reconsider(self) -> None:
        """Let the client have the definitions that have just been accepted."""


class ServerPins:
    """One server's accepted definitions, and those that wait for approval.

    They are the server's, not an agent's or a client's: a new agent or client must not be the way that a changed tool
    gets in.

    The methods that take in a list are told about the process that gave it. `version` is what it was started from, and
    `keyed_agent` is the agent whose own keys it has, if any.
    """

    def __init__(self, server: str, spec: ServerSpec, tables: CatalogTables, on_change: OnChange) -> None:
        self._server = server
        self._tables = tables
        self._on_change = on_change
        self._needs_saving = False
        self._is_removed = False
        self.witnesses: WeakSet[Witness] = WeakSet()

        stored = StoredPins.load(tables, server)
        self._pins = stored.pins
        # The canonical text of each pin.
        self.accepted = {pin.text for pin in self._pins}
        # It grows whenever the pins change, so that whatever is computed from them can be cached.
        self.revision = 0

        state = stored.state
        # How often the server has had `boxd update`.
        self.updates: int = state.get("updates", 0)
        # The latest version of the server that a list has shown.
        self._version = ServerVersion(state.get("spec") or spec_digest(spec, self.updates), state.get("source"))
        self._windows = PinningWindows(state.get("openings", ()))

        if self._pins and not state:
            held = self._held_before_schema_4()
            self._needs_saving = True
        else:
            held = stored.held
        self._held = HeldDefinitions(held, self._on_held_change)
        self.save()

    # Questions.

    @property
    def has_pins(self) -> bool:
        """Whether anything is pinned."""
        return bool(self._pins)

    @property
    def is_holding(self) -> bool:
        """Whether any definition waits for approval."""
        return bool(self._held)

    def accepts(self, tool: Tool) -> bool:
        """Whether exactly this definition is pinned, for whichever agent and client."""
        return canonical(tool) in self.accepted

    def common_tools(self) -> list[Tool]:
        """The pinned definitions that are for no agent in particular."""
        return [pin.tool for pin in self._pins if pin.agent is None and pin.name != NO_TOOLS]

    def holds(self, name: str) -> bool:
        """Whether a definition of that name waits for approval."""
        return any(definition.name == name for definition in self._held)

    def held(self) -> list[Definition]:
        """All that waits for approval: what is remembered here, and what running processes offer. It may repeat."""
        offered = [*self._held, *self._held_by_witnesses()]
        return [definition for definition in offered if definition.text not in self.accepted]

    def differences(self) -> list[Difference]:
        """What `approve` would accept, as it is shown to the operator."""
        return find_differences(self._pins, self.held())

    def is_behind(self, version: ServerVersion) -> bool:
        """Whether that version has a change of the operator's which no list has shown yet."""
        return not version.matches(self._version)

    def is_pinning(self, version: ServerVersion, keyed_agent: str | None) -> bool:
        """Whether that process's list is being pinned, and its last page has not come yet."""
        return self._window_state(version, keyed_agent) is WindowState.IN_USE

    # What processes do.

    def take_in_page(
        self, page: list[Definition], version: ServerVersion, keyed_agent: str | None, *, is_first_page: bool
    ) -> None:
        """Take in a page of a list. It is pinned if a window is open for it, and otherwise its changes are held."""
        if page:
            self._follow_version(version, keyed_agent)

        state = self._window_state(version, keyed_agent)
        # Many clients never ask for the later pages, which leaves the window in use. What a first page has gained by
        # the next time is a change.
        continues_the_list = state is WindowState.IN_USE and not is_first_page
        if state is WindowState.UNUSED or continues_the_list:
            self._pin_page(page, self._window_for(keyed_agent))

        self._held.take_in_page(page, self.accepted, version.order)

    def end_list(self, version: ServerVersion, keyed_agent: str | None) -> None:
        """Close the window of a process that has given all of its list, or all that it is going to give."""
        if self.is_pinning(version, keyed_agent):
            self._windows.close(self._window_for(keyed_agent))
            self._needs_saving = True
        if len(self._pins) + len(self._held) < _MANY_DEFINITIONS:
            self.save()
        else:
            asyncio.get_running_loop().call_later(_SAVING_DELAY_SEC, self.save)

    def withdraw_all_but(
        self, names: Collection[str], version: ServerVersion, agent: str | None, client: str | None
    ) -> None:
        """Forget the held tools that are not among `names`, the whole list of a process that has run no call.

        That list speaks only for what other such processes offered to the same agent and kind of client.
        """
        gone = set()
        for definition in self._held:
            is_comparable = not definition.after_use and definition.agent == agent and definition.client == client
            if is_comparable and definition.name not in names:
                gone.add(definition.key)
        if gone:
            self._held.withdraw(gone, version.order)

    # What the operator does.

    async def approve(self) -> None:
        """Accept all that is held back. It is on the disk when this returns."""
        without_repeats = {(definition.key, definition.text): definition for definition in self.held()}
        approved = list(without_repeats.values())

        self._held.clear()
        self._set_pins(staying=self._pins_not_replaced_by(approved), added=approved)
        self._announce_pins(approved)
        self.save()

        try:
            await self._tables.flush_pins()
        except DiskFullError as error:
            error.advice = f"The tools are accepted, but may be held back again after a restart. {error.advice}"
            raise

    def pin_reviewed(self, tools: list[Tool], version: ServerVersion) -> None:
        """Pin the list that the operator has seen of a new version, in the stead of the common pins.

        No window opens for that version, so whatever else it offers is held.
        """
        reviewed = [Definition(tool) for tool in tools] or [Definition({"name": NO_TOOLS})]
        texts = {definition.text for definition in reviewed}
        self._held.keep_only({definition.text for definition in self._held} - texts)
        self._set_pins(staying=[pin for pin in self._pins if pin.agent], added=reviewed)
        self._open_windows(set(), version)
        self._announce_pins(reviewed)
        self.save()

    def forget_held(self) -> None:
        """Forget what is held back, unless a process that runs offers it."""
        self._held.keep_only({definition.text for definition in self._held_by_witnesses()})
        self.save()

    def note_update(self) -> None:
        """Count a `boxd update`. The next process then has another version, so its list is pinned."""
        self.updates += 1
        self._needs_saving = True
        self.save()

    def note_removal(self) -> None:
        """Never save these pins again. The store has deleted them, but a process that is ending may still use them."""
        self._is_removed = True

    def save(self) -> None:
        """Hand any change to the store, which writes it in the background."""
        if not self._needs_saving or self._is_removed:
            return
        state = {
            "spec": self._version.spec,
            "source": self._version.source,
            "updates": self.updates,
            "openings": self._windows.stored(),
        }
        StoredPins(self._pins, list(self._held), state).save(self._tables, self._server)
        self._needs_saving = False

    # Windows.

    def _follow_version(self, version: ServerVersion, keyed_agent: str | None) -> None:
        """Open windows if this process is the first to list anything, or the first to show an operator's change."""
        if not self._pins:
            self._open_windows({None}, version)
        elif version.order < self._version.order:
            # A later process has listed already. If this one differs, it is from before the operator's change.
            return
        elif self.is_behind(version):
            agents_with_pins = {pin.agent for pin in self._pins}
            self._open_windows({None, keyed_agent, *agents_with_pins}, version)
        elif version.source and not self._version.source:
            # The source is known for the first time. That is no edit, but the next edit can be told from it.
            self._version = version
            self._needs_saving = True
        else:
            self._version = replace(self._version, order=version.order)

    def _open_windows(self, windows: set[str | None], version: ServerVersion) -> None:
        self._windows.open_only(windows)
        self._version = version
        self._needs_saving = True

    def _window_for(self, keyed_agent: str | None) -> str | None:
        return self._windows.choose(keyed_agent, has_pins=bool(self._pins))

    def _window_state(self, version: ServerVersion, keyed_agent: str | None) -> WindowState:
        """Windows are for the latest version. To a process of any other, they are all closed."""
        if not version.matches(self._version):
            return WindowState.CLOSED
        return self._windows.state(self._window_for(keyed_agent))

    # Pins.

    def _pin_page(self, page: list[Definition], window: str | None) -> None:
        """Pin what is new on a page, in the stead of the earlier pins of those tools for the window's agent."""
        first_seen = self._windows.add_page(window, (definition.name for definition in page))
        self._needs_saving = True

        # What was held back before the operator's change did not come from that change, so it stays held back.
        known = self.accepted | {definition.text for definition in self.held()}
        new = [definition for definition in page if definition.name in first_seen and definition.text not in known]
        if not new or total_chars(self._pins) + total_chars(new) > MAX_PINNED_CHARS:
            return

        new_names = {definition.name for definition in new}
        staying = [pin for pin in self._pins if pin.agent != window or pin.name not in new_names]
        added = [definition.as_pin(window) for definition in new]
        self._set_pins(staying=staying, added=added)
        self._announce_pins(new)

    def _pins_not_replaced_by(self, approved: list[Definition]) -> list[Definition]:
        """An approved definition replaces the one that new processes gave to the same agent and kind of client.

        All other pins stay, since they may be offered still, and would then be held back in turn.
        """
        replaced = set()
        for definition in approved:
            if not definition.after_use:
                replaced.add(definition.key)
                # A pin that does not say which client it was for is replaced by any client's.
                replaced.add(ToolKey(definition.name, definition.agent, client=None))
        return [pin for pin in self._pins if pin.after_use or pin.key not in replaced]

    def _set_pins(self, *, staying: list[Definition], added: list[Definition]) -> None:
        self._pins = staying + added
        self.accepted = {pin.text for pin in self._pins}
        self.revision += 1
        self._needs_saving = True

    def _announce_pins(self, accepted: list[Definition]) -> None:
        for witness in list(self.witnesses):
            witness.reconsider()
        self._on_change(self._server, accepted)

    # Held definitions.

    def _held_by_witnesses(self) -> list[Definition]:
        held: list[Definition] = []
        for witness in self.witnesses:
            held += witness.holding()
        return held

    def _on_held_change(self, newly_held: list[Definition]) -> None:
        self._needs_saving = True
        # What a process offers after a call may be that process's alone, so it says nothing of the kept lists.
        self._on_change(self._server, [definition for definition in newly_held if not definition.after_use])

    def _held_before_schema_4(self) -> list[Definition]:
        """Work out what was held back in an older database, where only the kept lists told."""
        held = []
        for agent in self._tables.listed_agents(self._server):
            kept = self._tables.listing(self._server, agent, "tools")
            if kept:
                held += [Definition(tool, agent) for tool in kept.items if not self.accepts(tool)]
        return held
