"""Picks the variables of a server's `env` that steer its installer, and reads the files that they name."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence

from boxd.commandline.command import Command, Ecosystem
from boxd.errors import InvalidSpecError, MountNotAllowedError
from boxd.model.config import MEGABYTE
from boxd.model.installer_variables import (
    NAMES_A_FILE,
    NAMES_FILES,
    CallersEnv,
    npm_installer_variables,
    python_installer_variables,
)
from boxd.model.raw import secret_references
from boxd.policy.paths import PathPolicy, opened_path, within
from boxd.policy.plan import InstallerEnv, Mount, Project


def installer_env(
    command: Command | None,
    env: Mapping[str, str],
    callers: CallersEnv,
    project: Project | None,
    cwd: str | None,
    mounts: Sequence[Mount],
    paths: PathPolicy,
) -> dict[Ecosystem, InstallerEnv]:
    """An ecosystem is left out if `env` has nothing for it, or if the command could install nothing from it."""
    if not callers.is_the_daemons_user:
        env = callers.without_paths() | dict(env)
    found: dict[Ecosystem, InstallerEnv] = {}
    for ecosystem, variables in _for_the_installers_of(command, project, env).items():
        files = {}
        for name, value in variables.items():
            for written in _paths_in(name, value):
                files[written] = _read(f"env.{name}", _on_the_host(written, cwd, mounts), mounts, paths)
        if ecosystem == "node":
            # npm fills in the variables that its files refer to, so those are settings too.
            referred_to = re.findall(r"\$\{(\w+)\??\}", "\n".join(files.values()))
            variables |= {name: env[name] for name in referred_to if name in env}
        found[ecosystem] = InstallerEnv(variables, files)
    return found


def users_variables(command: Command | None, callers: CallersEnv, project: Project | None) -> dict[str, str]:
    """The caller's variables that count as the daemon's own. Such a caller could read its user's files anyway."""
    if not callers.is_the_daemons_user:
        return {}
    picked = _for_the_installers_of(command, project, callers.variables)
    return {name: value for variables in picked.values() for name, value in variables.items()}


def _for_the_installers_of(
    command: Command | None, project: Project | None, env: Mapping[str, str]
) -> dict[Ecosystem, dict[str, str]]:
    if command is None or not (project or command.tool or command.packages):
        return {}
    picked: dict[Ecosystem, dict[str, str]] = {
        "python": python_installer_variables(env),
        "node": npm_installer_variables(env),
    }
    return {
        ecosystem: variables
        for ecosystem, variables in picked.items()
        if variables and command.ecosystem in (ecosystem, None)
    }


def _paths_in(name: str, value: str) -> list[str]:
    if secret_references(value):  # This plan is not one that runs, so it lacks the secrets.
        return []
    if name in NAMES_FILES:
        return [word for word in value.split() if "://" not in word]
    return [value] if name.upper() in NAMES_A_FILE else []


def _on_the_host(written: str, cwd: str | None, mounts: Sequence[Mount]) -> str:
    path = posixpath.normpath(posixpath.join(cwd or "", written))
    for mount in mounts:
        if within(path, mount.target):
            return mount.source.written + path.removeprefix(mount.target)
    return path


def _read(field: str, path: str, mounts: Sequence[Mount], paths: PathPolicy) -> str:
    if path == os.devnull:
        return ""
    if not path.startswith("/"):
        raise InvalidSpecError(
            f"{field}: it is a relative path, and nothing says where it starts.", "Write it in full."
        )
    try:
        checked = paths.check(path, field)
    except MountNotAllowedError as error:
        usual = "If these are the usual settings of the daemon's user, remove the variable: boxd reads those."
        error.advice = f"{error.advice} {usual}".strip()
        raise
    if any(mount.writable and within(checked.resolved, mount.source.resolved) for mount in mounts):
        raise MountNotAllowedError(
            f"{field}: the server can write {path}, and so could choose what its installer runs.",
            "Move the file out of the server's writable mounts.",
        )
    try:
        with open(os.open(checked.resolved, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if opened_path(file.fileno()) != checked.resolved or os.fstat(file.fileno()).st_ino != checked.inode:
                raise checked.changed()
            content = file.read(MEGABYTE + 1)
    except OSError as error:
        raise InvalidSpecError(
            f"{field}: cannot read {path}: {error.strerror}.", "Name a file that the daemon's user can read."
        ) from None
    if len(content) > MEGABYTE:
        raise InvalidSpecError(f"{field}: {path} is larger than 1 MB.", "Name the installer's settings file.")
    return content.decode("utf-8-sig", "replace")
