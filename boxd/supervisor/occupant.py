"""What the sessions need to know of a process, to choose one that gives way."""

import weakref
from contextvars import ContextVar
from typing import Protocol

from boxd.errors import BoxdError
from boxd.shares import Use
from boxd.tenants import Tenant


class Occupant(Protocol):
    """A process that has a place in a session, or asks for one."""

    @property
    def tenant(self) -> Tenant:
        """The tenant in whose share it counts."""

    @property
    def use(self) -> Use:
        """What would be lost if it gave way now."""

    def give_way(self, reason: BoxdError | None) -> None:
        """Begin to end. `reason` is for its client, if it has one that will notice."""

    async def ended(self) -> object:
        """Return once it is gone."""


# The reference is weak, since a process's pipes inherit it, and a cycle would keep all until a garbage collection.
_current: ContextVar[weakref.ref[Occupant] | None] = ContextVar("current_occupant", default=None)


def set_current_occupant(occupant: Occupant) -> None:
    """Say which process this task runs. The caller must keep `occupant` for as long."""
    _current.set(weakref.ref(occupant))


def current_occupant() -> Occupant | None:
    """Return the process whose task is running, or None for a preparation that starts nothing."""
    reference = _current.get()
    return reference() if reference else None
