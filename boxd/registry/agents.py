"""The agents, and what each of them has of the saved servers."""

import shlex
from dataclasses import dataclass

from boxd.errors import InvalidSpecError, NotFoundError
from boxd.model.agent import AgentBinding, AgentSpec, parse_agent
from boxd.model.raw import check_name, merge_patch
from boxd.model.server import ServerSpec
from boxd.store import Store


@dataclass(frozen=True)
class Caller:
    """On whose behalf a server is used."""

    admin: bool = True
    # None on the Unix socket.
    token: str | None = None
    agent: str | None = None


class Agents:
    def __init__(self, store: Store) -> None:
        self._store = store

    def all(self) -> dict[str, AgentSpec]:
        return self._store.agents()

    def get(self, name: str) -> AgentSpec:
        if (agent := self._store.agent(name)) is None:
            raise NotFoundError(
                f"There is no agent named {name!r}.", "`boxd agent ls` lists them, and `boxd agent set` saves one."
            )
        return agent

    def save(self, name: str, data: object, *, patch: bool) -> tuple[AgentSpec | None, AgentSpec]:
        """Gives what was stored before, and what is now."""
        previous = self.get(name) if patch else self._store.agent(check_name(name))
        agent = parse_agent(merge_patch(previous.model_dump(), data) if previous and patch else data, previous)
        for server, binding in agent.servers.items():
            if (spec := self._store.server(server)) is None:
                raise InvalidSpecError(
                    f"servers: there is no saved server named {server!r}.", "Save it first. `boxd ls` lists them."
                )
            binding.applied_to(server, spec)
        self._store.put_agent(name, agent)
        return previous, agent

    def servers_of(self, agent: str | None) -> dict[str, ServerSpec]:
        """Enabled or not. Without an agent, every saved server."""
        if agent is None:
            return self._store.servers()
        found = self.get(agent)
        return {name: spec for name, spec in self._store.servers().items() if found.binding_for(name)}

    def binding(self, agent: str, server: str) -> AgentBinding:
        """A server that the agent lacks looks the same as one that does not exist."""
        if (binding := self.get(agent).binding_for(server)) is None or self._store.server(server) is None:
            raise NotFoundError(
                f"The agent {agent!r} has no server named {server!r}.",
                f"An admin can give it one with `boxd agent set {shlex.quote(agent)}`.",
            )
        return binding
