"""Sorts the edits of one change by what follows from them. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

from boxd.errors import StoppedError
from boxd.model.agent import AgentSpec
from boxd.model.edits import keys_for_a_new_process
from boxd.model.server import IDLE_TIMEOUT_SEC
from boxd.registry.changes import AgentRemoved, AgentSaved, Edit, ServerRemoved, ServerSaved
from boxd.registry.references import Server

_SAVE_IT_AGAIN = "Save it again, or use another."


@dataclass(slots=True)
class LostBindings:
    """The servers that an agent no longer has, or has other keys for. Only `in` works.

    They are not listed, since an agent in the mode `auto` has every server and one change can have thousands of agents.
    """

    # Both are None for an agent that was removed.
    before: AgentSpec | None
    after: AgentSpec | None

    def __contains__(self, server: object) -> bool:
        if self.before is None or self.after is None:
            return True
        old = self.before.binding_for(str(server))
        new = self.after.binding_for(str(server))
        if old is None or new is None:
            return old is not new
        return old.env != new.env or old.headers != new.headers


class SortedEdits:
    """The edits of saved servers and of agents in one change. Servers and agents go by their names."""

    def __init__(self, edits: Iterable[Edit]) -> None:
        self.saves: dict[str, ServerSaved] = {}
        self.added_servers: set[str] = set()
        self.removed_servers: set[str] = set()
        # For each server that was there before, the edited keys that a running process cannot follow.
        self.keys_for_a_new_process: dict[str, set[str]] = {}
        # The servers that are new, or have such keys.
        self.renewed_servers: set[str] = set()
        self.distrusted_servers: set[str] = set()
        # Only those that have changed.
        self.idle_timeouts: dict[str, float] = {}

        # The agents that were there before and still are.
        self.agents: set[str] = set()
        self.removed_agents: set[str] = set()
        # For each of both.
        self.lost_bindings: dict[str, LostBindings] = {}

        for edit in edits:
            self._add(edit)

    def removal_of(self, server: Server) -> StoppedError | None:
        """Return why a process of that server must stop, if the server or its agent was removed."""
        if server.name in self.removed_servers:
            return removal_of_a_server()
        if server.agent in self.removed_agents:
            return StoppedError(f"The agent {server.agent} was removed.", _SAVE_IT_AGAIN)
        return None

    def _add(self, edit: Edit) -> None:
        if isinstance(edit, ServerSaved):
            self._add_save(edit)
        elif isinstance(edit, ServerRemoved):
            self.removed_servers.add(edit.name)
        elif isinstance(edit, AgentRemoved):
            self.removed_agents.add(edit.name)
            self.lost_bindings[edit.name] = LostBindings(None, None)
        elif isinstance(edit, AgentSaved) and edit.previous is not None:
            self.agents.add(edit.name)
            self.lost_bindings[edit.name] = LostBindings(edit.previous, edit.spec)

    def _add_save(self, save: ServerSaved) -> None:
        name = save.name
        self.saves[name] = save
        if save.previous is None:
            self.added_servers.add(name)
            self.renewed_servers.add(name)
            return

        self.keys_for_a_new_process[name] = keys_for_a_new_process(save.previous, save.spec)
        if self.keys_for_a_new_process[name]:
            self.renewed_servers.add(name)
        if save.previous.trusted and not save.spec.trusted:
            self.distrusted_servers.add(name)
        if save.previous.idle_timeout_sec != save.spec.idle_timeout_sec:
            self.idle_timeouts[name] = save.spec.idle_timeout_sec or IDLE_TIMEOUT_SEC


def removal_of_a_server() -> StoppedError:
    return StoppedError("The server was removed.", _SAVE_IT_AGAIN)
