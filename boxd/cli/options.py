"""The options that describe a server, which are the same on every command that takes them."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from boxd.errors import InvalidSpecError
from boxd.spec.raw import escape, merge_patch, read_json, unwrap

_SAME_IN_BOX = (
    *("network", "install_network", "image", "profile", "cpus", "memory_mb", "pids_limit", "read_only_rootfs"),
    *("session", "session_group", "persist", "exclude_newer"),
)
Command = Annotated[list[str] | None, Argument(metavar="[-- COMMAND [ARGS]...]", help="What starts the server.")]


@dataclass
class ServerOptions:
    spec: Annotated[
        Path | None, Option(metavar="FILE", help="Start from the JSON spec in this file; - is stdin.", allow_dash=True)
    ] = None
    env: Annotated[
        list[str] | None, Option("--env", "-e", metavar="K=V", help="A variable. K alone passes on your own value.")
    ] = None
    cwd: Annotated[str | None, Option(metavar="DIR", help="The working directory.")] = None
    host_path: Annotated[str | None, Option(metavar="DIR", help="The project. Inferred from the command.")] = None
    rw: Annotated[bool | None, Option("--rw/--ro", help="Give the project itself, or a read-only copy.")] = None
    mount: Annotated[list[str] | None, Option(metavar="PATH[:rw]", help="A data path. Repeat it for more.")] = None
    network: Annotated[str | None, Option(metavar="on|off", help="The server's network.")] = None
    install_network: Annotated[str | None, Option(metavar="on|off", help="The installer's network.")] = None
    image: Annotated[str | None, Option(help="An image with sh and the command's runtime.")] = None
    profile: Annotated[str | None, Option(help="Where the defaults and ceilings come from.")] = None
    startup_timeout: Annotated[float | None, Option(metavar="SECONDS", help="For install and start together.")] = None
    cpus: Annotated[float | None, Option(help="The session's CPU limit.")] = None
    memory_mb: Annotated[int | None, Option(help="The session's memory limit.")] = None
    pids_limit: Annotated[int | None, Option(help="The session's limit on processes and threads.")] = None
    read_only_rootfs: Annotated[bool | None, Option("--read-only-rootfs/--writable-rootfs", help="The image.")] = None
    session: Annotated[str | None, Option(metavar="shared|private", help="Whether it may have neighbours.")] = None
    session_group: Annotated[str | None, Option(metavar="NAME", help="Share only with this group.")] = None
    persist: Annotated[bool | None, Option("--persist/--no-persist", help="Keep HOME across restarts.")] = None
    constraint: Annotated[list[str] | None, Option(help="Hold a dependency back, like 'mcp<2'.")] = None
    exclude_newer: Annotated[str | None, Option(metavar="DATE", help="Ignore later releases.")] = None
    disable_tool: Annotated[list[str] | None, Option(metavar="TOOL", help="Hide a tool. Repeat it for more.")] = None
    enable: Annotated[bool | None, Option("--enable/--disable", help="Whether clients may use it.")] = None

    def changes(self, command: list[str] | None) -> dict[str, Any]:
        """The spec's keys that were given, with paths made absolute, since the daemon has another directory."""
        box = {
            "host_path": self.host_path and _absolute(self.host_path),
            "host_path_mode": None if self.rw is None else "rw" if self.rw else "ro",
            "mounts": [_absolute(mount) for mount in self.mount] if self.mount else None,
            "startup_timeout_sec": self.startup_timeout,
            "constraints": self.constraint or None,
        }
        given = {
            "command": command[0] if command else None,
            "args": command[1:] if command else None,
            "env": dict(map(_variable, self.env or ())),
            "cwd": self.cwd and _absolute(self.cwd),
            "enabled": self.enable,
            "disabled_tools": self.disable_tool or None,
            "box": {key: getattr(self, key) for key in _SAME_IN_BOX} | box,
        }
        from_file = unwrap(_read_json(self.spec)) if self.spec else {}
        for key in ("box", "env"):
            if not isinstance(from_file.get(key), dict | None):
                raise InvalidSpecError(f"{key}: must be an object.", f"Correct it in {self.spec}.")
        spec = merge_patch(from_file, merge_patch({}, given))
        assert isinstance(spec, dict)
        return spec


def with_server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads a command's `options: ServerOptions` into the flags that Typer reads from its signature."""
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    spread = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=field.type)
        for field in fields(ServerOptions)
    ]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        command(options=ServerOptions(**{flag.name: given.pop(flag.name) for flag in spread}), **given)

    wrapper.__signature__ = inspect.Signature(own + spread)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + spread}
    return wrapper


def _absolute(path: str) -> str:
    path, mode = (path[:-3], path[-3:]) if path.endswith((":ro", ":rw")) else (path, "")
    return os.path.abspath(os.path.expanduser(path)) + mode


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise InvalidSpecError("--env: a variable without a value must be set in this shell.", "Write NAME=VALUE.")
    return name, value if equals else escape(os.environ[name])


def _read_json(path: Path) -> object:
    try:
        with open(0 if str(path) == "-" else path, "rb") as file:
            return read_json(file.read())
    except OSError as error:
        raise InvalidSpecError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
