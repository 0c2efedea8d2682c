"""Chooses the lock file that a recipe follows, and adds the files that its install will read."""

import contextlib
import json
import posixpath
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from boxd.commandline.command import Command
from boxd.errors import InstallFailedError
from boxd.provision.install.manifests import Manifests
from boxd.provision.install.python_locks.others import read_pdm_lock, read_pipfile_lock, read_pylock
from boxd.provision.install.python_locks.packages import GroupChoice, LockedPackage, MarkerValues
from boxd.provision.install.python_locks.poetry import read_poetry_lock
from boxd.provision.install.requirements import RequirementsReader, decode_manifest

# A local package in any of the formats. Every start looks for these, and parsing a whole lock file would take long.
_LOCAL_PATH = re.compile(
    rb'^type = "(?:directory|file)"\s+url = "(?P<poetrys>[^"]+)"'
    rb'|\bpath"?\s*[=:]\s*"(?P<path>[^"]+)"'
    rb'|"file":\s*"(?:file:)?(?P<pipenvs>\.[^"]*)"',
    re.MULTILINE,
)


@dataclass(frozen=True)
class LockFormat:
    """One kind of lock file."""

    name: str
    # The program whose `run` uses it, and the command that brings it up to date.
    manager: str | None
    relock: str
    # The file that it is made from.
    manifest: str
    read: Callable[[dict[str, Any], dict[str, Any], GroupChoice, MarkerValues], list[LockedPackage]]


# Where a project has several, the first is followed.
FORMATS = {
    each.name: each
    for each in (
        LockFormat("poetry.lock", "poetry", "poetry lock", "pyproject.toml", read_poetry_lock),
        LockFormat("pdm.lock", "pdm", "pdm lock", "pyproject.toml", read_pdm_lock),
        LockFormat("pylock.toml", None, "uv export -o pylock.toml", "pyproject.toml", read_pylock),
        LockFormat("Pipfile.lock", "pipenv", "pipenv lock", "Pipfile", read_pipfile_lock),
    )
}


def find_lock(manifests: Manifests, directory: str, command: Command, *, is_uvs: bool) -> LockFormat | None:
    """Return the lock file to follow in a directory, if any. `is_uvs` tells whether uv has a lock file for it.

    That of the command's own program comes first. Any other gives way to uv.lock, and to a requirements.txt, which may
    have been exported from it with a choice of groups and extras.
    """
    present = [each for each in FORMATS.values() if manifests.exists(directory, each.name)]
    for each in present:
        if command.manager and each.manager == command.manager:
            return each
    if is_uvs or manifests.exists(directory, "requirements.txt"):
        return None
    return next(iter(present), None)


def group_options(command: Command) -> tuple[str, ...]:
    """Return the options of `uv sync` that say which groups and extras a command gets."""
    if command.uv_run is not None:
        return command.uv_run
    return () if command.manager else ("--no-default-groups",)


def add_lock(manifests: Manifests, directory: str, lock_format: LockFormat) -> None:
    """Add a lock file, the manifest that it was made from, and its local packages."""
    manifests.read(directory, lock_format.manifest)
    content = manifests.read(directory, lock_format.name)
    if content is None:
        raise manifests.invalid(posixpath.join(directory, lock_format.name), "is not a file")

    reader = RequirementsReader(manifests, directory)
    for found in _LOCAL_PATH.finditer(content):
        written = (found["poetrys"] or found["path"] or found["pipenvs"]).decode(errors="replace")
        # One that lies outside the project is refused by the install, which knows whether it is needed at all.
        with contextlib.suppress(InstallFailedError):
            path = manifests.resolve_path(directory, written, lock_format.name)
            if manifests.is_directory(path):
                reader.add_package(path)
            else:
                manifests.add_archive(path)


def parse(name: str, content: bytes) -> dict[str, Any]:
    """Parse a lock file or its manifest. This raises ValueError."""
    text = decode_manifest(content)
    return dict(json.loads(text) if name == "Pipfile.lock" else tomllib.loads(text))
