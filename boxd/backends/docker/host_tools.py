"""Provides the shell and the utilities that boxd's scripts need in a session's container.

Most sessions use those of their image. But an image whose entry point is the server may have none, so such a session
gets a copy of the host's. A script works with either, because it runs each utility through the shell function `tool`.
"""

import functools
from pathlib import Path

from boxd.backends import TREES
from boxd.backends.docker import host_programs
from boxd.policy.plan import SessionPlan

_PROGRAMS = ("sh", "mkdir", "stat", "chmod", "rm")
_DIRECTORY_NAME = "kit"
_DIRECTORY_IN_THE_CONTAINER = f"{TREES}/{_DIRECTORY_NAME}"
# A script gets this as $0, and the shell starts its error messages with it.
_SCRIPT_NAME = "boxd"


def script_argv(plan: SessionPlan, script: str) -> list[str]:
    """Return the command that runs a script in the container of this plan. The script's arguments follow it."""
    if plan.entry_point:
        loader = host_programs.loader_argv(_DIRECTORY_IN_THE_CONTAINER)
        shell = [*loader, f"{_DIRECTORY_IN_THE_CONTAINER}/sh"]
        # The shell expands "DIR/$@" by joining DIR/ to the first argument alone, which is the utility's name.
        run_utility = f'{" ".join(loader)} "{_DIRECTORY_IN_THE_CONTAINER}/$@"'
    else:
        shell = ["sh"]
        run_utility = '"$@"'

    define_tool = f"tool() {{ {run_utility}; }}"
    return [*shell, "-c", f"{define_tool}\n{script}", _SCRIPT_NAME]


def copy_to(shared_mount_dir: Path) -> None:
    """Copy the host's shell and utilities into the directory that a container has at TREES. This blocks."""
    directory = shared_mount_dir / _DIRECTORY_NAME
    directory.mkdir()
    host_programs.copy_into(directory, _find_host_files())


@functools.cache
def _find_host_files() -> dict[str, str]:
    return host_programs.find_with_libraries(_PROGRAMS)
