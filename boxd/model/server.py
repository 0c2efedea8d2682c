"""The spec of a server, which says what to run and what sandbox to run it in.

The docstrings of the models and the order of their fields are published in the OpenAPI document.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from boxd.diagnostics import CorrectFields
from boxd.errors import InvalidSpecError
from boxd.model.base import AbsolutePath, FieldError, Model, Text, describe, wrong_fields
from boxd.model.bundle import BundleDigest
from boxd.model.hosts import INDEXES, MAX_HOSTS, parse_rule
from boxd.model.installer_variables import CallersEnv
from boxd.model.keys import HIDDEN, keys_in, keys_in_command, restored_args, shown_args, shown_command
from boxd.model.oauth import OAuthOptions
from boxd.model.origin import ServerOrigin
from boxd.model.raw import check_secret_references, flatten_spec, secret_references, split_mount
from boxd.model.remote import HeaderName, Url, header_value
from boxd.model.software import InstallCommand, NodeVersion, PackageNames, PythonVersion

# The only `box` options that a server with a url can have.
_REMOTE_BOX_OPTIONS = ("profile", "startup_timeout_sec")
_UNSET_IF_BLANK = {"host_path", "image", "profile", "session_group", "exclude_newer"}
_UNSET_IF_BLANK |= {"python", "node", "build", "setup", "bundle"}
NPM_CONSTRAINT = re.compile(r"(?P<name>(?:@[\w.-]+/)?[\w.-]+)@(?P<range>[\w.<>=^~*| +-]+)")
# What a spec gets if it leaves out `idle_timeout_sec` or `tool_timeout_sec`.
IDLE_TIMEOUT_SEC = 300
TOOL_TIMEOUT_SEC = 120
_MAX_PORTS = 16
_UNPRIVILEGED_PORTS = range(1024, 65536)


def scalar_as_text(value: Any) -> Any:
    """Turn a number or a boolean into its JSON text, since people write `"PORT": 8080`. Keep any other value."""
    return json.dumps(value) if isinstance(value, bool | int | float) else value


def _check_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name is ASCII letters, digits and '_', and does not start with a digit")
    return name


def _normalize_hosts(value: Any) -> Any:
    """Validate a host list, and return each entry once, in its usual spelling."""
    if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        raise ValueError("must be a list of hosts, like ['api.example.com']")
    if len(value) > MAX_HOSTS:
        raise ValueError(f"may list up to {MAX_HOSTS} hosts; a wildcard like '*.example.com' covers many")
    return list(dict.fromkeys(str(parse_rule(entry)) for entry in value))


def _normalize_network(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads a bare `on` or `off` as a boolean.
        return "on" if value else "off"
    if isinstance(value, list):
        return _normalize_hosts(value)
    if value not in ("on", "off", "deny"):
        raise ValueError("must be 'on', 'off', 'deny' or a list of hosts, like ['api.example.com']")
    return value


def _normalize_install_network(value: Any) -> Any:
    if isinstance(value, str) and value not in (INDEXES, "on", "off", "deny"):
        raise ValueError("must be 'indexes', 'on', 'off', 'deny' or a list of hosts, like ['packages.example.com']")
    return value if value == INDEXES else _normalize_network(value)


def _check_port(port: int) -> int:
    if port not in _UNPRIVILEGED_PORTS:
        raise ValueError("must be a port from 1024 to 65535")
    return port


def _check_image(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@-]{0,499}", name, re.ASCII) or ".." in name:
        raise ValueError(f"{name!r} is not an image name like 'python:3.11-slim'")
    return name


def _check_constraint(text: str) -> str:
    if NPM_CONSTRAINT.fullmatch(text):
        return text
    try:
        if not Requirement(text).url and text.isprintable():
            return text
    except InvalidRequirement:
        pass
    raise ValueError(f"{text!r} is not a version constraint like 'mcp<2' (Python) or 'zod@<4' (npm)")


def _check_date_or_time(text: str) -> str:
    try:
        if re.match(r"\d{4}-\d\d-\d\d($|[T ])", text) and datetime.fromisoformat(text):
            return text
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a date like '2026-07-01' or a time like '2026-07-01T12:00:00Z'")


# An argument, or the value of a variable or a header. It may refer to stored secrets.
Value = Annotated[Text, BeforeValidator(scalar_as_text), AfterValidator(check_secret_references)]
_Headers = Annotated[
    dict[HeaderName, Annotated[Value, AfterValidator(header_value)]], Field(max_length=100, fail_fast=True)
]
# An empty object is stored as None, so that writing it out is no edit.
_OAuth = Annotated[OAuthOptions, AfterValidator(lambda given: given if given.model_fields_set else None)]
VariableName = Annotated[str, AfterValidator(_check_variable_name)]
_Constraint = Annotated[str, Field(max_length=1000), AfterValidator(_check_constraint)]
Hosts = Annotated[list[str], BeforeValidator(_normalize_hosts)]
Network = Annotated[Literal["on", "off", "deny"] | list[str], BeforeValidator(_normalize_network)]
InstallNetwork = Annotated[
    Literal["indexes", "on", "off", "deny"] | list[str], BeforeValidator(_normalize_install_network)
]
Port = Annotated[int, AfterValidator(_check_port)]
Ports = Annotated[list[Port], Field(max_length=_MAX_PORTS), AfterValidator(lambda ports: sorted(set(ports)))]
Image = Annotated[str, AfterValidator(_check_image)]
Mode = Literal["ro", "rw"]
Seconds = Annotated[float, Field(gt=0, le=86400)]
Cpus = Annotated[float, Field(ge=0.01)]
Megabytes = Annotated[int, Field(ge=16)]
Pids = Annotated[int, Field(ge=16)]
ToolNames = Annotated[list[Text], Field(max_length=10_000, fail_fast=True)]


class MountSpec(Model):
    """A host path that the server sees live. Also written as "PATH", "PATH:ro" or "PATH:rw"."""

    source: AbsolutePath
    target: AbsolutePath | None = None
    mode: Mode = "ro"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        if not isinstance(data, str):
            return data
        source, mode = split_mount(data)
        return {"source": source, "mode": mode or "ro"}


class BoxOptions(Model):
    """The sandbox that a spec asks for. An option left out comes from the profile."""

    host_path: AbsolutePath | None = None
    host_path_mode: Mode | None = None
    mounts: Annotated[list[MountSpec], Field(max_length=64)] | None = None
    network: Network | None = None
    install_network: InstallNetwork | None = None
    ports: Ports | None = None
    startup_timeout_sec: Seconds | None = None
    image: Image | None = None
    cpus: Cpus | None = None
    memory_mb: Megabytes | None = None
    pids_limit: Pids | None = None
    disk_mb: Megabytes | None = None
    read_only_rootfs: bool | None = None
    profile: Text | None = None
    session: Literal["shared", "private"] | None = None
    session_group: Text | None = None
    persist: bool | None = None
    constraints: Annotated[list[_Constraint], Field(max_length=10_000, fail_fast=True)] | None = None
    exclude_newer: Annotated[str, AfterValidator(_check_date_or_time)] | None = None
    python: PythonVersion | None = None
    node: NodeVersion | None = None
    packages: PackageNames | None = None
    browser: bool | None = None
    build: InstallCommand | None = None
    setup: InstallCommand | None = None
    bundle: BundleDigest | None = None

    def install_commands(self) -> dict[str, str | list[str]]:
        """Return those of `build` and `setup` that are set. An install gets no secret, so people write keys there."""
        commands = {"build": self.build, "setup": self.setup}
        return {key: command for key, command in commands.items() if command}

    def shown_commands(self) -> dict[str, str | list[str]]:
        """Return `install_commands` with HIDDEN in the place of each key."""
        return {key: shown_command(command) for key, command in self.install_commands().items()}

    def written_keys(self) -> list[str]:
        """Return the keys that `shown_commands` hides."""
        return [key for command in self.install_commands().values() for key in keys_in_command(command)]

    @field_validator(*_UNSET_IF_BLANK, mode="before")
    @classmethod
    def _blank_is_unset(cls, value: Any) -> Any:
        return None if value == "" else value


class ServerSpec(Model):
    """What to run, as for any stdio MCP server, and the sandbox to run it in. Or the `url` of a remote server."""

    command: Text | None = None
    args: Annotated[list[Value], Field(max_length=1000, fail_fast=True)] = []
    env: Annotated[dict[VariableName, Value], Field(max_length=1000, fail_fast=True)] = {}
    cwd: Text | None = None
    url: Annotated[Url, AfterValidator(check_secret_references)] | None = None
    headers: _Headers | None = None
    oauth: _OAuth | None = None
    sharing: Literal["per_client", "shared"] = "per_client"
    # False is stored as None, so that writing it out is no edit.
    legacy_protocol: Annotated[bool | None, AfterValidator(lambda is_on: is_on or None)] = None
    warm: Annotated[int, Field(ge=0, le=64)] = 0
    idle_timeout_sec: Seconds | None = None
    trusted: bool = False
    enabled: bool = True
    enabled_tools: ToolNames | None = None
    disabled_tools: ToolNames | None = None
    tool_timeout_sec: Seconds | None = None
    box: BoxOptions = BoxOptions()
    origin: ServerOrigin | None = None
    # This is a private attribute and not a field, so that a written spec cannot set it and it is never stored.
    _callers_env: CallersEnv = PrivateAttr(default_factory=CallersEnv)

    @property
    def callers_env(self) -> CallersEnv:
        """The installers' variables of whoever asked to run this spec."""
        return self._callers_env

    def called_with(self, callers_env: CallersEnv) -> "ServerSpec":
        """Return a copy of the spec that carries the installers' variables of its caller."""
        spec = self.model_copy()
        spec._callers_env = callers_env
        return spec

    @model_validator(mode="after")
    def _check_local_or_remote(self) -> "ServerSpec":
        if self.url:
            local_keys = self._keys_only_for_local_servers()
            if local_keys:
                raise FieldError(
                    local_keys[0], "a server with a url runs elsewhere, so it takes none; keep one of the two"
                )
        elif self.headers:
            raise FieldError("headers", "they are for a server with a url; a local one takes env")
        elif self.oauth:
            raise FieldError("oauth", "it is for a server with a url")
        elif not self.command and not self.box.image:
            raise ValueError("command: required, unless there is a url, or a box.image whose entry point is the server")
        return self

    def _keys_only_for_local_servers(self) -> list[str]:
        keys = [key for key in ("command", "args", "env", "cwd", "warm") if getattr(self, key)]
        for key, value in self.box:
            if value is not None and key not in _REMOTE_BOX_OPTIONS:
                keys.append(f"box.{key}")
        return keys

    @classmethod
    def _advice_for_unknown_key(cls, key: str, known: list[str]) -> str:
        if key in BoxOptions.model_fields:
            return "it belongs inside 'box'"
        if key in ("mcpServers", "servers"):
            return "a spec describes one server, so give just its own object"
        return super()._advice_for_unknown_key(key, known)

    def tool_filter(self) -> Callable[[str], bool] | None:
        """Return a function that tells whether clients may have a tool, or None if they may have every tool."""
        if self.enabled_tools is None and not self.disabled_tools:
            return None

        enabled = None if self.enabled_tools is None else set(self.enabled_tools)
        disabled = set(self.disabled_tools or ())
        disabled_catalog_names = [name for name in disabled if name.startswith("mcp__")]

        def allows(tool: str) -> bool:
            if tool in disabled or any(_may_stand_for(name, tool) for name in disabled_catalog_names):
                return False
            return enabled is None or tool in enabled

        return allows

    def secret_names(self) -> set[str]:
        """Return the names of the stored secrets that the spec refers to."""
        headers = self.headers or {}
        names: set[str] = set()
        for text in (*self.args, *self.env.values(), self.url or "", *headers.values(), *self.oauth_keys().values()):
            names.update(name for name in secret_references(text) if name)
        return names

    def oauth_keys(self) -> dict[str, str]:
        """Return the keys under `oauth`, by their fields."""
        return self.oauth.key_values() if self.oauth else {}

    def differences(self, other: "ServerSpec") -> list[str]:
        """Return the keys whose values differ in the other spec. A `box` option is named like `box.cpus`."""
        keys = [key for key, value in vars(self).items() if key != "box" and value != getattr(other, key)]
        box_keys = [f"box.{key}" for key, value in vars(self.box).items() if value != getattr(other.box, key)]
        return keys + box_keys

    def stored(self) -> dict[str, Any]:
        """Return the spec as JSON for the store, with its keys and passwords in the clear."""
        return self.model_dump(mode="json", exclude_none=True)

    def shown(self) -> dict[str, Any]:
        """Return the spec as JSON for a reply, with HIDDEN in the place of everything that may be a key."""
        shown = self.stored()
        shown["args"] = shown_args(self.args)
        shown["box"] |= self.box.shown_commands()
        for field in ("env", "headers"):
            if field in shown:
                shown[field] = dict.fromkeys(shown[field], HIDDEN)
        if self.oauth:
            shown["oauth"] |= dict.fromkeys(self.oauth_keys(), HIDDEN)
        # A command may be a whole line, so it can hold a key just as a URL can.
        for field in ("command", "url"):
            if field in shown:
                shown[field] = shown_args([shown[field]])[0]
        return shown

    def written_keys(self) -> list[str]:
        """Return the keys that are written into the command line or the URL."""
        return keys_in([self.command or "", self.url or "", *self.args])


def _may_stand_for(catalog_name: str, tool: str) -> bool:
    """Tell whether `catalog_name` may be the name that the catalog gives to `tool`.

    People switch a tool off by the name that their model calls it, and that must not leave the tool on. The catalog's
    name is `mcp__SERVER__TOOL`. If that is too long or is taken, it is the start of that name and a hash.
    """
    plain = re.sub("[^A-Za-z0-9]", "_", tool)
    if catalog_name.endswith(f"__{plain}"):
        return True
    shortened = re.fullmatch(r"mcp__.+?__(?P<start>.+)_[0-9a-f]{8}", catalog_name)
    return bool(shortened and plain.startswith(shortened["start"]))


def parse_spec(data: object, previous: ServerSpec | None = None) -> ServerSpec:
    """Validate a spec in any accepted shape. A value that is written as HIDDEN is taken from `previous`."""
    fields = _fill_in_hosts(flatten_spec(data), previous)
    try:
        spec = ServerSpec.model_validate(fields)
    except ValidationError as error:
        correction = CorrectFields(wrong_fields(error))
        raise InvalidSpecError(describe(error), "Nothing was changed.", fixes=[correction]) from None
    return _restore_hidden(spec, previous)


def _fill_in_hosts(fields: dict[str, Any], previous: ServerSpec | None) -> dict[str, Any]:
    """Replace each {NAME} in the entries of `box.network` with the value of that variable of `env`.

    When boxd reports a refused host, it writes {NAME} for a part that is a value of `env`, since that may be a secret.
    People then copy the host into their spec in that form.
    """
    box = fields.get("box")
    env = fields.get("env")
    if not (isinstance(box, dict) and isinstance(box.get("network"), list) and isinstance(env, dict)):
        return fields

    def variable_value(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        value = env.get(name)
        if previous and value == HIDDEN:
            return str(previous.env.get(name))
        return str(value or placeholder[0])

    def fill_in(entry: Any) -> Any:
        try:
            return str(parse_rule(re.sub(r"\{(\w+)\}", variable_value, entry)))
        except (ValueError, TypeError):
            return entry  # Validation will refuse it, and must quote it without the variable's value.

    # One entry more than the limit is enough for validation to refuse the list.
    network = [fill_in(entry) for entry in box["network"][: MAX_HOSTS + 1]]
    return fields | {"box": box | {"network": network}}


def _restore_hidden(spec: ServerSpec, previous: ServerSpec | None) -> ServerSpec:
    """Return the spec with the value from `previous` wherever it has HIDDEN."""
    stored = dict(previous) if previous else {}
    restored: dict[str, Any] = {
        "env": restore_hidden_values("env", spec.env, stored.get("env", {})),
        "headers": restore_hidden_values("headers", spec.headers or {}, stored.get("headers") or {}) or None,
        "args": _restore_hidden_words("args", spec.args, stored.get("args", [])),
    }
    for field in ("command", "url"):
        given = getattr(spec, field)
        if given:
            restored[field] = _restore_hidden_words(field, [given], [stored.get(field) or ""])[0]
    if spec.oauth:
        keys = restore_hidden_values("oauth", spec.oauth_keys(), previous.oauth_keys() if previous else {})
        restored["oauth"] = spec.oauth.model_copy(update=keys)
    restored["box"] = _restore_hidden_commands(spec.box, previous.box if previous else BoxOptions())
    return spec.model_copy(update=restored)


def _restore_hidden_commands(box: BoxOptions, previous: BoxOptions) -> BoxOptions:
    restored = {}
    for key, command in box.install_commands().items():
        if HIDDEN not in (command if isinstance(command, str) else " ".join(command)):
            continue
        if command != previous.shown_commands().get(key):
            raise InvalidSpecError(
                f"box.{key}: {HIDDEN!r} keeps a stored key only in a command that is otherwise as it was shown.",
                "Give the real value.",
            )
        restored[key] = getattr(previous, key)
    return box.model_copy(update=restored) if restored else box


def _restore_hidden_words(field: str, given: list[str], stored: list[str]) -> list[str]:
    try:
        return restored_args(given, stored)
    except ValueError as error:
        raise InvalidSpecError(f"{field}: {error}.", "Give the real value.") from None


def restore_hidden_values(field: str, given: dict[str, str], stored: dict[str, str]) -> dict[str, str]:
    """Return `given` with the stored value in the place of each HIDDEN. `field` names the table in errors."""
    restored = {}
    for name, value in given.items():
        if value != HIDDEN:
            restored[name] = value
        elif name in stored:
            restored[name] = stored[name]
        else:
            raise InvalidSpecError(
                f"{field}.{name}: {HIDDEN!r} keeps a stored value, and there is none.", "Give the real value."
            )
    return restored
