"""Brings what runs, and what is cached, into line with each change. This is the one place that says what follows."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field

from boxd.api.lazy_streamable import LazyStreamable
from boxd.api.served_requests import ServedRequests
from boxd.api.sign_ins import SignIns
from boxd.catalog.listings import Listings
from boxd.daemon.outdated_processes import CONNECT_AGAIN, OutdatedProcesses
from boxd.daemon.sorted_edits import SortedEdits, removal_of_a_server
from boxd.errors import StoppedError
from boxd.langbot import LangBot
from boxd.logins import Logins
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
from boxd.supervisor.process_table import ProcessTable, revoke_all, stop_all, wait_for_all
from boxd.supervisor.refusals import Refusals
from boxd.supervisor.sessions import Sessions
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.warm import WarmPool
from boxd.tasks import Tasks
from boxd.telemetry.logs import Logs

# After an edit of only these keys, a server is the same program, and still wants the hosts that it was refused.
_SAME_PROGRAM_KEYS = {"box.network", "enabled"}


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
    logins: Logins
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
            case changes.ServerRemoved(was_saved=False):
                return self._unsaved_server_removed(change.name)
            case changes.ServerSaved() | changes.ServerRemoved() | changes.AgentSaved() | changes.AgentRemoved():
                return self._edited(SortedEdits([change]))
            case changes.SeveralEdits():
                return self._edited(SortedEdits(change.edits))
            case changes.ServerRestarted():
                return self._server_restarted(change)
            case changes.SecretChanged():
                return self._secret_changed(change)
            case changes.ConfigReloaded():
                return self._config_reloaded(change)
            case changes.TokenEnded():
                return self._token_ended(change.name)
            case changes.LoggedIn():
                self._logged_in(change)
            case changes.LoggedOut():
                return self._logged_out(change)
            case changes.ServerUpdated():
                self._outdate({change.name})
            case changes.ServerForgotten():
                self._redefine(change.name)
                self._clear_traces(change.name)
                self._expire_their_sessions({change.name})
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

    def _edited(self, edits: SortedEdits) -> Effects:
        """Each step is taken once for all the edits, so that thousands of them cost no more than their number."""
        removed = self._stop_what_was_removed(edits)
        self.logins.cancel_for(edits.renewed_servers | edits.removed_servers, edits.removed_agents)
        # A saved server hides an unsaved one of that label.
        self.shared.close_for(edits.added_servers, StoppedError("The server was edited.", CONNECT_AGAIN))
        for name in edits.saves:
            self.pins.follow(name)
        outdated = OutdatedProcesses(servers=self.servers, processes=self.processes, shared=self.shared, pins=self.pins)
        stopped = outdated.follow(edits.saves, edits.agents)

        # A server that has failed gets another chance after any edit, since a longer timeout may be all that it lacked.
        renewed = edits.renewed_servers | {name for name in edits.saves if self.supervisor.last_failure(name)}
        for name in edits.saves.keys() - renewed:
            self.warm.resize(name)
        self._forget_processes(renewed | edits.removed_servers)
        self._follow_refusals(edits)
        self.sessions.expire(
            lambda slot: slot.plan.only_for in edits.renewed_servers or slot.plan.agent in edits.removed_agents
        )
        self.streamable.follow_idle_timeouts(edits.idle_timeouts)

        self._follow_lists(edits, renewed, stopped.narrowed_servers)
        ending = [*removed, *stopped.processes]
        # On a full disk this fails. For an agent, it is then done when a new one of that name is saved.
        setting_aside = None
        if edits.removed_servers or edits.removed_agents:
            setting_aside = self.homes.set_aside_for_all(edits.removed_servers, edits.removed_agents)
        if setting_aside is None or not edits.removed_servers:
            return Effects(len(ending), self._tasks.spawn_cleanup(wait_for_all(ending)))
        clearing = self._clear_traces_after(setting_aside, ending, edits.removed_servers)
        return Effects(len(ending), self._tasks.spawn_cleanup(clearing))

    def _stop_what_was_removed(self, edits: SortedEdits) -> list[ServerProcess]:
        for shared in self.shared:
            reason = edits.removal_of(shared.server)
            if reason:
                shared.close(reason)
        stopped = []
        for process in self.processes:
            reason = edits.removal_of(process.server)
            if reason:
                process.revoke(reason)
                stopped.append(process)
        return stopped

    def _follow_refusals(self, edits: SortedEdits) -> None:
        for name, save in edits.saves.items():
            keys = edits.keys_for_a_new_process.get(name)
            if keys is None or not keys <= _SAME_PROGRAM_KEYS or not isinstance(save.plan, Plan):
                self.refusals.forget(name)
            elif keys:
                self.refusals.keep_those_beyond(save.plan)

    def _follow_lists(self, edits: SortedEdits, renewed: set[str], narrowed: set[str]) -> None:
        disabled = {name for name, save in edits.saves.items() if not save.spec.enabled}
        dropped = edits.removed_servers | disabled | (narrowed & renewed)
        outdated = (renewed | edits.distrusted_servers) - dropped
        if dropped:
            self.listings.drop(dropped, None)
        if outdated:
            self.listings.outdate(outdated, None)
        if edits.lost_bindings:
            self.listings.drop_for_agents(edits.lost_bindings)
        self.listings.announce(edits.saves.keys() | edits.removed_servers, edits.lost_bindings.keys())

    def _unsaved_server_removed(self, name: str) -> Effects:
        running = self.processes.of_server(name, is_saved=False)
        self._redefine(name)
        self.logins.cancel_for({name}, ())
        revoke_all(running, removal_of_a_server())
        setting_aside = self.homes.set_aside_for_server(name, saved=False)
        clearing = self._tasks.spawn_cleanup(self._clear_traces_after(setting_aside, running, {name}))
        return Effects(len(running), clearing)

    def _server_restarted(self, change: changes.ServerRestarted) -> Effects:
        self.crash_loops.forgive(change.label)
        self._outdate({change.name})
        running = self.processes.of_server(change.name, is_saved=change.is_saved)
        return self._revoke(running, StoppedError("The server was restarted.", CONNECT_AGAIN))

    def _secret_changed(self, change: changes.SecretChanged) -> Effects:
        # The old value may be why a server kept failing.
        self.crash_loops.forgive_all()
        self._outdate(change.servers)
        running = [process for process in self.processes if change.name in process.server.spec.secret_names()]
        return self._revoke(running, StoppedError(f"The secret {change.name} was changed.", CONNECT_AGAIN))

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
        # Left to their clients' ends, these would wait for their turn to stop, with their calls still running.
        own = [process for process in self.processes if process.lease and process.lease.token == token]
        stop_all(own, StoppedError("The token has ended.", "Ask the daemon's operator for another."))
        return Effects(closed_connections)

    def _logged_in(self, change: changes.LoggedIn) -> None:
        # A session at the server may be tied to the earlier login. A client of an unsaved server would not get another
        # process, so it goes on with the new tokens.
        for process in self._processes_with_login(change.server, change.agent):
            if process.server.is_saved:
                process.outdate(StoppedError("The server has a new login.", CONNECT_AGAIN))
        # Until the first login, agents share the server's lists, and may be waiting for one.
        self._follow_login(change.server, None if change.is_the_first else change.agent)

    def _logged_out(self, change: changes.LoggedOut) -> Effects:
        self._follow_login(change.server, change.agent)
        running = self._processes_with_login(change.server, change.agent)
        return self._revoke(running, StoppedError("The server was logged out of.", CONNECT_AGAIN))

    def _processes_with_login(self, server: str, agent: str | None) -> list[ServerProcess]:
        named = self.processes.of_server(server, is_saved=False)
        return [process for process in named if process.server.agent == agent and process.server.spec.url]

    def _follow_login(self, server: str, agent: str | None) -> None:
        """Drop what was learnt with another login, or with none. Without an agent, all agents' lists go."""
        if agent is None:
            self.supervisor.forget_last_failure(server)
        self.shared.forget_failures({server})
        self.listings.drop({server}, agent)

    def _redefine(self, server: str) -> None:
        """Act on a name that no longer means what its clients connected to, so that they must connect again."""
        self.shared.close_for({server}, StoppedError("The server was edited or removed.", "Connect again."))
        self._outdate({server})

    def _outdate(self, servers: Collection[str]) -> None:
        """Drop all that was learnt from these servers' earlier processes. Their clients stay connected."""
        self._forget_processes(servers)
        self.listings.drop(servers, None)

    def _forget_processes(self, servers: Collection[str]) -> None:
        for server in servers:
            self.supervisor.forget_last_failure(server)
            self.warm.follow(server)
            self.pins.follow(server)
            self.sources.forget(server)
        self.shared.forget_failures(servers)

    def _revoke(self, processes: list[ServerProcess], reason: StoppedError) -> Effects:
        revoke_all(processes, reason)
        return Effects(len(processes), self._tasks.spawn_cleanup(wait_for_all(processes)))

    async def _clear_traces_after(
        self, setting_aside: asyncio.Task[None], processes: list[ServerProcess], servers: Collection[str]
    ) -> None:
        # If this raises, the logs stay. A name is then still known, and removing it again finishes the job.
        await setting_aside
        # A process writes its log until it is gone.
        await wait_for_all(processes)
        self._expire_their_sessions(servers)
        for server in servers:
            self._clear_traces(server)
            await asyncio.sleep(0)

    def _clear_traces(self, server: str) -> None:
        self.logs.remove(server)
        self.refusals.forget(server)

    def _expire_their_sessions(self, servers: Collection[str]) -> None:
        """A session with a host list serves one server, and its gate has that server's old list."""
        self.sessions.expire(lambda slot: slot.plan.only_for in servers)
