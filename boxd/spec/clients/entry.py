"""Turns one entry of a client's file, with that client's keys and units, into a spec."""

import itertools
import json
import os
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from boxd.errors import InvalidSpecError
from boxd.spec.clients.document import Client, Entry
from boxd.spec.clients.variables import Variables, parse_env_file
from boxd.spec.forms import DRIVE, program_name
from boxd.spec.hosts import parse_rule
from boxd.spec.raw import escape
from boxd.spec.server import BoxOptions

_REMOTE_KEYS = ("url", "serverUrl", "httpUrl")
# Read only from an entry that is a spec, as `boxd export --specs` writes it.
_OF_A_SPEC = ("sharing", "idle_timeout_sec", "trusted")
# They steer the client itself, or say nothing that a spec needs.
_IGNORED = {
    *("name", "status", "type", "mode", "transport", "transportType", "source", "settings", "description", "uuid"),
    *("sandboxEnabled", "gallery", "version"),
}
# These describe the host, and would only mislead a server in a sandbox.
_HOST_VARIABLES = re.compile(r"(?i)PATH|HOME|USERPROFILE|(LOCAL)?APPDATA|SYSTEMROOT|PROGRAMFILES|COMSPEC|TE?MP|TMPDIR")
_PLACEHOLDER = re.compile(r"(?i)<[\w -]+>|.*\b(your|insert|replace)[_ -].*(key|token|secret|password|here).*|x{5,}")
_SWITCHES = {"disabled": False, "enabled": True, "enable": True, "isActive": True}
_TOOL_LISTS = {
    **dict.fromkeys(("disabledTools", "disabled_tools", "excludeTools"), "disabled_tools"),
    **dict.fromkeys(("enabled_tools", "includeTools"), "enabled_tools"),
}


class SkippedError(InvalidSpecError):
    """The entry starts no program of its own, so there is nothing to sandbox."""


class RemoteEntryError(SkippedError):
    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__("It is a remote server, so nothing of it runs here.", "Leave it in the client.")
        self.fields = fields


@dataclass
class Reading:
    """An entry as a spec. Its relative paths still start at `directory`."""

    spec: dict[str, Any]
    directory: str | None
    has_cwd: bool
    # Whether the entry is a spec already, and so says all that is to be said of its sandbox.
    has_box: bool
    # Those that the entry says it wants to reach.
    hosts: list[str]
    # The keys that have no counterpart in a spec.
    left_out: list[str]
    notes: list[str]
    variables: Variables


def server_name(written: str, taken: Collection[str]) -> str:
    """A valid name that is not taken, like github.com-owner-repo."""
    kept = (
        char if char in "._-" or unicodedata.category(char)[0] in "LMN" else " "
        for char in unicodedata.normalize("NFC", written)
    )
    name = stem = "-".join("".join(kept).split()).lstrip(".-")[:64] or "server"
    number = 1
    while name in taken:
        number += 1
        name = f"{stem[:58]}-{number}"
    return name


def boxd_words(argv: list[Any]) -> int:
    """How many words at the start of `argv` are `boxd run`, in any spelling. 0 if it is another program."""
    if argv and isinstance(argv[0], str) and program_name(argv[0]) == "boxd" and argv[1:2] == ["run"]:
        return 2
    return next((at + 3 for at in range(1, 4) if argv[at : at + 3] == ["-m", "boxd", "run"]), 0)


def flat_fields(entry: Entry) -> dict[str, Any]:
    """The entry's keys, with LangBot's and Zed's nesting taken off. Raises unless it is a local server."""
    if entry.is_shadowed:
        raise InvalidSpecError(
            "A later entry has the same name, and clients use that one.", "Rename or remove this one."
        )
    try:
        fields = entry.node.value()
    except (ValueError, RecursionError) as error:
        raise InvalidSpecError(f"It cannot be read: {error}.", "Correct that.") from None
    if not isinstance(fields, dict):
        raise InvalidSpecError("It is not an object.", 'Write it like {"command": "uvx", "args": ["my-server"]}.')
    if isinstance(fields.get("extra_args"), dict):
        fields = fields.pop("extra_args") | fields
    if isinstance(nested := fields.get("command"), dict):
        fields |= {"command" if key == "path" else key: value for key, value in ({"path": None} | nested).items()}
    fields = {key: value for key, value in fields.items() if value is not None}
    if not fields.get("command") and any(fields.get(key) for key in _REMOTE_KEYS):
        raise RemoteEntryError(fields)
    if not fields.get("command") and "box" not in fields:
        if entry.client == Client.ZED and "settings" in fields:
            raise SkippedError("A Zed extension starts it.", "To sandbox it, give it a `command`.")
        raise InvalidSpecError("It has no `command`.", "Add the program that starts the server.")
    command, args = str(fields.get("command")), _listed(fields.get("args", []), "args")
    if boxd_words([command, *args]) or boxd_words([*command.split(), *args]):
        raise SkippedError("It already runs through boxd.", "")
    return fields


def read_entry(variables: Variables) -> Reading:
    entry, notes = variables.entry, list[str]()
    fields = flat_fields(entry)
    has_box = "box" in fields
    box = dict(_table(fields.pop("box", {}), "box"))
    cwd = fields.pop("cwd", None)
    cwd = cwd and os.path.join(entry.workspace or "", _path(variables.fill(_text(cwd, "cwd"))))
    if cwd and not os.path.isabs(cwd):
        raise InvalidSpecError(f"cwd: {cwd!r} depends on the folder that is open.", "Pass --workspace DIR.")

    env = _environment(fields, _table(box.pop("env", None) or {}, "box.env"), variables, notes)
    written = [_text(word, "args") for word in _listed(fields.pop("args", []), "args")]
    # mcp-remote fills ${NAME} in its --header from its own environment.
    its_own = [
        name for name in env if name not in variables.environment or any("mcp-remote" in word for word in written)
    ]
    args = [_unquoted(variables.for_spec(word, for_server=its_own)) for word in written]
    spec: dict[str, Any] = {"args": args, "env": env, "box": box}
    if command := fields.pop("command", None):
        spec["command"] = variables.fill(_text(command, "command"))
    if any(map(_PLACEHOLDER.fullmatch, args)):
        notes.append("An argument looks like a placeholder that was never filled in.")

    _switches_and_timeouts(fields, spec, entry.client)
    spec |= {key: fields.pop(key) for key in _OF_A_SPEC if has_box and key in fields}
    hosts = _sandbox_block(_table(fields.pop("sandbox", {}), "sandbox"), box, variables)
    left_out = [key for key, value in fields.items() if key not in _IGNORED and value not in (False, [], {}, "")]
    if entry.node.get("extra_args"):  # LangBot ignores a key that it does not know, so its records may have any.
        for key in sorted(box.keys() - BoxOptions.model_fields.keys()):
            left_out.append(f"box.{key}")
            del box[key]
    directory = os.path.normpath(cwd) if cwd else entry.workspace
    return Reading(spec, directory, bool(cwd), has_box, hosts, left_out, notes, variables)


def read_any_entry(variables: Variables) -> Reading:
    try:
        return read_entry(variables)
    except RemoteEntryError as remote:
        return _read_remote_entry(remote.fields, variables)


def _read_remote_entry(fields: dict[str, Any], variables: Variables) -> Reading:
    url = _text(next(filter(None, [fields.pop(key, None) for key in _REMOTE_KEYS])), "url")
    written = _table(fields.pop("http_headers", {}), "http_headers") | _table(fields.pop("headers", {}), "headers")
    for name, variable in _table(fields.pop("env_http_headers", {}), "env_http_headers").items():
        written[name] = f"${{env:{variable}}}"
    if variable := fields.pop("bearer_token_env_var", None):
        written["Authorization"] = f"Bearer ${{env:{variable}}}"
    headers = {name: variables.for_spec(_text(value, f"headers.{name}")) for name, value in written.items()}
    has_box, box = "box" in fields, dict(_table(fields.pop("box", {}), "box"))
    spec: dict[str, Any] = {"url": variables.for_spec(url), "headers": headers or None, "box": box}
    sending = f"send {', '.join(variables.taken)} of your environment to {url.partition('?')[0]}"
    if variables.taken and not variables.confirm(sending):
        raise InvalidSpecError(f"It would {sending}.", "If it may, pass --yes.")
    if variables.entry.node.get("extra_args"):  # Those are the timeouts of LangBot's own HTTP client.
        fields = {key: value for key, value in fields.items() if key not in ("timeout", "ssereadtimeout")}
    _switches_and_timeouts(fields, spec, variables.entry.client)
    spec |= {key: fields.pop(key) for key in _OF_A_SPEC if has_box and key in fields}
    left_out = [key for key, value in fields.items() if key not in _IGNORED and value not in (False, [], {}, "")]
    return Reading(spec, None, False, has_box, [], left_out, [], variables)


def _environment(
    fields: dict[str, Any], more: dict[str, Any], variables: Variables, notes: list[str]
) -> dict[str, str]:
    env: dict[str, str] = {}
    if file := fields.pop("envFile", None):
        text = variables.read_file(variables.fill(_text(file, "envFile")))
        env |= {name: escape(value) for name, value in parse_env_file(text).items()}
    for name in _listed(fields.pop("env_vars", []), "env_vars"):
        env[_text(name, "env_vars")] = variables.for_spec(f"${{env:{name}}}")
    for name, value in (more | _table(fields.pop("env", {}), "env")).items():
        if value is not None:
            env[name] = (
                "" if _HOST_VARIABLES.fullmatch(name) else _unquoted(variables.for_spec(_text(value, f"env.{name}")))
            )
    if dropped := list(filter(_HOST_VARIABLES.fullmatch, env)):
        notes.append(f"The sandbox has its own {', '.join(dropped)}.")
    if unfilled := [name for name, value in env.items() if _PLACEHOLDER.fullmatch(value[:200])]:
        notes.append(f"These look like placeholders that were never filled in: {', '.join(unfilled)}.")
    if foreign := [name for name, value in env.items() if DRIVE.match(value) and name not in dropped]:
        notes.append(f"These are Windows paths, and boxd runs on Linux: {', '.join(foreign)}.")
    return {name: value for name, value in env.items() if name not in dropped}


def _switches_and_timeouts(fields: dict[str, Any], spec: dict[str, Any], client: Client | None) -> None:
    for key in _SWITCHES.keys() & fields.keys():
        said = str(fields.pop(key)).lower()
        if said not in ("true", "false", "1", "0"):
            raise InvalidSpecError(f"{key}: must be true or false.", "Correct it.")
        spec["enabled"] = spec.get("enabled", True) and (said in ("true", "1")) == _SWITCHES[key]
    for key in sorted(_TOOL_LISTS.keys() & fields.keys()):
        spec.setdefault(_TOOL_LISTS[key], []).extend(_text(name, key) for name in _listed(fields.pop(key), key))
    for key, unit in ("startup_timeout_ms", 1000), ("startup_timeout_sec", 1):
        if key in fields:
            spec["box"]["startup_timeout_sec"] = _number(fields.pop(key), key) / unit
    for key in ("tool_call_timeout_sec", "tool_timeout_sec", "timeout"):
        if key in fields and (number := _number(fields.pop(key), key)):
            spec["tool_timeout_sec"] = number / (_timeout_unit(number, client) if key == "timeout" else 1)


def _timeout_unit(number: float, client: Client | None) -> int:
    if client in (Client.CLINE, Client.GEMINI):
        return 1 if client == Client.CLINE else 1000
    # Cline allows an hour at most, and nobody gives a call less than a second.
    if 1000 <= number <= 3600:
        raise InvalidSpecError(
            f"timeout: {number:g} is seconds to Cline, and milliseconds to Gemini CLI.",
            "Pass --client cline or --client gemini.",
        )
    return 1 if number < 1000 else 1000


def _sandbox_block(sandbox: dict[str, Any], box: dict[str, Any], variables: Variables) -> list[str]:
    """Apply VS Code's own policy for the server's files. Gives the hosts that it allows."""
    files = _table(sandbox.get("filesystem", {}), "sandbox.filesystem")

    def paths(key: str) -> list[str]:
        filled = (_path(variables.fill(_text(path, key))) for path in _listed(files.get(key, []), key))
        return [os.path.normpath(os.path.join(variables.entry.workspace or "", path)) for path in filled]

    denied = paths("denyRead") + paths("denyWrite")
    for path in paths("allowWrite"):
        if inside := [
            each for each in denied if f"{each}/".startswith(f"{path}/") or f"{path}/".startswith(f"{each}/")
        ]:
            raise InvalidSpecError(
                f"sandbox: it allows {path} but denies {inside[0]}, and a mount is given whole.",
                "Allow a narrower directory.",
            )
        box["mounts"] = [*_listed(box.get("mounts", []), "box.mounts"), f"{path}:rw"]
    return _domains(_table(sandbox.get("network", {}), "sandbox.network"))


def _domains(network: dict[str, Any]) -> list[str]:
    try:
        allowed, denied = (
            [parse_rule(_text(entry, key)) for entry in _listed(network.get(key, []), key)]
            for key in ("allowedDomains", "deniedDomains")
        )
    except ValueError as error:
        raise InvalidSpecError(f"sandbox.network: {error}.", "Correct it.") from None
    for rule, other in itertools.product(allowed, denied):
        if rule.matches(other.host) or other.matches(rule.host):
            raise InvalidSpecError(
                f"sandbox: it allows {rule} but denies {other}, and a host list has no exceptions.",
                "List only the hosts that it may reach.",
            )
    return list(map(str, allowed))


def _unquoted(value: str) -> str:
    """Quotes around a path are a shell habit. No shell takes them off here."""
    return value[1:-1] if re.fullmatch(r"""(["'])[/~][^"']*\1""", value) else value


def _path(value: str) -> str:
    return os.path.expanduser(_unquoted(value))


def _text(value: object, key: str) -> str:
    if not isinstance(value, str | int):
        raise InvalidSpecError(f"{key}: must be text.", "Correct it.")
    return value if isinstance(value, str) else json.dumps(value)


def _number(value: object, key: str) -> float:
    if not re.fullmatch(r"\d{1,12}(\.\d*)?([eE]\+?\d)?", str(value)):
        raise InvalidSpecError(f"{key}: must be a number.", "Correct it.")
    return float(str(value))


def _listed(value: object, key: str) -> list[Any]:
    if not isinstance(value, list):
        raise InvalidSpecError(f"{key}: must be a list.", "Put its values in [ ], each in quotes of its own.")
    return value


def _table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidSpecError(f"{key}: must be an object.", "Correct it.")
    return value
