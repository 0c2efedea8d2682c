"""Brings the running processes into line with edits of servers and agents. `registry.edit_kinds` has the rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from boxd.errors import BoxdError, StoppedError
from boxd.model.edits import keys_for_a_new_process
from boxd.registry.changes import ServerSaved
from boxd.registry.edit_kinds import EditKind, ends_sharing, gives_less, kind_of_edit
from boxd.registry.pins import Pins
from boxd.registry.references import Server
from boxd.registry.servers import Servers
from boxd.relay.shared_processes import SharedProcesses
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable

CONNECT_AGAIN = "Connect again for a new process."


@dataclass(frozen=True)
class Stopped:
    """What some edits have stopped at once."""

    # These include the outdated processes that had no call to finish.
    processes: list[ServerProcess]
    # The servers of which a process had something that it must no longer have.
    narrowed_servers: set[str]


@dataclass(frozen=True, kw_only=True)
class OutdatedProcesses:
    """The part of the reconciler that goes over the processes, once for any number of edits."""

    servers: Servers
    processes: ProcessTable
    shared: SharedProcesses
    pins: Pins

    def follow(self, saves: Mapping[str, ServerSaved], agents: Collection[str]) -> Stopped:
        """Act on these edits of servers, by their names, and on an edit of each of these agents."""
        narrowed: set[ServerProcess] = set()
        affected = [each for each in self.processes if _is_affected(each.server, saves, agents)]
        # These may wait long for their turn to stop, which is no reason for the edit to wait.
        stopping_anyway = {process for process in affected if process.state == "stopping"}
        for process in affected:
            if not self._follow_process(process, saves.get(process.server.name)):
                narrowed.add(process)

        for shared in self.shared:
            if not _is_affected(shared.server, saves, agents):
                continue
            server = self._as_it_is_now(shared.server)
            if server is None or ends_sharing(shared.server.spec, server.spec) or shared.process in narrowed:
                shared.close(_reason(shared.server, saves.get(shared.server.name)))
            else:
                shared.follow_edit(server)

        unhurried = stopping_anyway - narrowed
        stopping = [process for process in affected if process.state == "stopping" and process not in unhurried]
        return Stopped(stopping, {process.server.name for process in narrowed})

    def _follow_process(self, process: ServerProcess, save: ServerSaved | None) -> bool:
        """Act on one process. Gives False if it had to be stopped at once."""
        server = self._as_it_is_now(process.server)
        # It is judged by what it was started from, so one that is finishing its calls is held to every later edit too.
        kind = kind_of_edit(process.server.spec, server.spec) if server else EditKind.NARROWS
        if server is None or kind is EditKind.NARROWS or (kind is EditKind.REPLACES and _gets_less(process, save)):
            process.revoke(_reason(process.server, save))
            return False

        if kind is EditKind.REPLACES:
            process.outdate(_reason(process.server, save))
        elif not process.outdated_by:
            process.follow_edit(server, self.pins.for_server(server.name), self.pins.current_version(server.name).spec)
        return True

    def _as_it_is_now(self, server: Server) -> Server | None:
        """None if it is disabled, or its agent no longer has it."""
        try:
            return self.servers.require_enabled(server.name, server.agent)
        except BoxdError:
            return None


def _is_affected(server: Server, saves: Mapping[str, ServerSaved], agents: Collection[str]) -> bool:
    return server.is_saved and (server.name in saves or server.agent in agents)


def _gets_less(process: ServerProcess, save: ServerSaved | None) -> bool:
    """Whether this edit's plan gives the process less. One that has no plan yet has not run, and never will."""
    had = process.plan or process.remote_plan
    if had is None or save is None or save.previous is None:
        return False
    return bool(keys_for_a_new_process(save.previous, save.spec)) and gives_less(had, save.plan, process.server.spec)


def _reason(server: Server, save: ServerSaved | None) -> StoppedError:
    if save:
        return StoppedError("The server was edited.", CONNECT_AGAIN)
    return StoppedError(f"The agent {server.agent} was changed.", CONNECT_AGAIN)
