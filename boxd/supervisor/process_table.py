"""The processes that exist now."""

import math
from collections.abc import Iterable, Iterator

from boxd import clock
from boxd.errors import BoxdError
from boxd.supervisor.process import ServerProcess


class ProcessTable:
    """Every process, from the request for it until it is gone, the oldest first. Only the supervisor changes it."""

    def __init__(self) -> None:
        self._processes: list[ServerProcess] = []
        # These are ending, and a newer process has their place under `limits.max_processes` already.
        self._replaced: set[ServerProcess] = set()
        self._last_client_left_at: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._processes)

    def __iter__(self) -> Iterator[ServerProcess]:
        """Go over the processes as they are now. The table may change meanwhile."""
        return iter(list(self._processes))

    def add(self, process: ServerProcess, replaced: ServerProcess | None) -> None:
        """Add a process, which may take the place of one that is ending."""
        self._processes.append(process)
        if replaced:
            self._replaced.add(replaced)

    def remove(self, process: ServerProcess) -> None:
        self._processes.remove(process)
        self._replaced.discard(process)
        if _serves_with_the_usual_home(process):
            self._last_client_left_at[process.server.name] = clock.now()

    def holding_a_place(self) -> list[ServerProcess]:
        """The processes that count against `limits.max_processes`."""
        return [process for process in self._processes if process not in self._replaced]

    def of_server(self, name: str, *, is_saved: bool) -> list[ServerProcess]:
        """A server's processes. A name that is no saved server's may also be the label of unsaved ones."""
        if is_saved:
            return [process for process in self._processes if process.server.name == name]
        return [process for process in self._processes if name in (process.server.name, process.server.label)]

    def has_had_a_client_since(self, name: str, moment: float) -> bool:
        """Whether a process that shares a HOME with a saved server's warm ones has served anyone since then."""
        if any(map(_serves_with_the_usual_home, self.of_server(name, is_saved=True))):
            return True
        return self._last_client_left_at.get(name, -math.inf) >= moment


def stop_all(processes: Iterable[ServerProcess], reason: BoxdError) -> None:
    for process in processes:
        process.stop(reason)


async def wait_for_all(processes: Iterable[ServerProcess]) -> None:
    """Return once all of them are gone."""
    for process in processes:
        await process.ended()


def _serves_with_the_usual_home(process: ServerProcess) -> bool:
    return process.server.is_saved and process.server.agent is None and not process.is_warm
