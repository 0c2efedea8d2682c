"""Makes the text of the systemd units and of their drop-ins, for this installation of boxd."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import boxd
from boxd.backends.registry import ServiceChoice
from boxd.errors import InvalidRequestError
from boxd.policy.paths import is_within
from boxd.shipped import shipped

# What ProtectHome and PrivateTmp take from the system's service.
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_HEADER = "# `boxd service install` replaces this file."
# How the shipped units name boxd.
_PROGRAM = re.compile(r"/opt/boxd/bin/boxd|%h/\.local/bin/boxd")


def unit(*, user: bool) -> str:
    """Return the shipped unit for a user or for the system, changed to start this installation."""
    file_name = "boxd-user.service" if user else "boxd.service"
    text = (shipped("systemd") / file_name).read_text("utf-8")
    program = f"{_quoted(sys.executable)} -P -m boxd"
    return _PROGRAM.sub(lambda _: program, text)


def is_ours(file: Path) -> bool:
    """Return whether `boxd service install` wrote a unit, and so may replace it."""
    return file.read_bytes().startswith(_HEADER.encode())


def system_drop_in(backend: ServiceChoice, env: Mapping[str, str]) -> str:
    """Return the drop-in that lets the system's service read boxd's code, and use its backend."""
    lines = _environment(env)
    code_directories = dict.fromkeys((sys.prefix, sys.base_prefix, str(Path(boxd.__file__).parents[1])))
    for directory in code_directories:
        if any(is_within(directory, hidden) and directory != hidden for hidden in _HIDDEN):
            lines.append(f"BindReadOnlyPaths={_quoted(directory)}")
    lines += [f"SupplementaryGroups={group}" for group in backend.groups]
    if backend.wanted_units:
        lines += ["", "[Unit]", f"Wants={' '.join(backend.wanted_units)}"]
    return _drop_in(_HEADER, lines)


def user_drop_in(env: Mapping[str, str], variables: Path) -> str:
    """Return the drop-in that gives a user's service `env`, and the variables in a file."""
    # This setting takes no quotes. The minus means that the file may be missing.
    environment_file = f"EnvironmentFile=-{_escaped(str(variables))}"
    return _drop_in(_HEADER, [*_environment(env), environment_file])


def roots_drop_in(roots: Sequence[str]) -> str:
    """Return the drop-in that lifts the hardening of the system's service as far as its mount roots need."""
    lines = [_bind_line(root) for root in roots if root != "/"]
    if "/" in roots:
        lines += ["ProtectSystem=full", "ProtectHome=no"]
    if any(hidden_under(root) for root in roots):
        lines.append("PrivateTmp=no")
    return _drop_in(f"{_HEADER} So do `boxd allow` and a reload: it follows allowed_mount_roots.", lines)


def hidden_under(root: str) -> list[str]:
    """Return the directories below a mount root that the hardening hides from the system's service."""
    if root == "/run":  # No server is given anything there.
        return []
    return [hidden for hidden in _HIDDEN if is_within(hidden, root) and hidden != root]


def variables_file(env: Mapping[str, str]) -> str:
    """Return the text of an EnvironmentFile. A variable whose name systemd would not take is left out."""
    lines = []
    for name, value in env.items():
        if name.isidentifier():
            escaped = re.sub(r'["\\$`]', r"\\\g<0>", value)
            lines.append(f'{name}="{escaped}"\n')
    return "".join(lines)


def _bind_line(root: str) -> str:
    # A root that does not exist yet is no reason for the service to fail.
    line = f"BindPaths={_quoted('-' + root)}"
    return line if os.path.exists(root) else f"# Missing: {line}"


def _environment(env: Mapping[str, str]) -> list[str]:
    return [f"Environment={_quoted(f'{name}={value}')}" for name, value in env.items()]


def _drop_in(header: str, lines: Sequence[str]) -> str:
    return "\n".join([header, "", "[Service]", *lines, ""])


def _quoted(word: str) -> str:
    return f'"{_escaped(word)}"'


def _escaped(word: str) -> str:
    """Escape the quotes, backslashes and percent signs that systemd would read as syntax."""
    if not word.isprintable():
        raise InvalidRequestError(f"A systemd unit cannot hold {word!r}.", "Use a path with no control characters.")
    return re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%")
