"""Finds the release of Python that a command asks for. A sandbox has its own Python, never the one at the path."""

import os
import posixpath
import re
import stat
from collections.abc import Mapping

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from boxd.commandline.command import Command
from boxd.diagnostics import BoxKey, UnsetOption
from boxd.errors import InvalidSpecError
from boxd.policy.paths import resolve

# A plain `python3` in one of these means the system's Python, whichever release that is.
_SYSTEM_DIRECTORIES = ("/bin", "/usr/bin", "/usr/local/bin")
# A release, or the name of a program that has one: 3.12, python3.12 or cpython@3.12.
_RELEASE = re.compile(r"(?:python|cpython[@-])?(3\.\d+)")
_RELEASE_OF_VENV = re.compile(rb"^version(?:_info)?\s*=\s*(3\.\d+)", re.MULTILINE)
# Version managers name a prefix like 3.12.1, cpython-3.12.1-linux or python@3.12.
_RELEASE_OF_PREFIX = re.compile(r"/(?:c?python[@-]?)?(3\.\d+)(?:[.-][^/]*)?/bin/[^/]+$")
# What uv takes as a request for CPython: 3.12.4, 312, python3.12, cpython>=3.12 or cpython-3.12.4-linux-x86_64-gnu.
_REQUEST = re.compile(
    r"(?:c?python|cp)?[@-]?"
    r"(?:(?P<version>3(?:\.\d{1,3}){0,2})(?:-linux[\w-]*)?|3(?P<minor>\d\d?)|(?P<range>[<>=!~][<>=!~\d.,* ]{1,100}))"
)
MAX_VENV_CONFIG_BYTES = 64 * 1024


def wanted_release(
    command: Command | None, env: Mapping[str, str], cwd: str | None, option: str | None = None
) -> str | None:
    """Return a release like "3.12", or None if no particular one is named. This blocks.

    `option` is `box.python`. It wins over a path and over UV_PYTHON, which tell of the host, but not over `--python`.
    """
    if command is None or command.ecosystem != "python":
        return None
    if option:
        chosen = ".".join(option.split(".")[:2])
        _check_that_they_agree(option, chosen, command.python)
        return chosen
    if command.python:
        return _release_of(command.python, cwd)

    release = _release_of(command.interpreter, cwd) if command.interpreter else None
    is_uv = command.tool is not None or command.uv_run is not None
    if release is None and is_uv and env.get("UV_PYTHON"):
        without_patch_level = re.sub(r"^(3\.\d+)\.\d+$", r"\1", env["UV_PYTHON"])
        return _release_of(without_patch_level, cwd)
    return release


def asked_version(request: str) -> str | None:
    """Return the version or the range in one of uv's requests for CPython. None for any other, such as a path."""
    found = _REQUEST.fullmatch(request.strip().lower())
    if found is None:
        return None
    return f"3.{found['minor']}" if found["minor"] else found["version"] or found["range"]


def _check_that_they_agree(option: str, release: str, request: str | None) -> None:
    """Raise if the command asks for another release than `box.python`. Patch levels are compared at the start."""
    asked = asked_version(request) if request else None
    if asked is None:
        return
    if asked[0].isdigit():
        agrees = f"{release}.".startswith(".".join(asked.split(".")[:2]) + ".")
    else:
        try:
            agrees = any(SpecifierSet(asked).filter(f"{release}.{patch}" for patch in range(100)))
        except InvalidSpecifier:
            return
    if not agrees:
        raise InvalidSpecError(
            f"box.python: it is {option}, and the command asks for Python {asked}.",
            "Change one, so that they agree.",
            fixes=[UnsetOption(BoxKey.PYTHON, purpose="To follow the command")],
        )


def release_of_venv(directory: str | os.PathLike[str]) -> str | None:
    """Return the release that a virtual environment was made with, or None if the directory is none."""
    path = os.path.join(directory, "pyvenv.cfg")
    try:
        # A server may have put a link or a pipe in its place.
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return None
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            content = file.read(MAX_VENV_CONFIG_BYTES) or b""
    except OSError:
        return None
    return release_in_venv_config(content)


def release_in_venv_config(content: bytes) -> str | None:
    """Return the release of Python that a pyvenv.cfg names, if it names one."""
    found = _RELEASE_OF_VENV.search(content)
    return found[1].decode() if found else None


def _release_of(asked: str, cwd: str | None) -> str | None:
    """Return the release that a version, the name of a program or a path stands for."""
    named = _RELEASE.fullmatch(posixpath.basename(asked))
    if named:
        return named[1]

    path = posixpath.normpath(posixpath.join(cwd or "", asked))
    directory = posixpath.dirname(path)
    if not path.startswith("/") or directory in _SYSTEM_DIRECTORIES:
        return None
    # A bare name like `python` is no path, unless a virtual environment of that name lies in the working directory.
    if "/" not in asked:
        return release_of_venv(path)

    # uv takes a virtual environment's directory as well as its interpreter.
    venv_release = release_of_venv(path) or release_of_venv(posixpath.dirname(directory))
    if venv_release:
        return venv_release

    target = resolve(path)
    found = _RELEASE.fullmatch(posixpath.basename(target)) or _RELEASE_OF_PREFIX.search(target)
    return found[1] if found else None
