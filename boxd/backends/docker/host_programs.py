"""Copies programs of the host, so that they run in a container that has none of their libraries.

A program is copied together with its shared libraries and the host's dynamic loader. The container then runs that
loader, and tells it where the libraries are and which program to load.
"""

import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from boxd.backends.local import files
from boxd.errors import SessionFailedError
from boxd.tasks import in_thread

# The copy of the dynamic loader has this name, whatever the host calls it.
_LOADER = "loader"
_RUN_LDD_ON_EACH = 'for f; do ldd "$f"; done'
# `ldd` prints "NAME => PATH (0xADDRESS)". For a file that the program asks for by its path, it omits "NAME => ".
_LDD_LINE = re.compile(r"^\s+(?:(?P<name>\S+) => )?(?P<path>/.+) \(0x", re.MULTILINE)


class LazyCopy:
    """A directory of copied programs, which is made when it is first needed.

    `make` is called in a thread. It is given a path that does not exist, and must make the filled directory there.
    """

    def __init__(self, directory: Path, make: Callable[[Path], None]) -> None:
        self._directory = directory
        self._make = make
        self._lock = threading.Lock()

    async def ensure(self) -> Path:
        """Make the directory if it is missing, and return its path."""
        await in_thread(self._make_if_missing)
        return self._directory

    def _make_if_missing(self) -> None:
        with self._lock:
            if self._directory.exists():
                return
            # The copy is made under another name, so that one which fails halfway is never taken for complete.
            draft = self._directory.with_suffix(".draft")
            files.remove(draft)
            self._make(draft)
            draft.rename(self._directory)


def loader_argv(directory: str) -> list[str]:
    """Return the start of a command that uses the loader and libraries in `directory`. A program's path follows it."""
    return [f"{directory}/{_LOADER}", "--library-path", directory]


def find_with_libraries(names: Sequence[str]) -> dict[str, str]:
    """Find some of the system's utilities and all that they need, and return each file's path by its name."""
    programs = {name: shutil.which(name, path=os.defpath) or name for name in names}
    return programs | find_libraries(list(programs.values()))


def find_libraries(programs: Sequence[str]) -> dict[str, str]:
    """Find the libraries and the loader that these programs need, and return each path by its name. This blocks."""
    ldd = subprocess.run(["sh", "-c", _RUN_LDD_ON_EACH, "sh", *programs], capture_output=True)

    paths_by_name = {}
    for line in _LDD_LINE.finditer(os.fsdecode(ldd.stdout)):
        requested_as = line["name"] or line["path"]
        paths_by_name[_name_of_copy(requested_as)] = line["path"]

    if ldd.returncode != 0 or _LOADER not in paths_by_name:
        raise SessionFailedError(
            f"`ldd` does not list the libraries of {programs[0]}, which boxd runs in the container.",
            "Install ldd. An image's entry point needs it, and so does a host list.",
        )
    return paths_by_name


def copy_into(directory: Path, paths_by_name: Mapping[str, str]) -> None:
    """Copy each file into `directory` under its name, and let every user run it. This blocks."""
    for name, source in paths_by_name.items():
        copy = directory / name
        shutil.copyfile(source, copy)
        copy.chmod(0o755)


def _name_of_copy(requested_as: str) -> str:
    """Choose the name for the copy of a file, given the name or path by which a program asks for it."""
    name = os.path.basename(requested_as)
    # A program always asks for its loader by path, but it may do so for a library too: $ORIGIN/../lib/libpython3.so.
    is_the_loader = "/" in requested_as and not name.startswith("lib")
    return _LOADER if is_the_loader else name
