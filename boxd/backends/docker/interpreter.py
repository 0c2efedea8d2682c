"""Makes a copy of the daemon's Python that runs in an empty container.

The modules that Python loads on its way to running a script differ between versions and builds, so the copy has the
whole standard library. It is laid out like a standalone build, because those look for their libpython in ../lib:

    bin/python          the interpreter
    lib/                its shared libraries, and the host's dynamic loader
    lib/pythonX.Y/      the standard library
"""

import _socket
import fcntl
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from boxd.backends.docker import host_programs
from boxd.errors import SessionFailedError

_STANDARD_LIBRARY = f"lib/python{sys.version_info.major}.{sys.version_info.minor}"
_MODULE_SUFFIXES = (".py", ".pyc", ".so")
_SKIPPED_DIRECTORIES = {"__pycache__", "test", "tests", "idle_test"}
# The gate's helper imports these extension modules, so the libraries that they need are copied too.
_NEEDED_EXTENSIONS = (_socket, fcntl)
# These mean: import no `site`, write no bytecode, and keep the working directory out of the search path.
_ISOLATING_OPTIONS = "-SBP"
_PRINT_SEARCH_PATH = "import os, sys; sys.stdout.buffer.write(b'\\0'.join(map(os.fsencode, sys.path)))"


def copy_to(directory: Path) -> None:
    """Make the copy in a new directory. This blocks."""
    # In a virtual environment, the base executable is the interpreter that the environment was made from.
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))

    (directory / "bin").mkdir(parents=True)
    # Python warns if it finds no lib-dynload, but an empty one will do.
    (directory / _STANDARD_LIBRARY / "lib-dynload").mkdir(parents=True)

    host_programs.copy_into(directory / "bin", {"python": python})
    libraries = host_programs.find_libraries([python, *_extension_files()])
    host_programs.copy_into(directory / "lib", libraries)
    _copy_standard_library(python, directory / _STANDARD_LIBRARY)


def command(directory: str) -> list[str]:
    """Return the command that runs the copy which a container has at `directory`. The code to run follows it."""
    loader = host_programs.loader_argv(f"{directory}/lib")
    return [*loader, f"{directory}/bin/python", f"{_ISOLATING_OPTIONS}Xutf8", "-c"]


def environment(directory: str) -> list[str]:
    """Return the variables that the copy at `directory` needs, each as NAME=VALUE."""
    return [f"PYTHONHOME={directory}", f"PYTHONPATH={directory}/{_STANDARD_LIBRARY}"]


def _extension_files() -> list[str]:
    """Return the files of the needed extension modules. A module that is built into the interpreter has none."""
    paths = [getattr(module, "__file__", None) for module in _NEEDED_EXTENSIONS]
    return [path for path in paths if path]


def _copy_standard_library(python: str, destination: Path) -> None:
    """Merge all the parts of this Python's standard library into one directory."""
    # Where two entries of the search path have the same module, Python uses the earlier. So that one is copied last.
    for source in reversed(_search_path(python)):
        if source.is_dir():
            _copy_standard_modules(source, destination)
        elif zipfile.is_zipfile(source):
            # The archive is unpacked, because reading it in the container would take zlib and its library.
            shutil.unpack_archive(source, destination, "zip")


def _search_path(python: str) -> list[Path]:
    """Ask this Python for the directories and archives in which it looks for its standard library."""
    env = dict(os.environ)
    env.pop("PYTHONPATH", None)
    result = subprocess.run([python, _ISOLATING_OPTIONS, "-c", _PRINT_SEARCH_PATH], env=env, capture_output=True)
    if result.returncode != 0:
        raise SessionFailedError(
            f"{python} does not start, and boxd runs a copy of it beside the container.",
            "If that Python was changed or removed, restart the daemon.",
            log=result.stderr.decode(errors="replace"),
        )
    return [Path(os.fsdecode(entry)) for entry in result.stdout.split(b"\0")]


def _copy_standard_modules(source: Path, destination: Path) -> None:
    """Copy the standard library's own modules from a directory, and not the installed packages that lie among them."""
    for entry in source.iterdir():
        module_name = entry.name.partition(".")[0]
        if module_name in sys.stdlib_module_names:
            _copy_module(entry, destination / entry.name)


def _copy_module(source: Path, destination: Path) -> None:
    """Copy a module or a whole package, without its tests, caches and data files."""
    if source.is_dir() and source.name not in _SKIPPED_DIRECTORIES:
        destination.mkdir(exist_ok=True)
        for entry in source.iterdir():
            _copy_module(entry, destination / entry.name)
    elif source.suffix in _MODULE_SUFFIXES and source.is_file():
        shutil.copyfile(source, destination)
