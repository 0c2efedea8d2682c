"""What the supervisor is asked for."""

from dataclasses import dataclass
from enum import Enum, auto

from boxd.backends import Tree
from boxd.registry.references import Server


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
