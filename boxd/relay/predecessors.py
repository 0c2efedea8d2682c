"""Starts a process beside those that an edit has outdated, which may still be finishing their calls."""

from collections.abc import Awaitable, Callable, Collection

from boxd.errors import BoxdError, CapacityError, ConflictError, ProcessExitedError, StartupTimeoutError
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import wait_for_all


async def start_after(predecessors: Collection[ServerProcess], start: Callable[[], Awaitable[None]]) -> None:
    """Await `start`. If it fails in a way that the predecessors could have caused, try again once they are gone."""
    # A server often saves its state as it exits, and the next must read that.
    await wait_for_all([each for each in predecessors if each.state == "stopping" and _keeps_a_home(each)])

    remaining = [each for each in predecessors if not each.has_ended]
    try:
        await start()
    except BoxdError as error:
        if not any(_may_have_caused(error, each) for each in remaining):
            raise
        await wait_for_all(remaining)
        await start()


def _may_have_caused(error: BoxdError, predecessor: ServerProcess) -> bool:
    """A predecessor takes up a place. It may also have a lock in the HOME, or have that HOME as another user."""
    if isinstance(error, CapacityError):
        return True
    return _keeps_a_home(predecessor) and isinstance(error, ConflictError | ProcessExitedError | StartupTimeoutError)


def _keeps_a_home(process: ServerProcess) -> bool:
    return process.plan is not None and process.plan.persist
