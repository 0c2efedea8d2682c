"""Brings what runs, and what is cached, into line with each change. This is the one place that says what follows."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field

from boxd.api.lazy_streamable import LazyStreamable
from boxd.api.served_requests import ServedRequests
from boxd.api.sign_ins import SignIns
from boxd.catalog.listings import Listings
from boxd.errors import StoppedError
from boxd.langbot import LangBot
from boxd.policy.narrowing import may_narrow
from boxd.policy.plan import Plan
from boxd.provision.homes import KeptHomes
from boxd.registry import changes
from boxd.registry.changes import Change, Effects
from boxd.registry.pins import Pins
from boxd.registry.servers import Servers
from boxd.registry.source_digests import SourceDigests
from boxd.relay.shared_process import SharedKey
from boxd.relay.shared_processes import SharedProcesses
from boxd.supervisor.crash_loops import CrashLoops
from boxd.supervisor.policy_changes import enforce_policy
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable, stop_all, wait_for_all
from boxd.supervisor.refusals import Refusals
from boxd.supervisor.sessions import Sessions
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.warm import WarmPool
from boxd.tasks import Tasks
from boxd.telemetry.logs import Logs

# After an edit of only these keys, a server is the same program, and still wants the hosts that it was refused.
_SWITCHES = {"box.network", "enabled", "enabled_tools", "disabled_tools", "trusted"}
_CONNECT_AGAIN = "Connect again for a new process."


@dataclass(kw_only=True)
class Reconciler:
    """The one subscriber of `Changes`.

    `apply` never waits. So between an edit and its consequences, no request can slip in and be served by what the edit
    has outdated. Stopping a process takes time, so `apply` only asks for that, and its result can be awaited.
    """

    servers: Servers
    supervisor: Supervisor
    processes: ProcessTable
    sessions: Sessions
    warm: WarmPool
    crash_loops: CrashLoops
    refusals: Refusals
    homes: KeptHomes
    logs: Logs
    pins: Pins
    sources: SourceDigests
    shared: SharedProcesses
    listings: Listings
    served_requests: ServedRequests
    sign_ins: SignIns
    streamable: LazyStreamable
    langbot: LangBot
    _tasks: Tasks = field(default_factory=Tasks)

    def apply(self, change: Change) -> Effects:
        """Act on one change."""
        match change:
            case changes.ServerSaved():
                return self._server_saved(change)
            case changes.ServerRemoved():
                return self._server_removed(change)
            case changes.ServerRestarted():
                return self._server_restarted(change)
            case changes.AgentEdited():
                reason = StoppedError(f"The agent {change.name} was changed.", _CONNECT_AGAIN)
                return self._stop_for_agent(change.name, change.servers, reason)
            case changes.AgentSaved():
                return self._agent_saved(change)
            case changes.AgentRemoved():
                return self._agent_removed(change)
            case changes.SeveralEdits():
                effects = [self.apply(edit) for edit in change.edits]
                return Effects(sum(each.count for each in effects), self._tasks.spawn_cleanup(_wait_for(effects)))
            case changes.SecretChanged():
                return self._secret_changed(change)
            case changes.ConfigReloaded():
                return self._config_reloaded(change)
            case changes.TokenEnded():
                return self._token_ended(change.name)
            case changes.ServerUpdated():
                self._outdate({change.name})
            case changes.ServerForgotten():
                self._redefine(change.name)
                self._clear_traces(change.name)
            case changes.PinsChanged():
                self.listings.drop_contradicted(change.server, change.definitions)
            case changes.ListChanged():
                self.listings.drop_changed(SharedKey(change.server, change.agent, change.token), change.capability)
            case changes.ProcessEnded():
                self.warm.use_free_room()
        return Effects()

    async def close(self) -> None:
        """Wait for what is still being cleared up."""
        await self._tasks.close()

    def _server_saved(self, change: changes.ServerSaved) -> Effects:
        is_the_same_program = change.previous and _SWITCHES.issuperset(change.spec.differences(change.previous))
        if is_the_same_program and isinstance(change.plan, Plan):
            self.refusals.keep_those_beyond(change.plan)
        else:
            self.refusals.forget(change.name)
        self._expire_its_sessions(change.name)
        self._redefine(change.name)
        if change.previous is None:
            return Effects()
        # No process may run on under an older policy.
        running = self.processes.of_server(change.name, is_saved=True)
        return self._stop(running, StoppedError("The server was edited.", _CONNECT_AGAIN))

    def _server_removed(self, change: changes.ServerRemoved) -> Effects:
        running = self.processes.of_server(change.name, is_saved=change.was_saved)
        self._redefine(change.name)
        stop_all(running, StoppedError("The server was removed.", "Save it again, or use another."))
        setting_aside = self.homes.set_aside_for_server(change.name, saved=change.was_saved)
        clearing = self._tasks.spawn_cleanup(self._clear_traces_after(setting_aside, running, change.name))
        return Effects(len(running), clearing)

    def _server_restarted(self, change: changes.ServerRestarted) -> Effects:
        self.crash_loops.forgive(change.label)
        self._outdate({change.name})
        running = self.processes.of_server(change.name, is_saved=change.is_saved)
        return self._stop(running, StoppedError("The server was restarted.", _CONNECT_AGAIN))

    def _agent_saved(self, change: changes.AgentSaved) -> Effects:
        before = change.previous
        if before is None:
            return Effects()
        servers = {name for name in self.servers.saved() if before.binding_for(name) != change.spec.binding_for(name)}
        reason = StoppedError(f"The agent {change.name} was changed.", _CONNECT_AGAIN)
        return self._stop_for_agent(change.name, servers, reason)

    def _agent_removed(self, change: changes.AgentRemoved) -> Effects:
        # On a full disk this fails, and is done when a new agent of this name is saved.
        self.homes.set_aside_for_agent(change.name)
        self.sessions.expire(lambda slot: slot.plan.agent == change.name)
        reason = StoppedError(f"The agent {change.name} was removed.", "Save it again, or use another.")
        return self._stop_for_agent(change.name, self.servers.saved(), reason)

    def _stop_for_agent(self, agent: str, servers: Collection[str], reason: StoppedError) -> Effects:
        """Stop the processes that the agent may no longer have, or that have its old keys."""
        running = [each for each in self.processes if each.server.agent == agent and each.server.name in servers]
        self.shared.close_for(servers, agent, reason)
        self.listings.drop(servers, agent)
        return self._stop(running, reason)

    def _secret_changed(self, change: changes.SecretChanged) -> Effects:
        # The old value may be why a server kept failing.
        self.crash_loops.forgive_all()
        self._outdate(change.servers)
        running = [process for process in self.processes if change.name in process.server.spec.secret_names()]
        return self._stop(running, StoppedError(f"The secret {change.name} was changed.", _CONNECT_AGAIN))

    def _config_reloaded(self, change: changes.ConfigReloaded) -> Effects:
        if change.old.langbot != change.new.langbot:
            self.langbot.dismiss_all()
        # Planning each process again reads files, so that part cannot be done at once.
        return Effects(pending=self._tasks.spawn_cleanup(self._follow_the_new_policy(change)))

    async def _follow_the_new_policy(self, change: changes.ConfigReloaded) -> None:
        # Without this test, a server whose project has moved since its start would be stopped for nothing.
        if may_narrow(change.old, change.new):
            await enforce_policy(self.servers, self.processes, self.sessions)
        self.warm.check_all()

    def _token_ended(self, token: str) -> Effects:
        closed_connections = self.served_requests.dismiss(token)
        self.shared.close_for_token(token)
        self.sign_ins.end(token)
        self.langbot.dismiss(token)
        self.streamable.dismiss(token)
        return Effects(closed_connections)

    def _redefine(self, server: str) -> None:
        """Act on a name that no longer means what its clients connected to, so that they must connect again."""
        self.shared.close_for({server}, None, StoppedError("The server was edited or removed.", "Connect again."))
        self._outdate({server})

    def _outdate(self, servers: Collection[str]) -> None:
        """Drop all that was learnt from these servers' earlier processes. Their clients stay connected."""
        for server in servers:
            self.supervisor.forget_last_failure(server)
            self.warm.follow(server)
            self.pins.follow(server)
            self.sources.forget(server)
        self.shared.forget_failures(servers, None)
        self.listings.drop(servers, None)

    def _stop(self, processes: list[ServerProcess], reason: StoppedError) -> Effects:
        stop_all(processes, reason)
        return Effects(len(processes), self._tasks.spawn_cleanup(wait_for_all(processes)))

    async def _clear_traces_after(
        self, setting_aside: asyncio.Task[None], processes: list[ServerProcess], server: str
    ) -> None:
        # If this raises, the log stays. The name is then still known, and removing it again finishes the job.
        await setting_aside
        # A process writes its log until it is gone.
        await wait_for_all(processes)
        self._clear_traces(server)

    def _clear_traces(self, server: str) -> None:
        self.logs.remove(server)
        self.refusals.forget(server)
        self._expire_its_sessions(server)

    def _expire_its_sessions(self, server: str) -> None:
        """A session with a host list serves one server, and its gate has that server's old list."""
        self.sessions.expire(lambda slot: slot.plan.only_for == server)


async def _wait_for(effects: list[Effects]) -> None:
    for each in effects:
        await each.wait()
