"""The shell and the utilities that boxd's scripts need in a container.

An image whose entry point is the server may have none. It gets the host's, with the host's loader and libraries.
"""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from boxd.backends import TREES
from boxd.errors import SessionFailedError
from boxd.policy.plan import SessionPlan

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
    copy_into(kit, _host_files())


def copy_into(directory: Path, programs: Mapping[str, str]) -> None:
    for name, source in programs.items():
        shutil.copyfile(source, directory / name)
        (directory / name).chmod(0o755)


def libraries(programs: Sequence[str]) -> dict[str, str]:
    """The host's files that these need, by name, and its `loader`."""
    listing = subprocess.run(["sh", "-c", 'for f; do ldd "$f"; done', "sh", *programs], capture_output=True)
    listed = re.findall(r"^\s+(?:(\S+) => )?(/.+) \(0x", os.fsdecode(listing.stdout), re.MULTILINE)
    found = {_library_name(name or path): path for name, path in listed}
    if listing.returncode or "loader" not in found:
        raise SessionFailedError(
            f"`ldd` does not list the libraries of {programs[0]}, which boxd runs in the container.",
            "Install ldd. An image's entry point needs it, and so does a host list.",
        )
    return found


def _library_name(wanted: str) -> str:
    """A program asks for its loader by path. It may ask so for a library too, as for $ORIGIN/../lib/libpython3.so."""
    name = os.path.basename(wanted)
    return "loader" if "/" in wanted and not name.startswith("lib") else name


@functools.cache
def _host_files() -> dict[str, str]:
    found = {name: shutil.which(name, path=os.defpath) or name for name in _PROGRAMS}
    return found | libraries(list(found.values()))
