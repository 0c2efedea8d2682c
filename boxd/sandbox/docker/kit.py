"""The shell and the utilities that boxd's scripts need in a container.

An image whose entry point is the server may have none. It gets the host's, with the host's loader and libraries.
"""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from boxd.errors import SessionFailedError
from boxd.policy.plan import SessionPlan
from boxd.sandbox import TREES

_PROGRAMS = ("sh", "mkdir", "stat", "chmod", "rm")
_KIT = f"{TREES}/kit"
_LOAD = (f"{_KIT}/loader", "--library-path", _KIT)


def shell(plan: SessionPlan) -> Callable[[str], list[str]]:
    """Gives the argv that runs a script, to which its arguments are added."""
    if not plan.entry_point:
        return lambda script: ["sh", "-c", f'tool() {{ "$@"; }}\n{script}', "boxd"]
    # In "DIR/$@", DIR/ joins the first argument alone.
    prelude = f'tool() {{ {" ".join(_LOAD)} "{_KIT}/$@"; }}'
    return lambda script: [*_LOAD, f"{_KIT}/sh", "-c", f"{prelude}\n{script}", "boxd"]


def lay_out(trees: Path) -> None:
    """Copy the kit into the directory that a container has at TREES."""
    kit = trees / os.path.basename(_KIT)
    kit.mkdir()
    for name, source in _host_files().items():
        shutil.copyfile(source, kit / name)
        (kit / name).chmod(0o755)


@functools.cache
def _host_files() -> dict[str, str]:
    found = {name: shutil.which(name, path=os.defpath) or name for name in _PROGRAMS}
    listing = subprocess.run(["sh", "-c", 'for f; do ldd "$f"; done', "sh", *found.values()], capture_output=True)
    for name, path in re.findall(r"^\s+(?:(\S+) => )?(/\S+) \(0x", listing.stdout.decode(), re.MULTILINE):
        found[name if name and "/" not in name else "loader"] = path
    if listing.returncode or "loader" not in found:
        raise SessionFailedError(
            "`ldd` does not list the libraries of the host's shell, which an image's entry point is started with.",
            "Install ldd, or give a command and use an image that has `sh`.",
        )
    return found
