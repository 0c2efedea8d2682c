"""At a limit, the processes that nothing is using give way to one that is wanted."""

from collections import defaultdict

from boxd.errors import CapacityError, StoppedError
from boxd.policy.plan import SessionPlan
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable, stop_all, wait_for_all


def find_a_place(processes: ProcessTable, limit: int) -> ServerProcess | None:
    """Find a place for one more process. If none is free, stop an unused process, and give that one.

    The new process must wait for its end.
    """
    holders = processes.holding_a_place()
    if len(holders) < limit:
        return None
    unused = min(filter(_is_unused, holders), key=_worth, default=None)
    if unused is None:
        raise CapacityError(
            f"All {limit} processes are in use.", "Close a client, or raise limits.max_processes in boxd.toml."
        )
    unused.stop(_evicted())
    return unused


async def make_room_for(plan: SessionPlan, processes: ProcessTable) -> bool:
    """Free a place in a session of this plan, or else a whole session. Tells whether there was one to free."""
    evicted = _choose_for_a_session(plan, [process for process in processes if not process.has_ended])
    stop_all(evicted, _evicted())
    await wait_for_all(evicted)
    return bool(evicted)


def _choose_for_a_session(plan: SessionPlan, processes: list[ServerProcess]) -> list[ServerProcess]:
    warm = [process for process in processes if process.is_warm]
    if plan.takes_many:
        for process in warm:
            if process.plan and process.plan.session == plan:
                return [process]

    by_session = defaultdict(list)
    for process in processes:
        if process.prepared:
            by_session[process.prepared.session_id].append(process)
    unused_sessions = [inside for inside in by_session.values() if all(map(_is_unused, inside))]
    if unused_sessions:
        return min(unused_sessions, key=lambda inside: max(map(_worth, inside)))

    # A process that is still opening its session is in none yet, but holds one all the same.
    return [process for process in warm if not process.prepared]


def _is_unused(process: ServerProcess) -> bool:
    return process.state == "stopping" or process.lease is None or process.lease.idle_since is not None


def _worth(process: ServerProcess) -> float:
    """The lowest goes first: one that is ending anyway, a warm one with no state to lose, and then the longest idle."""
    if process.state == "stopping":
        return -1
    if process.lease is None or process.lease.idle_since is None:
        return 0
    return process.lease.idle_since


def _evicted() -> StoppedError:
    return StoppedError("It was idle, and gave way to another process.", "Use it again for a new one.")
