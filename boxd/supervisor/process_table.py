"""The processes that exist now."""

import math
from collections.abc import Iterable, Iterator

from boxd import clock
from boxd.errors import BoxdError
from boxd.supervisor.process import ServerProcess
from boxd.tasks import Wakeup


class ProcessTable:
    """Every process, from the request for it until it is gone, the oldest first. Only the supervisor changes it."""

    def __init__(self) -> None:
        # Each with the process whose place under `limits.max_processes` it has taken, while that one is ending.
        self._processes: dict[ServerProcess, ServerProcess | None] = {}
        self._successors: dict[ServerProcess, ServerProcess] = {}
        # By the name of their server, and also by its label. The inner dicts are sets that keep their order.
        self._by_name: dict[str, dict[ServerProcess, None]] = {}
        self._last_client_left_at: dict[str, float] = {}
        self._removed = Wakeup()

    def __len__(self) -> int:
        return len(self._processes)

    def __iter__(self) -> Iterator[ServerProcess]:
        """Go over the processes as they are now. The table may change meanwhile."""
        return iter(list(self._processes))

    def add(self, process: ServerProcess, replaced: ServerProcess | None) -> None:
        """Add a process, which may take the place of one that is ending."""
        self._processes[process] = replaced
        if replaced:
            self._successors[replaced] = process
        for name in _names_of(process):
            self._by_name.setdefault(name, {})[process] = None

    def remove(self, process: ServerProcess) -> None:
        # A process may be stopped while it still waits for its place. The place then stays with the one that has it,
        # or a client that connects and leaves in a loop could have any number of processes that are ending.
        replaced = self._processes.pop(process)
        successor = self._successors.pop(process, None)
        if successor:
            self._processes[successor] = replaced
        if replaced and successor:
            self._successors[replaced] = successor
        elif replaced:
            del self._successors[replaced]
        elif not successor:
            self._give_away_a_free_place()
        self._removed.notify()

        for name in _names_of(process):
            del self._by_name[name][process]
            if not self._by_name[name]:
                del self._by_name[name]
        if _serves_with_the_usual_home(process):
            self._last_client_left_at[process.server.name] = clock.now()

    def holding_a_place(self) -> list[ServerProcess]:
        """The processes that count against `limits.max_processes`."""
        return [process for process in self._processes if process not in self._successors]

    async def until_it_has_a_place(self, process: ServerProcess) -> None:
        """Return once the process whose place this one takes has ended, or another place has come free for it."""
        await self._removed.wait_until(lambda: self._processes[process] is None)

    def of_server(self, name: str, *, is_saved: bool) -> list[ServerProcess]:
        """A server's processes. A name that is no saved server's may also be the label of unsaved ones."""
        named = self._by_name.get(name, ())
        return [process for process in named if not is_saved or process.server.name == name]

    def has_had_a_client_since(self, name: str, moment: float) -> bool:
        """Whether a process that shares a HOME with a saved server's warm ones has served anyone since then."""
        if any(map(_serves_with_the_usual_home, self.of_server(name, is_saved=True))):
            return True
        return self._last_client_left_at.get(name, -math.inf) >= moment

    def _give_away_a_free_place(self) -> None:
        """Spare one process the wait for another tenant's, which may be far back in that tenant's queue to end."""
        for replaced, successor in self._successors.items():
            # A tenant's own process may have been replaced to keep it within a limit of its own.
            if replaced.request.tenant != successor.request.tenant:
                del self._successors[replaced]
                self._processes[successor] = None
                return


def stop_all(processes: Iterable[ServerProcess], reason: BoxdError) -> None:
    for process in processes:
        process.stop(reason)


def revoke_all(processes: Iterable[ServerProcess], reason: BoxdError) -> None:
    for process in processes:
        process.revoke(reason)


async def wait_for_all(processes: Iterable[ServerProcess]) -> None:
    """Return once all of them are gone."""
    for process in processes:
        await process.ended()


def _serves_with_the_usual_home(process: ServerProcess) -> bool:
    return process.server.is_saved and process.server.agent is None and not process.is_warm


def _names_of(process: ServerProcess) -> set[str]:
    return {process.server.name, process.server.label}
