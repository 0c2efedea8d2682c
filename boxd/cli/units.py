"""The text of the systemd units and of their drop-ins, for this installation."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import boxd
from boxd.errors import BackendUnavailableError, InvalidRequestError
from boxd.policy.paths import within
from boxd.shipped import shipped

# What ProtectHome and PrivateTmp take from the system's service.
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_HEADER = "# `boxd service install` replaces this file."
_PROGRAM = re.compile(r"/opt/boxd/bin/boxd|%h/\.local/bin/boxd")


def unit(*, user: bool) -> str:
    text = (shipped("systemd") / ("boxd-user.service" if user else "boxd.service")).read_text("utf-8")
    return _PROGRAM.sub(lambda _: f"{_quoted(sys.executable)} -P -m boxd", text)


def is_ours(file: Path) -> bool:
    return file.read_bytes().startswith(_HEADER.encode())


def system_drop_in(engine: Path | None, env: Mapping[str, str]) -> str:
    """`engine` is the socket of the engine that the service is to use."""
    code = dict.fromkeys((sys.prefix, sys.base_prefix, str(Path(boxd.__file__).parents[1])))
    hidden = [path for path in code if any(within(path, place) and path != place for place in _HIDDEN)]
    lines = [*_environment(env), *(f"BindReadOnlyPaths={_quoted(path)}" for path in hidden)]
    if engine:
        lines += [f"SupplementaryGroups={_group_of(engine)}", "", "[Unit]", "Wants=docker.service"]
    return _drop_in(_HEADER, lines)


def user_drop_in(env: Mapping[str, str], variables: Path) -> str:
    # This setting takes no quotes.
    return _drop_in(_HEADER, [*_environment(env), f"EnvironmentFile=-{_quoted(str(variables))[1:-1]}"])


def roots_drop_in(roots: Sequence[str]) -> str:
    lines = [_bind_line(root) for root in roots if root != "/"]
    lines += ["ProtectSystem=full", "ProtectHome=no"] * ("/" in roots)
    lines += ["PrivateTmp=no"] * any(map(hidden_under, roots))
    return _drop_in(f"{_HEADER} So do `boxd allow` and a reload: it follows allowed_mount_roots.", lines)


def hidden_under(root: str) -> list[str]:
    return [place for place in _HIDDEN if within(place, root) and place != root and root != "/run"]


def variables_file(env: Mapping[str, str]) -> str:
    escaped = {name: re.sub(r'["\\$`]', r"\\\g<0>", value) for name, value in env.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items() if name.isidentifier())


def _bind_line(root: str) -> str:
    """A root that does not exist yet is no reason for the service to fail."""
    return f"{'' if os.path.exists(root) else '# Missing: '}BindPaths={_quoted('-' + root)}"


def _group_of(engine: Path) -> str:
    with contextlib.suppress(KeyError):
        if engine.stat().st_gid:
            return engine.group()
    raise BackendUnavailableError(
        f"{engine} has no group of its own, so a service that is not root cannot open it.",
        "Run `groupadd --system docker`, and restart Docker. Or pass --backend bubblewrap.",
    )


def _environment(env: Mapping[str, str]) -> list[str]:
    return [f"Environment={_quoted(f'{name}={value}')}" for name, value in env.items()]


def _drop_in(header: str, lines: Sequence[str]) -> str:
    return "\n".join([header, "", "[Service]", *lines, ""])


def _quoted(word: str) -> str:
    if not word.isprintable():
        raise InvalidRequestError(f"A systemd unit cannot hold {word!r}.", "Use a path with no control characters.")
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%") + '"'
