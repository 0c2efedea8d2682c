"""Makes a copy of the daemon's Python that runs in an empty container.

Which modules Python loads on its way to running a script differs between versions and builds, so the copy has the
whole standard library.
"""

import _socket
import fcntl
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from boxd.backends.docker import host_tools
from boxd.errors import SessionFailedError

_PRINT_SEARCH_PATH = "import os, sys; sys.stdout.buffer.write(b'\\0'.join(map(os.fsencode, sys.path)))"
_MODULES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}"
_MODULE_SUFFIXES = (".py", ".pyc", ".so")
_NOT_MODULES = {"__pycache__", "test", "tests", "idle_test"}


def copy_to(directory: Path) -> None:
    """Make the copy in a new directory. This blocks."""
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    # Python warns if it finds no lib-dynload, even an empty one.
    for name in ("bin", f"{_MODULES}/lib-dynload"):
        (directory / name).mkdir(parents=True)
    # The standalone builds look for their libpython in ../lib, so the copy is laid out as they are.
    host_tools.copy_into(directory / "bin", {"python": python})
    extensions = [module.__file__ for module in (_socket, fcntl) if hasattr(module, "__file__")]
    host_tools.copy_into(directory / "lib", host_tools.libraries([python, *filter(None, extensions)]))
    # Python prefers the earlier place, so that one is copied last.
    for place in reversed(_search_path(python)):
        if place.is_dir():
            _copy_modules(place, directory / _MODULES)
        elif zipfile.is_zipfile(place):
            # It is unpacked, because reading it in the container would take zlib and its library.
            shutil.unpack_archive(place, directory / _MODULES, "zip")


def command(directory: str) -> list[str]:
    """What runs the copy that a container has at `directory`. The arguments of `python -c` follow."""
    loader = [f"{directory}/lib/loader", "--library-path", f"{directory}/lib"]
    return [*loader, f"{directory}/bin/python", "-SBPXutf8", "-c"]


def environment(directory: str) -> list[str]:
    return [f"PYTHONHOME={directory}", f"PYTHONPATH={directory}/{_MODULES}"]


def _search_path(python: str) -> list[Path]:
    """The folders and archives in which this Python looks for its standard library."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    asked = subprocess.run([python, "-SBP", "-c", _PRINT_SEARCH_PATH], env=env, capture_output=True)
    if asked.returncode:
        raise SessionFailedError(
            f"{python} does not start, and boxd runs a copy of it beside the container.",
            "If that Python was changed or removed, restart the daemon.",
            log=asked.stderr.decode(errors="replace"),
        )
    return [Path(os.fsdecode(place)) for place in asked.stdout.split(b"\0")]


def _copy_modules(source: Path, destination: Path) -> None:
    """Copy the standard library's own modules, and not the installed packages that lie among them."""
    for entry in source.iterdir():
        if entry.name.partition(".")[0] in sys.stdlib_module_names:
            _copy_module(entry, destination / entry.name)


def _copy_module(source: Path, destination: Path) -> None:
    if source.is_dir() and source.name not in _NOT_MODULES:
        destination.mkdir(exist_ok=True)
        for entry in source.iterdir():
            _copy_module(entry, destination / entry.name)
    elif source.suffix in _MODULE_SUFFIXES and source.is_file():
        shutil.copyfile(source, destination)
