"""At a limit, the processes that nothing is using give way to one that is wanted."""

from collections import defaultdict
from collections.abc import Sequence

from boxd.errors import CapacityError, StoppedError
from boxd.policy.plan import SessionPlan
from boxd.supervisor.process import ServerProcess


def place_for_a_process(processes: Sequence[ServerProcess], limit: int) -> ServerProcess | None:
    """If there is no free place, the process whose end must be waited for."""
    holders = [process for process in processes if not process.has_given_way]
    if len(holders) < limit:
        return None
    unused = min(filter(_is_unused, holders), key=_last_use, default=None)
    if unused is None:
        raise CapacityError(
            f"All {limit} processes are in use.", "Close a client, or raise limits.max_processes in boxd.toml."
        )
    unused.has_given_way = True
    _stop(unused)
    return unused


async def make_room_for(plan: SessionPlan, processes: Sequence[ServerProcess]) -> bool:
    """Free a place in a session of this plan, or else a whole session. Tells whether there was one to free."""
    warm = [each for each in processes if each.is_warm and not each.task.done()]
    in_its_place = [each for each in warm if plan.takes_many and each.plan and each.plan.session == plan]
    sessions = defaultdict[str, list[ServerProcess]](list)
    for process in processes:
        if process.prepared and not process.task.done():
            sessions[process.prepared.session_id].append(process)
    candidates = (inside for inside in sessions.values() if all(map(_is_unused, inside)))
    unused = in_its_place[:1] or min(candidates, key=lambda inside: max(map(_last_use, inside)), default=[])
    # One that is opening its session is in none yet.
    unused = unused or [each for each in warm if not each.prepared]
    for process in unused:
        _stop(process)
    for process in unused:
        await process.ended()
    return bool(unused)


def _is_unused(process: ServerProcess) -> bool:
    return process.state == "stopping" or process.is_warm or process.idle_since is not None


def _last_use(process: ServerProcess) -> float:
    """A warm process has no state to lose, so it goes before one that has been used."""
    return -1 if process.state == "stopping" else process.idle_since or 0


def _stop(process: ServerProcess) -> None:
    process.stop(StoppedError("It was idle, and gave way to another process.", "Use it again for a new one."))
