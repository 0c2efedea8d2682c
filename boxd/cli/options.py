"""Declares the options that describe a server, and turns their values into a spec.

`boxd add`, `boxd edit` and `boxd run` all take these. `boxd run` imports this module, so it must not import pydantic.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from boxd.errors import InvalidSpecError
from boxd.model.raw import escape, flatten_spec, merge_patch, read_json, split_mount

_NETWORK_SETTINGS = ("on", "off", "deny")
_STDIN = 0


@dataclass(frozen=True)
class Flag:
    """How an option is written, in terms that suit both parsers: Typer, and the lighter one of `boxd run`."""

    # As in the help: "--env -e K=V". A switch has no placeholder, and two forms: "--rw/--ro".
    usage: str
    help: str

    @property
    def names(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def placeholder(self) -> str | None:
        return next((word for word in self.usage.split() if not word.startswith("-")), None)


class OptionField(NamedTuple):
    """A field of ServerOptions, with its type and its option."""

    name: str
    annotation: Any
    flag: Flag


def flags() -> list[OptionField]:
    """Return each field of ServerOptions, in the order in which the help shows them."""
    return [OptionField(field.name, *get_args(field.type)) for field in fields(ServerOptions)]


@dataclass
class ServerOptions:
    """The values that a user gave for the options. One that was not given is None."""

    spec: Annotated[Path | None, Flag("--spec FILE", "Start from the JSON spec in this file; - is stdin.")]
    env: Annotated[list[str] | None, Flag("--env -e K=V", "A variable. K alone passes on your own value.")]
    cwd: Annotated[str | None, Flag("--cwd DIR", "The working directory.")]
    url: Annotated[str | None, Flag("--url URL", "A remote server, instead of a command.")]
    header: Annotated[list[str] | None, Flag("--header K:V", "A header for the remote server.")]
    oauth_client_id: Annotated[str | None, Flag("--oauth-client-id ID", "A client that is registered for its login.")]
    oauth_client_secret: Annotated[str | None, Flag("--oauth-client-secret SECRET", "Like '${secret:NAME}'.")]
    oauth_private_key: Annotated[str | None, Flag("--oauth-private-key PEM", "Instead of a secret. Likewise.")]
    oauth_scope: Annotated[list[str] | None, Flag("--oauth-scope SCOPE", "A scope to ask for. Repeat it for more.")]
    oauth_grant: Annotated[str | None, Flag("--oauth-grant GRANT", "client_credentials needs no person.")]
    oauth_issuer: Annotated[str | None, Flag("--oauth-issuer URL", "The client's authorization server.")]
    oauth_client_metadata_url: Annotated[
        str | None, Flag("--oauth-client-metadata-url URL", "A client ID metadata document.")
    ]
    oauth_redirect_uri: Annotated[str | None, Flag("--oauth-redirect-uri URL", "The one that the client has.")]
    host_path: Annotated[str | None, Flag("--host-path DIR", "The project. Inferred from the command.")]
    bundle: Annotated[str | None, Flag("--bundle SHA256", "A stored bundle, as the project.")]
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
    port: Annotated[list[int] | None, Flag("--port PORT", "Offer its port on this machine's loopback, for a login.")]
    image: Annotated[str | None, Flag("--image IMAGE", "An image with sh and the command's runtime.")]
    profile: Annotated[str | None, Flag("--profile NAME", "Where the defaults and ceilings come from.")]
    startup_timeout: Annotated[float | None, Flag("--startup-timeout SECONDS", "For install and start together.")]
    cpus: Annotated[float | None, Flag("--cpus N", "Each process's CPU limit.")]
    memory_mb: Annotated[int | None, Flag("--memory-mb N", "Each process's memory limit.")]
    pids_limit: Annotated[int | None, Flag("--pids-limit N", "Each process's limit on children and threads.")]
    disk_mb: Annotated[int | None, Flag("--disk-mb N", "The most that its kept HOME may hold.")]
    read_only_rootfs: Annotated[bool | None, Flag("--read-only-rootfs/--writable-rootfs", "The image's own files.")]
    session: Annotated[str | None, Flag("--session shared|private", "Whether it may have neighbours.")]
    session_group: Annotated[str | None, Flag("--session-group NAME", "Share only with this group.")]
    persist: Annotated[bool | None, Flag("--persist/--no-persist", "Keep HOME across restarts.")]
    constraint: Annotated[list[str] | None, Flag("--constraint SPEC", "Hold a dependency back, like 'mcp<2'.")]
    exclude_newer: Annotated[str | None, Flag("--exclude-newer DATE", "Ignore later releases.")]
    python: Annotated[str | None, Flag("--python VERSION", "Like 3.12. Inferred from the command and the project.")]
    node: Annotated[str | None, Flag("--node VERSION", "Like 22. Inferred from the package or the project.")]
    package: Annotated[list[str] | None, Flag("--package NAME", "A Debian package. Repeat it for more.")]
    browser: Annotated[bool | None, Flag("--browser/--no-browser", "Give it Chromium.")]
    build: Annotated[str | None, Flag("--build COMMAND", "Builds a copy of the project, after the install.")]
    setup: Annotated[str | None, Flag("--setup COMMAND", "Runs once after the install, for first-run downloads.")]
    disable_tool: Annotated[list[str] | None, Flag("--disable-tool TOOL", "Hide a tool. Repeat it for more.")]
    sharing: Annotated[str | None, Flag("--sharing per_client|shared", "Whether clients share one process.")]
    legacy_protocol: Annotated[
        bool | None, Flag("--legacy-protocol/--no-legacy-protocol", "Speak MCP from before 2026-07-28 to it.")
    ]
    warm: Annotated[int | None, Flag("--warm N", "Keep this many processes started ahead of clients.")]
    idle_timeout: Annotated[float | None, Flag("--idle-timeout SECONDS", "An unused shared process then stops.")]
    tool_timeout: Annotated[float | None, Flag("--tool-timeout SECONDS", "For a call through the catalog.")]
    trusted: Annotated[bool | None, Flag("--trusted/--untrusted", "Whether the catalog takes changed tools unasked.")]
    enable: Annotated[bool | None, Flag("--enable/--disable", "Whether clients may use it.")]

    def to_spec(self, command: list[str] | None) -> dict[str, Any]:
        """Return a spec with only the keys that were given, laid over the file of --spec.

        It always has `env` and `box`. Paths are made absolute, since the daemon has another working directory.
        """
        given = {
            "command": command[0] if command else None,
            "args": command[1:] if command else None,
            "env": dict(parse_variables(self.env or ())),
            "cwd": _absolute(self.cwd) if self.cwd else self.cwd,
            "url": self.url,
            "headers": dict(map(parse_header, self.header)) if self.header else None,
            "oauth": self._oauth(),
            "sharing": self.sharing,
            "legacy_protocol": self.legacy_protocol,
            "warm": self.warm,
            "idle_timeout_sec": self.idle_timeout,
            "tool_timeout_sec": self.tool_timeout,
            "trusted": self.trusted,
            "enabled": self.enable,
            "disabled_tools": self.disable_tool or None,
            "box": self._box(),
        }
        # In a merge patch, None removes a key. Here it must leave the file's value alone, so it is dropped first.
        without_nones = merge_patch({}, given)
        from_file = _read_spec_file(self.spec) if self.spec else {}
        spec = merge_patch(from_file, without_nones)
        assert isinstance(spec, dict)
        return spec

    def _oauth(self) -> dict[str, Any] | None:
        given = {
            "client_id": self.oauth_client_id,
            "client_secret": self.oauth_client_secret,
            "private_key": self.oauth_private_key,
            "scopes": " ".join(self.oauth_scope).split() if self.oauth_scope else None,
            "grant": self.oauth_grant,
            "issuer": self.oauth_issuer,
            "client_metadata_url": self.oauth_client_metadata_url,
            "redirect_uri": self.oauth_redirect_uri,
        }
        return given if any(value is not None for value in given.values()) else None

    def _box(self) -> dict[str, Any]:
        host_path_mode = None
        if self.rw is not None:
            host_path_mode = "rw" if self.rw else "ro"
        install_network = _parse_network("--install-network", self.install_network)
        if install_network == ["indexes"]:
            install_network = "indexes"

        return {
            "image": self.image,
            "profile": self.profile,
            "cpus": self.cpus,
            "memory_mb": self.memory_mb,
            "pids_limit": self.pids_limit,
            "disk_mb": self.disk_mb,
            "read_only_rootfs": self.read_only_rootfs,
            "session": self.session,
            "session_group": self.session_group,
            "persist": self.persist,
            "exclude_newer": self.exclude_newer,
            "host_path": _absolute(self.host_path) if self.host_path else self.host_path,
            "host_path_mode": host_path_mode,
            "mounts": _parse_mounts(self.mount) if self.mount else None,
            "network": _parse_network("--network", self.network),
            "install_network": install_network,
            "ports": self.port or None,
            "startup_timeout_sec": self.startup_timeout,
            "constraints": self.constraint or None,
            "python": self.python,
            "node": self.node,
            "packages": self.package or None,
            "browser": self.browser,
            "build": self.build,
            "setup": self.setup,
            "bundle": self.bundle,
        }


def parse_header(text: str) -> tuple[str, str]:
    """Split K:V or K=V into a header's name and its value."""
    found = re.fullmatch(r"([^:=]+)[:=](.*)", text, re.DOTALL)
    if not found:
        raise InvalidSpecError("--header: it has no value.", "Write it like 'Authorization: Bearer KEY'.")
    return found[1].strip(), found[2].strip()


def parse_variables(texts: Iterable[str]) -> list[tuple[str, str]]:
    """Split each K=V into a name and a value. K alone has exactly the value that it has in this process."""
    variables = []
    for number, text in enumerate(texts, 1):
        name, equals, value = text.partition("=")
        if not equals and name not in os.environ:
            raise InvalidSpecError(describe_unset_variable(name, number), "Write NAME=VALUE.")
        variables.append((name, value if equals else escape(os.environ[name])))
    return variables


def describe_unset_variable(name: str, number: int) -> str:
    """Say which --env has no value. Its word may be a key that was pasted alone, so only a usual name is repeated."""
    is_a_usual_name = re.fullmatch(r"[A-Z]{1,15}[0-9]?(_[A-Z0-9]{1,15})*", name)
    which = name if is_a_usual_name else f"number {number}"
    return f"--env {which}: a variable without a value must be set in this shell."


def _parse_network(option: str, values: list[str] | None) -> str | list[str] | None:
    """Return a setting or a list of hosts. Each value of the option may list several, with commas between them."""
    if not values:
        return None
    words = list(dict.fromkeys(word.strip() for word in ",".join(values).split(",")))
    # `deny` is the empty list, so a host can be added to a command line that has it.
    if len(words) > 1 and "deny" in words:
        words.remove("deny")

    settings = [word for word in words if word in _NETWORK_SETTINGS]
    if not settings:
        return words
    if len(words) > 1:
        raise InvalidSpecError(f"{option}: {settings[0]} cannot stand beside another value.", "Keep one or the other.")
    return settings[0]


def _parse_mounts(values: list[str]) -> list[str]:
    """Make the paths absolute. The last mount of a path wins, so that `--mount DIR:rw` can be added to a line."""
    mounts = [_absolute(value) for value in values]
    return list({split_mount(mount)[0]: mount for mount in mounts}.values())


def _absolute(text: str) -> str:
    """Make a path absolute. A `:ro` or `:rw` at its end stays."""
    path, mode = split_mount(text)
    path = os.path.abspath(os.path.expanduser(path))
    return f"{path}:{mode}" if mode else path


def _read_spec_file(path: Path) -> dict[str, Any]:
    try:
        with open(_STDIN if str(path) == "-" else path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise InvalidSpecError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None

    spec = flatten_spec(read_json(content, file=path))
    for key in ("box", "env"):
        if not isinstance(spec.get(key), dict | None):
            raise InvalidSpecError(f"{key}: must be an object.", f"Correct it in {path}.")
    return spec
