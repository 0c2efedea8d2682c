"""Reads the files of variables that a command names with uv's `--env-file`."""

import io
import re
from collections.abc import Mapping, Sequence

from dotenv import dotenv_values

from boxd.commandline.command import Command
from boxd.errors import InvalidSpecError, MountNotAllowedError
from boxd.policy.installer_env import check_named_file, host_path_of, read_checked_file
from boxd.policy.paths import PathPolicy, is_within
from boxd.policy.plan import Mount

_FIELD = "args (--env-file)"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_REFERENCE = re.compile(r"\$\{(\w+)\}")
# References can multiply a value's length, line after line. The kernel passes on no longer variable anyway.
_MAX_VALUE_CHARS = 128 * 1024


def read_env_files(
    command: Command | None, env: Mapping[str, str], cwd: str | None, mounts: Sequence[Mount], paths: PathPolicy
) -> dict[str, str]:
    """Return the variables in the command's files. A later file wins over an earlier one. This blocks.

    A ${NAME} is filled in from the server's `env` and from earlier lines, and never from the daemon's variables.
    """
    variables: dict[str, str] = {}
    for written in command.env_files if command else ():
        path = host_path_of(written, cwd, mounts)
        for name, value in _parse(path, mounts, paths).items():
            variables[name] = _fill_in(value, variables | dict(env), path)
    return variables


def _parse(path: str, mounts: Sequence[Mount], paths: PathPolicy) -> dict[str, str]:
    checked = check_named_file(_FIELD, path, paths)
    # A server that can write could make such a link lead to the keys of another.
    if any(mount.writable for mount in mounts) and checked.resolved != _without_links(checked.written, mounts):
        raise MountNotAllowedError(
            f"{_FIELD}: {path} is reached through a link, and the server has a writable mount.",
            "Name the file by its real path.",
        )

    text = read_checked_file(_FIELD, checked)
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    if "\0" in text or not all(_NAME.fullmatch(name) for name in values):
        raise InvalidSpecError(f"{_FIELD}: {path} is not a file of NAME=VALUE lines in UTF-8.", "Correct that file.")
    return {name: value for name, value in values.items() if value is not None}


def _without_links(path: str, mounts: Sequence[Mount]) -> str:
    """Return where a path leads if it has no link but those in a mount's own path, which the policy has accepted."""
    for mount in mounts:
        if is_within(path, mount.source.written):
            return mount.source.resolved + path.removeprefix(mount.source.written)
    return path


def _fill_in(value: str, known: Mapping[str, str], path: str) -> str:
    added_chars = sum(len(known.get(name, "")) for name in _REFERENCE.findall(value))
    if len(value) + added_chars > _MAX_VALUE_CHARS:
        raise InvalidSpecError(f"{_FIELD}: a value in {path} is longer than 128 KB.", "Correct that file.")
    return _REFERENCE.sub(lambda found: known.get(found[1], found[0]), value)
