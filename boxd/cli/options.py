"""The options that describe a server, which are the same on every command that takes them."""

import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, get_args

from boxd.errors import InvalidSpecError
from boxd.model.raw import escape, flatten_spec, merge_patch, read_json, split_mount

_SAME_IN_BOX = (
    *("image", "profile", "cpus", "memory_mb", "pids_limit", "read_only_rootfs"),
    *("session", "session_group", "persist", "exclude_newer"),
)


@dataclass(frozen=True)
class Flag:
    """An option, in terms that suit both parsers: Typer, and the lighter one of `boxd run`."""

    # As in the help: "--env -e K=V". A switch has no placeholder, and two forms: "--rw/--ro".
    usage: str
    help: str

    @property
    def names(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def placeholder(self) -> str | None:
        return next((word for word in self.usage.split() if not word.startswith("-")), None)


def flags() -> list[tuple[str, Any, Flag]]:
    """Each field of ServerOptions, with its type and its option."""
    return [(field.name, get_args(field.type)[0], get_args(field.type)[1]) for field in fields(ServerOptions)]


@dataclass
class ServerOptions:
    spec: Annotated[Path | None, Flag("--spec FILE", "Start from the JSON spec in this file; - is stdin.")]
    env: Annotated[list[str] | None, Flag("--env -e K=V", "A variable. K alone passes on your own value.")]
    cwd: Annotated[str | None, Flag("--cwd DIR", "The working directory.")]
    url: Annotated[str | None, Flag("--url URL", "A remote server, instead of a command.")]
    header: Annotated[list[str] | None, Flag("--header K:V", "A header for the remote server.")]
    host_path: Annotated[str | None, Flag("--host-path DIR", "The project. Inferred from the command.")]
    rw: Annotated[bool | None, Flag("--rw/--ro", "Give the project itself, or a read-only copy.")]
    mount: Annotated[list[str] | None, Flag("--mount PATH[:rw]", "A data path. Repeat it for more.")]
    network: Annotated[
        list[str] | None, Flag("--network on|off|deny|HOST", "What it may reach. Repeat it for more hosts.")
    ]
    install_network: Annotated[
        list[str] | None,
        Flag(
            "--install-network indexes|on|off|deny|HOST", "The same, for the installer. Hosts can be added to indexes."
        ),
    ]
    image: Annotated[str | None, Flag("--image IMAGE", "An image with sh and the command's runtime.")]
    profile: Annotated[str | None, Flag("--profile NAME", "Where the defaults and ceilings come from.")]
    startup_timeout: Annotated[float | None, Flag("--startup-timeout SECONDS", "For install and start together.")]
    cpus: Annotated[float | None, Flag("--cpus N", "The session's CPU limit.")]
    memory_mb: Annotated[int | None, Flag("--memory-mb N", "The session's memory limit.")]
    pids_limit: Annotated[int | None, Flag("--pids-limit N", "The session's limit on processes and threads.")]
    read_only_rootfs: Annotated[bool | None, Flag("--read-only-rootfs/--writable-rootfs", "The image's own files.")]
    session: Annotated[str | None, Flag("--session shared|private", "Whether it may have neighbours.")]
    session_group: Annotated[str | None, Flag("--session-group NAME", "Share only with this group.")]
    persist: Annotated[bool | None, Flag("--persist/--no-persist", "Keep HOME across restarts.")]
    constraint: Annotated[list[str] | None, Flag("--constraint SPEC", "Hold a dependency back, like 'mcp<2'.")]
    exclude_newer: Annotated[str | None, Flag("--exclude-newer DATE", "Ignore later releases.")]
    disable_tool: Annotated[list[str] | None, Flag("--disable-tool TOOL", "Hide a tool. Repeat it for more.")]
    sharing: Annotated[str | None, Flag("--sharing per_client|shared", "Whether clients share one process.")]
    warm: Annotated[int | None, Flag("--warm N", "Keep this many processes started ahead of clients.")]
    idle_timeout: Annotated[float | None, Flag("--idle-timeout SECONDS", "An unused shared process then stops.")]
    tool_timeout: Annotated[float | None, Flag("--tool-timeout SECONDS", "For a call through the catalog.")]
    trusted: Annotated[bool | None, Flag("--trusted/--untrusted", "Whether the catalog takes changed tools unasked.")]
    enable: Annotated[bool | None, Flag("--enable/--disable", "Whether clients may use it.")]

    def changes(self, command: list[str] | None) -> dict[str, Any]:
        """The spec's keys that were given, with paths made absolute, since the daemon has another directory."""
        box = {
            "host_path": self.host_path and _absolute(self.host_path),
            "host_path_mode": None if self.rw is None else "rw" if self.rw else "ro",
            "mounts": [_absolute(mount) for mount in self.mount] if self.mount else None,
            "network": _network("--network", self.network),
            "install_network": _install_network(self.install_network),
            "startup_timeout_sec": self.startup_timeout,
            "constraints": self.constraint or None,
        }
        given = {
            "command": command[0] if command else None,
            "args": command[1:] if command else None,
            "env": dict(map(_variable, self.env or ())),
            "cwd": self.cwd and _absolute(self.cwd),
            "url": self.url,
            "headers": dict(map(header, self.header)) if self.header else None,
            "sharing": self.sharing,
            "warm": self.warm,
            "idle_timeout_sec": self.idle_timeout,
            "tool_timeout_sec": self.tool_timeout,
            "trusted": self.trusted,
            "enabled": self.enable,
            "disabled_tools": self.disable_tool or None,
            "box": {key: getattr(self, key) for key in _SAME_IN_BOX} | box,
        }
        from_file = flatten_spec(_read_json(self.spec)) if self.spec else {}
        for key in ("box", "env"):
            if not isinstance(from_file.get(key), dict | None):
                raise InvalidSpecError(f"{key}: must be an object.", f"Correct it in {self.spec}.")
        spec = merge_patch(from_file, merge_patch({}, given))
        assert isinstance(spec, dict)
        return spec


def _absolute(path: str) -> str:
    path, mode = split_mount(path)
    return os.path.abspath(os.path.expanduser(path)) + (mode and f":{mode}")


def _network(option: str, given: list[str] | None) -> str | list[str] | None:
    """`deny` is the empty list, so a host can be added to a command line that has it."""
    words = list(dict.fromkeys(word.strip() for value in given or () for word in value.split(",")))
    words = [word for word in words if word != "deny"] or words
    settings = [word for word in words if word in ("on", "off", "deny")]
    if settings and len(words) > 1:
        raise InvalidSpecError(f"{option}: {settings[0]} cannot stand beside another value.", "Keep one or the other.")
    return settings[0] if settings else words or None


def _install_network(given: list[str] | None) -> str | list[str] | None:
    network = _network("--install-network", given)
    return "indexes" if network == ["indexes"] else network


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise InvalidSpecError("--env: a variable without a value must be set in this shell.", "Write NAME=VALUE.")
    return name, value if equals else escape(os.environ[name])


def header(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([^:=]+)[:=](.*)", text, re.DOTALL)):
        raise InvalidSpecError("--header: it has no value.", "Write it like 'Authorization: Bearer KEY'.")
    return found[1].strip(), found[2].strip()


def _read_json(path: Path) -> object:
    try:
        with open(0 if str(path) == "-" else path, "rb") as file:
            return read_json(file.read())
    except OSError as error:
        raise InvalidSpecError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
