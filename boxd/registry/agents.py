"""The agents, and what each of them has of the saved servers."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from boxd.diagnostics import GiveServer
from boxd.errors import ConflictError, DiskFullError, InvalidSpecError, NotFoundError, no_such_agent
from boxd.model.agent import AgentBinding, AgentLimits, AgentSpec, parse_agent
from boxd.model.raw import check_name, merge_patch
from boxd.model.server import ServerSpec
from boxd.provision.homes import KeptHomes
from boxd.registry.changes import AgentRemoved, AgentSaved, Changes, Effects
from boxd.registry.tokens import Tokens
from boxd.store import Store
from boxd.tasks import uncancellable
from boxd.telemetry.monitor import Monitor
from boxd.tenants import Tenant, tenant_of


@dataclass(frozen=True)
class Caller:
    """On whose behalf a server is used."""

    admin: bool = True
    # The name of the caller's token. None on the Unix socket.
    token: str | None = None
    agent: str | None = None
    # Who is behind the Unix socket, as in "uid 1000". All its users have the same rights.
    user: str | None = field(default=None, compare=False)

    @property
    def tenant(self) -> Tenant:
        return tenant_of(self.agent, self.token, self.user)


class Agents:
    """The saved agents. An agent is a tenant: it has a choice of the saved servers, and may have keys of its own."""

    def __init__(self, store: Store, tokens: Tokens, homes: KeptHomes, changes: Changes, monitor: Monitor) -> None:
        self._store = store
        self._tokens = tokens
        self._homes = homes
        self._changes = changes
        self._monitor = monitor

    def all(self) -> Mapping[str, AgentSpec]:
        """The agents, in the order of their names."""
        return self._store.snapshot.agents

    def get(self, name: str) -> AgentSpec:
        agent = self.all().get(name)
        if agent is None:
            self._store.snapshot.refuse_damaged("agent", name)
            raise no_such_agent(name)
        return agent

    def limits_of(self, name: str) -> AgentLimits:
        """An agent's own limits as they are now. One that has just been removed has none."""
        agent = self.all().get(name)
        return agent.limits if agent else AgentLimits()

    def servers_of(self, agent: str | None) -> Mapping[str, ServerSpec]:
        """The servers that an agent has, enabled or not. Without an agent, every saved server."""
        servers = self._store.snapshot.servers
        if agent is None:
            return servers
        found = self.get(agent)
        if found.mode == "auto":
            return servers
        return {name: servers[name] for name in sorted(found.servers) if name in servers and found.binding_for(name)}

    def binding(self, agent: str, server: str) -> AgentBinding:
        """How an agent has a server. A server that the agent lacks is refused just as one that does not exist."""
        binding = self.get(agent).binding_for(server)
        if binding is not None:
            self._store.snapshot.refuse_damaged("server", server)
        if binding is None or server not in self._store.snapshot.servers:
            raise _lacks_server_error(agent, self.get(agent), server)
        return binding

    def has_own_access(self, agent: str, server: str) -> bool:
        """Tell whether a server may know an agent from the others: by the agent's keys, or by who is logged in."""
        return self.binding(agent, server).has_keys or self._store.logins.has_any(server)

    async def save(self, name: str, data: object, *, patch: bool = False, only_new: bool = False) -> bool:
        """Check an agent, or a merge patch of one, and store it. Tells whether it is new.

        On return, the processes that it may no longer have, or that have its old keys, are gone.
        """
        async with self._changes.edit_lock:
            previous = self.get(name) if patch else self.all().get(check_name(name))
            if previous and only_new:
                raise ConflictError(
                    f"There is already an agent named {name!r}.", "Choose another name, or change that one."
                )
            if patch and previous:
                data = merge_patch(previous.model_dump(), data)
            agent = parse_agent(data, previous)
            for server, binding in agent.servers.items():
                if not self._store.snapshot.is_damaged("server", server):
                    check_binding(server, binding, self._store.snapshot.servers.get(server))

            if previous is None and not self._store.snapshot.is_damaged("agent", name):
                # An earlier agent of this name may have been removed on a full disk, which left its HOMEs in place.
                await self._homes.set_aside_for_agent(name)
            effects = await self._commit_save(name, previous, agent)
        await effects.wait()
        return previous is None

    async def remove(self, name: str) -> None:
        """Remove an agent, with its keys and its tokens. Its processes are gone on return."""
        async with self._changes.edit_lock:
            if not self._store.snapshot.is_damaged("agent", name):
                self.get(name)
            effects = await self._commit_removal(AgentRemoved(name))
        await effects.wait()
        await self._homes.wait_until_set_aside()

    def record_save(self, change: AgentSaved) -> None:
        """Write the audit log's entry for an agent that was saved."""
        event = "agent_edited" if change.previous else "agent_added"
        servers = ", ".join(change.spec.servers)
        self._monitor.record_change(event, agent=change.name, mode=change.spec.mode, servers=servers)

    @uncancellable
    async def _commit_save(self, name: str, previous: AgentSpec | None, agent: AgentSpec) -> Effects:
        await self._store.put_agent(name, agent)
        if agent == previous:
            return Effects()
        change = AgentSaved(name, previous, agent)
        self.record_save(change)
        return self._changes.publish(change)

    @uncancellable
    async def _commit_removal(self, change: AgentRemoved) -> Effects:
        await self._tokens.revoke_all_of(change.name)
        try:
            await self._store.remove_agent(change.name)
        except DiskFullError as error:
            state = "The agent stays. Its tokens are refused, but only until the daemon restarts."
            error.advice = f"{state} {error.advice}"
            raise
        self._monitor.record_change("agent_removed", agent=change.name)
        return self._changes.publish(change)


def check_binding(server: str, binding: AgentBinding, spec: ServerSpec | None) -> None:
    """Raise unless an agent can have a server in this way. `spec` is None if there is no such server."""
    if spec is None:
        raise InvalidSpecError(
            f"servers: there is no saved server named {server!r}.", "Save it first. `boxd ls` lists them."
        )
    if binding.has_keys:
        # This raises if the agent's keys do not suit that server.
        binding.applied_to(server, spec)


def _lacks_server_error(name: str, agent: AgentSpec, server: str) -> NotFoundError:
    """An agent's token may read this error, so it must not depend on which servers are saved."""
    message = f"The agent {name!r} has no server named {server!r}."
    if agent.mode == "auto":
        return NotFoundError(message, "It has every saved server. `boxd ls` lists them.")
    if agent.mode == "disabled":
        command = shlex.join(["boxd", "agent", "set", name, "--mode", "manual"])
        return NotFoundError(message, f"The agent is disabled. To switch it on, an admin can run `{command}`.")

    kept = tuple(each for each, binding in agent.servers.items() if binding.enabled)
    return NotFoundError(message, fixes=[GiveServer(name, server, kept, purpose="If such a server is saved")])
