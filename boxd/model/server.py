"""The server spec: what to run, and its `box` options."""

import contextlib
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

from boxd.errors import InvalidSpecError
from boxd.model.base import AbsolutePath, Model, Text, describe
from boxd.model.hosts import INDEXES, MAX_HOSTS, parse_rule
from boxd.model.installer_variables import CallersEnv
from boxd.model.keys import HIDDEN, keys_in, restored_args, shown_args
from boxd.model.raw import secret_references, split_mount, unwrap
from boxd.model.remote import HeaderName, Url, header_value

_REMOTE_BOX = ("profile", "startup_timeout_sec")
NPM_CONSTRAINT = re.compile(r"(?P<name>(?:@[\w.-]+/)?[\w.-]+)@(?P<range>[\w.<>=^~*| +-]+)")
IDLE_TIMEOUT_SEC = 300
TOOL_TIMEOUT_SEC = 120
SPEC_HINT = "Correct that field. Nothing was changed."


def scalar_as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool | int | float) else value


def _whole_references(text: str) -> str:
    if None in secret_references(text):
        raise ValueError(
            "write a secret as ${secret:NAME}, with ASCII letters, digits and '._-' in NAME; or $${ for a literal ${"
        )
    return text


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name is ASCII letters, digits and '_', and does not start with a digit")
    return name


def _hosts(value: Any) -> Any:
    """Each entry once, in its usual spelling."""
    if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        raise ValueError("must be a list of hosts, like ['api.example.com']")
    if len(value) > MAX_HOSTS:
        raise ValueError(f"may list up to {MAX_HOSTS} hosts; a wildcard like '*.example.com' covers many")
    return list(dict.fromkeys(str(parse_rule(entry)) for entry in value))


def _network(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads a bare `on` or `off` as a boolean.
        return "on" if value else "off"
    if not isinstance(value, list) and value not in ("on", "off", "deny"):
        raise ValueError("must be 'on', 'off', 'deny' or a list of hosts, like ['api.example.com']")
    return _hosts(value) if isinstance(value, list) else value


def _install_network(value: Any) -> Any:
    if isinstance(value, str) and value not in (INDEXES, "on", "off", "deny"):
        raise ValueError("must be 'indexes', 'on', 'off', 'deny' or a list of hosts, like ['packages.example.com']")
    return value if value == INDEXES else _network(value)


def _image(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@-]{0,499}", name, re.ASCII) or ".." in name:
        raise ValueError(f"{name!r} is not an image name like 'python:3.11-slim'")
    return name


def _constraint(text: str) -> str:
    if NPM_CONSTRAINT.fullmatch(text):
        return text
    try:
        if not Requirement(text).url and text.isprintable():
            return text
    except InvalidRequirement:
        pass
    raise ValueError(f"{text!r} is not a version constraint like 'mcp<2' (Python) or 'zod@<4' (npm)")


def _moment(text: str) -> str:
    try:
        if re.match(r"\d{4}-\d\d-\d\d($|[T ])", text) and datetime.fromisoformat(text):
            return text
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a date like '2026-07-01' or a time like '2026-07-01T12:00:00Z'")


Value = Annotated[Text, BeforeValidator(scalar_as_text), AfterValidator(_whole_references)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Hosts = Annotated[list[str], BeforeValidator(_hosts)]
Network = Annotated[Literal["on", "off", "deny"] | list[str], BeforeValidator(_network)]
InstallNetwork = Annotated[Literal["indexes", "on", "off", "deny"] | list[str], BeforeValidator(_install_network)]
Image = Annotated[str, AfterValidator(_image)]
Mode = Literal["ro", "rw"]
Seconds = Annotated[float, Field(gt=0, le=86400)]
Cpus = Annotated[float, Field(ge=0.01)]
Megabytes = Annotated[int, Field(ge=16)]
Pids = Annotated[int, Field(ge=16)]
ToolNames = Annotated[list[Text], Field(max_length=10_000)]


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
    startup_timeout_sec: Seconds | None = None
    image: Image | None = None
    cpus: Cpus | None = None
    memory_mb: Megabytes | None = None
    pids_limit: Pids | None = None
    read_only_rootfs: bool | None = None
    profile: Text | None = None
    session: Literal["shared", "private"] | None = None
    session_group: Text | None = None
    persist: bool | None = None
    constraints: list[Annotated[str, AfterValidator(_constraint)]] | None = None
    exclude_newer: Annotated[str, AfterValidator(_moment)] | None = None

    @field_validator("host_path", "image", "profile", "session_group", "exclude_newer", mode="before")
    @classmethod
    def _blank_is_unset(cls, value: Any) -> Any:
        return None if value == "" else value


class ServerSpec(Model):
    """What to run, as for any stdio MCP server, and the sandbox to run it in. Or the `url` of a remote server."""

    command: Text | None = None
    args: Annotated[list[Value], Field(max_length=1000)] = []
    env: Annotated[dict[VariableName, Value], Field(max_length=1000)] = {}
    cwd: Text | None = None
    url: Annotated[Url, AfterValidator(_whole_references)] | None = None
    headers: (
        Annotated[dict[HeaderName, Annotated[Value, AfterValidator(header_value)]], Field(max_length=100)] | None
    ) = None
    sharing: Literal["per_client", "shared"] = "per_client"
    warm: Annotated[int, Field(ge=0, le=64)] = 0
    idle_timeout_sec: Seconds | None = None
    trusted: bool = False
    enabled: bool = True
    enabled_tools: ToolNames | None = None
    disabled_tools: ToolNames | None = None
    tool_timeout_sec: Seconds | None = None
    box: BoxOptions = BoxOptions()
    # It is no field, so that no spec can bring one and none is stored.
    _callers_env: CallersEnv = PrivateAttr(default_factory=CallersEnv)

    @property
    def callers_env(self) -> CallersEnv:
        return self._callers_env

    def called_with(self, callers_env: CallersEnv) -> "ServerSpec":
        spec = self.model_copy()
        spec._callers_env = callers_env
        return spec

    @model_validator(mode="after")
    def _something_to_run(self) -> "ServerSpec":
        if self.url:
            local = [key for key in ("command", "args", "env", "cwd", "warm") if getattr(self, key)]
            local += [f"box.{key}" for key, value in self.box if value is not None and key not in _REMOTE_BOX]
            if local:
                raise ValueError(
                    f"{local[0]}: a server with a url runs elsewhere, so it takes none; keep one of the two"
                )
        elif self.headers:
            raise ValueError("headers: they are for a server with a url; a local one takes env")
        elif not self.command and not self.box.image:
            raise ValueError("command: required, unless there is a url, or a box.image whose entry point is the server")
        return self

    @classmethod
    def _advice(cls, key: str, known: list[str]) -> str:
        if key in BoxOptions.model_fields:
            return "it belongs inside 'box'"
        if key in ("mcpServers", "servers"):
            return "a spec describes one server, so give just its own object"
        return super()._advice(key, known)

    def tool_filter(self) -> Callable[[str], bool] | None:
        """Tells whether clients may have a tool. None if they may have them all."""
        if self.enabled_tools is None and not self.disabled_tools:
            return None
        denied, only = set(self.disabled_tools or ()), None if self.enabled_tools is None else set(self.enabled_tools)
        catalog_names = [name for name in denied if name.startswith("mcp__")]

        def allows(name: str) -> bool:
            if name in denied or any(_may_stand_for(written, name) for written in catalog_names):
                return False
            return only is None or name in only

        return allows

    def secret_names(self) -> set[str]:
        texts = (*self.args, *self.env.values(), self.url or "", *(self.headers or {}).values())
        return {name for text in texts for name in secret_references(text) if name}

    def differences(self, other: "ServerSpec") -> list[str]:
        """The keys whose values differ."""
        ours, theirs = (dict(spec) | {f"box.{key}": value for key, value in spec.box} for spec in (self, other))
        return [key for key in ours if key != "box" and ours[key] != theirs[key]]

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def shown(self) -> dict[str, Any]:
        shown = self.stored()
        shown |= {key: dict.fromkeys(shown[key], HIDDEN) for key in ("env", "headers") if key in shown}
        # A command may be a whole line.
        shown |= {key: shown_args([shown[key]])[0] for key in ("command", "url") if key in shown}
        return shown | {"args": shown_args(self.args)}

    def written_keys(self) -> list[str]:
        """Those that stand in its command line or its URL, and not in `env`, `headers` or a secret."""
        return keys_in([self.command or "", self.url or "", *self.args])


def _may_stand_for(catalog_name: str, tool: str) -> bool:
    """People switch a tool off by the name that their model calls it, which must not leave it on.

    That is `mcp__SERVER__TOOL`, or the start of that and a hash where it is too long or is taken.
    """
    plain = re.sub("[^A-Za-z0-9]", "_", tool)
    if catalog_name.endswith(f"__{plain}"):
        return True
    shortened = re.fullmatch(r"mcp__.+?__(?P<start>.+)_[0-9a-f]{8}", catalog_name)
    return bool(shortened and plain.startswith(shortened["start"]))


def _with_hosts_filled_in(fields: dict[str, Any], previous: ServerSpec | None) -> dict[str, Any]:
    """A refusal writes {NAME} for the part of a host that is a value of `env`."""
    box, env = fields.get("box"), fields.get("env")
    if not (isinstance(box, dict) and isinstance(box.get("network"), list) and isinstance(env, dict)):
        return fields

    def value_of(found: re.Match[str]) -> str:
        value = env.get(found[1])
        return str(previous.env.get(found[1]) if previous and value == HIDDEN else value or found[0])

    def filled(entry: Any) -> Any:
        with contextlib.suppress(ValueError, TypeError):  # The error must quote the entry as it was written.
            return str(parse_rule(re.sub(r"\{(\w+)\}", value_of, entry)))
        return entry

    return fields | {"box": box | {"network": list(map(filled, box["network"][: MAX_HOSTS + 1]))}}


def parse_spec(data: object, previous: ServerSpec | None = None) -> ServerSpec:
    """Read a spec in any accepted shape. Hidden values are taken from `previous`."""
    try:
        spec = ServerSpec.model_validate(_with_hosts_filled_in(unwrap(data), previous))
    except ValidationError as error:
        raise InvalidSpecError(describe(error), SPEC_HINT) from None
    env = unhidden("env", spec.env, previous.env if previous else {})
    headers = spec.headers and unhidden("headers", spec.headers, (previous and previous.headers) or {})
    restored = {"env": env, "headers": headers or None}
    return spec.model_copy(update=restored | _with_stored_keys(spec, previous))


def _with_stored_keys(spec: ServerSpec, previous: ServerSpec | None) -> dict[str, Any]:
    """The spec's `args`, `command` and `url`, with the stored key wherever one is written as hidden."""

    def restored(field: str, given: list[str], stored: list[str]) -> list[str]:
        try:
            return restored_args(given, stored)
        except ValueError as error:
            raise InvalidSpecError(f"{field}: {error}.", "Give the real value.") from None

    fields: dict[str, Any] = {"args": restored("args", spec.args, previous.args if previous else [])}
    for field in ("command", "url"):
        given = getattr(spec, field)
        if given:
            fields[field] = restored(field, [given], [getattr(previous, field, None) or ""])[0]
    return fields


def unhidden(field: str, given: dict[str, str], stored: dict[str, str]) -> dict[str, str]:
    for name, value in given.items():
        if value == HIDDEN and name not in stored:
            raise InvalidSpecError(
                f"{field}.{name}: {HIDDEN!r} keeps a stored value, and there is none.", "Give the real value."
            )
    return {name: stored[name] if value == HIDDEN else value for name, value in given.items()}
