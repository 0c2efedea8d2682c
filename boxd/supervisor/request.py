"""What the supervisor is asked for."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from boxd.backends import Launch, Tree
from boxd.provision.install.setup_home import with_another_command
from boxd.registry.references import Server
from boxd.tenants import DAEMON, Tenant, current_tenant


class Purpose(Enum):
    """Why a process is started."""

    # To serve a client that is waiting.
    CLIENT = auto()
    # To wait for a client that has not come yet.
    WARM = auto()
    # To find out whether a server starts on dependencies that are resolved afresh.
    UPDATE = auto()
    # To run a command to its end. It does not speak MCP, and its stderr is its caller's to read.
    COMMAND = auto()


@dataclass(frozen=True)
class StartRequest:
    """A request for one new process."""

    server: Server
    purpose: Purpose = Purpose.CLIENT
    # What the process sees beside the files of its plan.
    extra_trees: tuple[Tree, ...] = ()
    # For a command: the shell in whose lasting session it runs. None gives it a session of its own.
    shell: str | None = None
    # For a command: what to run in the place of the server's own program. None runs that program.
    argv: tuple[str, ...] | None = None
    asked_by: Tenant = field(default_factory=current_tenant.get)

    @property
    def tenant(self) -> Tenant:
        """The tenant in whose share the process counts."""
        if self.server.agent is not None:
            return Tenant("agent", self.server.agent)
        # What an agent's request sets off for all, such as a new list of tools, is not that agent's.
        return DAEMON if self.asked_by.kind == "agent" else self.asked_by

    def launch_from(self, servers_launch: Launch) -> Launch:
        """Return what to start, given the launch that would start the server."""
        if not self.argv:
            return servers_launch
        return replace(servers_launch, argv=with_another_command(servers_launch.argv, self.argv))
