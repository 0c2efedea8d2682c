"""What enforces a sandbox's limits: cgroups where the daemon may make them, and otherwise the watchdog."""

from typing import Protocol

from boxd.backends import LimitsHit
from boxd.backends.local.process_tree import ProcessTree
from boxd.policy.plan import Limits


class Confinement(Protocol):
    """The limits of one sandbox, while they are enforced."""

    def limits_hit(self) -> LimitsHit:
        """Return those that the sandbox has run into so far."""

    def end(self) -> LimitsHit:
        """Stop enforcing them, and return those that the sandbox ran into. Call it once the sandbox is gone."""


class Enforcer(Protocol):
    """A way to enforce limits. Its methods block."""

    # What `Health.limits` calls it.
    name: str

    def confine(self, sandbox: ProcessTree, limits: Limits, *, own_user: bool) -> Confinement:
        """Put a sandbox under limits, before its first process has started any other.

        `own_user` says that no process outside the sandbox has its uid.
        """

    def close(self) -> None:
        """Release what the enforcer holds. Call it once every sandbox is gone."""
