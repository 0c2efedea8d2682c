"""What enforces a sandbox's limits: cgroups where the daemon may make them, and otherwise the watchdog."""

from typing import Protocol

from boxd.backends.local.process_tree import ProcessTree
from boxd.policy.plan import Limits


class Confinement(Protocol):
    def end(self) -> tuple[bool, bool]:
        """Call once the sandbox is gone. Tells whether it ran into the memory limit, and into the pids limit."""


class Enforcer(Protocol):
    """Its methods block."""

    name: str

    def confine(self, sandbox: ProcessTree, limits: Limits, *, own_user: bool) -> Confinement:
        """Call before the sandbox's first process has started any other. `own_user`: no other process has its uid."""

    def close(self) -> None: ...
