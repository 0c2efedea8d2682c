"""Reads the files of variables that a command names with uv's `--env-file`."""

import io
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence

from dotenv import dotenv_values

from boxd.commandline.command import Command
from boxd.errors import InvalidSpecError, MountNotAllowedError
from boxd.policy.installer_env import check_named_file, host_path_of, read_checked_file
from boxd.policy.paths import HostPath, PathPolicy, is_within
from boxd.policy.plan import Mount

_FIELD = "args (--env-file)"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_REFERENCE = re.compile(r"\$\{(\w+)\}")
# References can multiply the length of the values, line after line. The kernel passes on no longer variable anyway.
_MAX_TOTAL_CHARS = 128 * 1024
# The parser's time grows with the square of such a run, and a server may be able to write the file.
_MANY_SPACES = re.compile(r"[^\S\r\n]{200}")


def check_env_files(
    command: Command | None, cwd: str | None, mounts: Sequence[Mount], paths: PathPolicy
) -> tuple[HostPath, ...]:
    """Return the files of variables that a command names. Raise if the server may not have one. This blocks."""
    files = []
    for written in command.env_files if command else ():
        path = host_path_of(written, cwd, mounts)
        checked = check_named_file(_FIELD, path, paths)
        # A server that can write could make such a link lead to the keys of another.
        if any(mount.writable for mount in mounts) and checked.resolved != _without_links(checked.written, mounts):
            raise MountNotAllowedError(
                f"{_FIELD}: {path} is reached through a link, and the server has a writable mount.",
                "Name the file by its real path.",
            )
        files.append(checked)
    return tuple(files)


def read_env_files(
    command: Command | None, env: Mapping[str, str], cwd: str | None, mounts: Sequence[Mount], paths: PathPolicy
) -> dict[str, str]:
    """Return the variables in the command's files. A later file wins over an earlier one. This blocks.

    A ${NAME} is filled in from the server's `env` and from earlier lines, and never from the daemon's variables.
    """
    variables: dict[str, str] = {}
    known = ChainMap(dict(env), variables)
    total_chars = 0
    for file in check_env_files(command, cwd, mounts, paths):
        for name, value in _parse(file).items():
            total_chars += len(name) + len(value) + sum(len(known.get(each, "")) for each in _REFERENCE.findall(value))
            if total_chars > _MAX_TOTAL_CHARS:
                raise _invalid(file, "makes the variables longer than 128 KB")
            variables[name] = _REFERENCE.sub(lambda found: known.get(found[1], found[0]), value)
    return variables


def _parse(file: HostPath) -> dict[str, str]:
    text = read_checked_file(_FIELD, file)
    if len(text) > _MAX_TOTAL_CHARS:
        raise _invalid(file, "is larger than 128 KB")
    if _MANY_SPACES.search(text):
        raise _invalid(file, "has 200 spaces in a row")

    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    if "\0" in text or not all(_NAME.fullmatch(name) for name in values):
        raise _invalid(file, "is not a file of NAME=VALUE lines in UTF-8")
    return {name: value for name, value in values.items() if value is not None}


def _without_links(path: str, mounts: Sequence[Mount]) -> str:
    """Return where a path leads if it has no link but those in a mount's own path, which the policy has accepted."""
    for mount in mounts:
        if is_within(path, mount.source.written):
            return mount.source.resolved + path.removeprefix(mount.source.written)
    return path


def _invalid(file: HostPath, problem: str) -> InvalidSpecError:
    return InvalidSpecError(f"{_FIELD}: {file.written} {problem}.", "Correct that file.")
