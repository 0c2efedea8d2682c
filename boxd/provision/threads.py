"""Shares out the threads that starts use, so that one tenant's many starts leave some for everybody else."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from boxd.tasks import in_thread
from boxd.tenants import current_tenant
from boxd.turns import Turns

T = TypeVar("T")
P = ParamSpec("P")

# The threads belong to the whole process, and so does the queue for them.
_turns = Turns(16)


async def in_turn(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking call as `in_thread` does, once it is the present tenant's turn."""
    async with _turns.take(current_tenant.get()):
        return await in_thread(function, *args, **kwargs)
