"""Picks the variables of a server's `env` that steer its installer, and reads the files that they name."""

import codecs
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
from boxd.policy.paths import HostPath, PathPolicy, is_within, opened_path
from boxd.policy.plan import InstallerEnv, Mount, Project

# ${NAME} or ${NAME?} in an .npmrc.
_NPM_REFERENCE = re.compile(r"\$\{(\w+)\??\}")


def installer_env(
    command: Command | None,
    env: Mapping[str, str],
    callers: CallersEnv,
    project: Project | None,
    cwd: str | None,
    mounts: Sequence[Mount],
    paths: PathPolicy,
) -> dict[Ecosystem, InstallerEnv]:
    """Return the settings for each ecosystem's installer. This blocks.

    An ecosystem is left out if `env` has nothing for it, or if the command could install nothing from it.
    """
    if not callers.is_the_daemons_user:
        env = callers.without_paths() | dict(env)
    file_options = command.file_options if command else ()
    for option in file_options:
        if option.name == "--config-file" and option.value:
            env = {**env, "UV_CONFIG_FILE": option.value}

    settings: dict[Ecosystem, InstallerEnv] = {}
    for ecosystem, variables in _variables_by_ecosystem(command, project, env).items():
        files = {}
        for name, value in variables.items():
            for written in _files_named_by(name, value):
                host_path = host_path_of(written, cwd, mounts)
                files[written] = _read_settings(f"env.{name}", host_path, mounts, paths)

        if ecosystem == "node":
            # npm fills in the variables that its files refer to, so those are settings too.
            referred_to = _NPM_REFERENCE.findall("\n".join(files.values()))
            variables |= {name: env[name] for name in referred_to if name in env}
        settings[ecosystem] = InstallerEnv(variables, files)

    for option in file_options:
        assert option.value
        text = _read_settings(f"args ({option.name})", host_path_of(option.value, cwd, mounts), mounts, paths)
        python = settings.get("python", InstallerEnv({}, {}))
        settings["python"] = InstallerEnv(python.variables, {**python.files, option.value: text})
    return settings


def users_variables(command: Command | None, callers: CallersEnv, project: Project | None) -> dict[str, str]:
    """Return the caller's installer variables that count as the daemon's own.

    Only those of the daemon's own user do, since that caller could read the files that they name anyway.
    """
    merged: dict[str, str] = {}
    if callers.is_the_daemons_user:
        for variables in _variables_by_ecosystem(command, project, callers.variables).values():
            merged |= variables
    return merged


def _variables_by_ecosystem(
    command: Command | None, project: Project | None, env: Mapping[str, str]
) -> dict[Ecosystem, dict[str, str]]:
    if command is None or not (project or command.tool or command.packages):
        return {}

    candidates: dict[Ecosystem, dict[str, str]] = {
        "python": python_installer_variables(env),
        "node": npm_installer_variables(env),
    }
    picked = {}
    for ecosystem, variables in candidates.items():
        # A command of no known ecosystem has the dependencies of both installed.
        if variables and command.ecosystem in (ecosystem, None):
            picked[ecosystem] = variables
    return picked


def _files_named_by(name: str, value: str) -> list[str]:
    # A reference is still there only in a plan that does not run, and so was made without its secrets.
    if secret_references(value):
        return []
    if name in NAMES_FILES:
        return [word for word in value.split() if "://" not in word]
    return [value] if name.upper() in NAMES_A_FILE else []


def host_path_of(written: str, cwd: str | None, mounts: Sequence[Mount]) -> str:
    """Return where the host has a file that the server would find at `written`."""
    path = posixpath.normpath(posixpath.join(cwd or "", written))
    for mount in mounts:
        if is_within(path, mount.target):
            return mount.source.written + path.removeprefix(mount.target)
    return path


def _read_settings(field: str, path: str, mounts: Sequence[Mount], paths: PathPolicy) -> str:
    if path == os.devnull:
        return ""

    return read_checked_file(field, _check_settings_path(field, path, mounts, paths))


def read_checked_file(field: str, checked: HostPath) -> str:
    """Return the text of a small file that the policy has accepted. An error names the spec's `field`."""
    path = checked.written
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
        raise InvalidSpecError(f"{field}: {path} is larger than 1 MB.", "Name a file of settings.")
    # PowerShell saves text as UTF-16.
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf_16 else "utf-8-sig", "replace")


def check_named_file(field: str, path: str, paths: PathPolicy) -> HostPath:
    """Return the file that an option or a variable names, if the policy admits it."""
    if not path.startswith("/"):
        raise InvalidSpecError(
            f"{field}: it is a relative path, and nothing says where it starts.", "Write it in full."
        )
    return paths.check(path, field)


def _check_settings_path(field: str, path: str, mounts: Sequence[Mount], paths: PathPolicy) -> HostPath:
    try:
        checked = check_named_file(field, path, paths)
    except MountNotAllowedError as error:
        usual = "If these are the usual settings of the daemon's user, do not name them: boxd reads those."
        error.advice = f"{error.advice} {usual}".strip()
        raise

    if any(mount.writable and is_within(checked.resolved, mount.source.resolved) for mount in mounts):
        raise MountNotAllowedError(
            f"{field}: the server can write {path}, and so could choose what its installer runs.",
            "Move the file out of the server's writable mounts.",
        )
    return checked
