"""The clients that want to hear when a list in the catalog changes."""

from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass
from functools import partial

from boxd.catalog.kinds import CAPABILITIES, TOOLS
from boxd.model.agent import AgentBinding, AgentSpec
from boxd.model.server import ServerSpec
from boxd.registry.agents import Agents

# An edit of more of a client's servers than this is announced without a closer look, which would take too long.
_MAX_SERVERS_COMPARED = 10
# What a caller has that acts as no agent, and what a removed agent has.
_EVERYTHING = AgentSpec(mode="auto")
_NOTHING = AgentSpec(mode="disabled")


@dataclass(frozen=True)
class ListsChanged:
    """The news that some servers' lists may be different now."""

    servers: Collection[str]
    # The one agent whom it concerns, or None for everyone.
    agent: str | None
    # Any of `tools`, `prompts` and `resources`.
    capabilities: Collection[str]


@dataclass(frozen=True)
class _CallersServers:
    """The saved servers and one caller's agent, at one moment. Nothing is copied for it."""

    servers: Mapping[str, ServerSpec]
    agent: AgentSpec

    def binding(self, server: str) -> AgentBinding | None:
        """How the caller has that server, if it has it and it is enabled."""
        spec = self.servers.get(server)
        return self.agent.binding_for(server) if spec and spec.enabled else None


class Watcher:
    """One client's interest in its lists. `on_change` is called with each capability whose list may have changed."""

    def __init__(
        self, agents: Agents, agent: str | None, only: frozenset[str] | None, on_change: Callable[[str], None]
    ) -> None:
        self._agents = agents
        self._agent = agent
        self._only = only
        self._on_change = on_change
        # To lose a server is a change too, so what the client had before an edit counts as well.
        self._before = self._callers_servers()

    def note_lists(self, change: ListsChanged) -> None:
        if change.agent not in (None, self._agent):
            return
        now = self._callers_servers()
        for server in self._possibly_had(change.servers, now):
            if now.binding(server) or self._before.binding(server):
                self._tell(change.capabilities)
                return

    def note_edit(self, servers: Collection[str], agents: Collection[str]) -> None:
        if self._agent not in agents and not self._may_have_any(servers):
            return
        before = self._before
        now = self._callers_servers()
        edited: Collection[str] = servers
        if self._agent in agents and before.agent.mode != now.agent.mode:
            edited = now.servers.keys()
        elif self._agent in agents and before.agent.servers != now.agent.servers:
            edited = before.agent.servers.keys() | now.agent.servers.keys() | set(servers)
        edited = self._possibly_had(edited, now)
        self._before = now

        if len(edited) > _MAX_SERVERS_COMPARED:
            self._tell(CAPABILITIES)
            return
        changed = {capability for server in edited for capability in _changed_lists(server, before, now)}
        self._tell(sorted(changed))

    def _may_have_any(self, servers: Collection[str]) -> bool:
        """A quick test, since most edits are nothing to most of the hundreds of clients."""
        agent = self._before.agent
        if agent.mode == "auto":
            return bool(servers)
        return any(name in servers for name in agent.servers)

    def _possibly_had(self, servers: Collection[str], now: _CallersServers) -> Collection[str]:
        """Narrow these servers down to those that the client may have had, without going through them all."""
        if self._only is not None:
            return _common(self._only, servers)
        if "auto" in (self._before.agent.mode, now.agent.mode):
            return servers
        return _common(self._before.agent.servers.keys(), servers) | _common(now.agent.servers.keys(), servers)

    def _callers_servers(self) -> _CallersServers:
        agent = _EVERYTHING if self._agent is None else self._agents.all().get(self._agent, _NOTHING)
        return _CallersServers(self._agents.servers_of(None), agent)

    def _tell(self, capabilities: Collection[str]) -> None:
        for capability in capabilities:
            self._on_change(capability)


class CatalogWatchers:
    """Tells each watching client of a change once, however many servers it is about."""

    def __init__(self) -> None:
        self._watchers: list[Watcher] = []

    def add(self, watcher: Watcher) -> Callable[[], None]:
        """Add a watcher, and give the function that removes it again."""
        self._watchers.append(watcher)
        return partial(self._watchers.remove, watcher)

    def tell(self, change: ListsChanged) -> None:
        """Pass on that servers may list other things now."""
        # A watcher may be removed during its call, so the list is copied.
        for watcher in list(self._watchers):
            watcher.note_lists(change)

    def announce(self, servers: Collection[str], agents: Collection[str]) -> None:
        """Pass on that these servers and agents were edited, to each client that is offered other things for it."""
        for watcher in list(self._watchers):
            watcher.note_edit(servers, agents)


def _common(names: Set[str], others: Collection[str]) -> set[str]:
    if len(names) < len(others):
        return {name for name in names if name in others}
    return {name for name in others if name in names}


def _changed_lists(server: str, before: _CallersServers, now: _CallersServers) -> Collection[str]:
    """The capabilities in which an edit has changed what the caller is offered of one server."""
    old_binding = before.binding(server)
    new_binding = now.binding(server)
    if old_binding is None or new_binding is None:
        return () if old_binding is new_binding else CAPABILITIES
    if old_binding.env != new_binding.env or old_binding.headers != new_binding.headers:
        return CAPABILITIES

    old_spec = before.servers[server]
    new_spec = now.servers[server]
    if old_spec.trusted != new_spec.trusted:
        return [TOOLS.capability]

    # The empty name stands for all the tools that no switch names.
    names = {""}
    for switches in (old_spec, new_spec, old_binding, new_binding):
        names.update(switches.enabled_tools or (), switches.disabled_tools or ())
    had = set(filter(old_binding.tool_filter(old_spec) or _allows_all, names))
    has = set(filter(new_binding.tool_filter(new_spec) or _allows_all, names))
    return () if had == has else [TOOLS.capability]


def _allows_all(tool: str) -> bool:
    return True
