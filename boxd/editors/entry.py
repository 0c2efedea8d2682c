"""Turns one entry of a client's file, with that client's keys and units, into a spec."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from boxd.commandline.forms import DRIVE, program_name
from boxd.diagnostics import NameClient, NameWorkspace
from boxd.editors.document import ConfigEntry, Editor
from boxd.editors.exported import Saved, with_stored_keys
from boxd.editors.fields import as_list, as_number, as_path, as_table, as_text, unquoted
from boxd.editors.sandbox_rules import SandboxRules, read_rules
from boxd.editors.switches import Switches, read_switches
from boxd.editors.variables import Variables, parse_env_file
from boxd.errors import InvalidSpecError
from boxd.model.keys import HIDDEN, shown_url
from boxd.model.raw import escape
from boxd.model.server import BoxOptions

_REMOTE_KEYS = ("url", "serverUrl", "httpUrl")
# Read only from an entry that is a spec, as `boxd export --specs` writes it.
_OF_A_SPEC = ("sharing", "warm", "idle_timeout_sec", "trusted")
# They steer the client itself, or say nothing that a spec needs.
_IGNORED = {
    *("name", "status", "type", "mode", "transport", "transportType", "source", "settings", "description", "uuid"),
    *("sandbox", "sandboxEnabled", "gallery", "version"),
}
# These describe the host, and would only mislead a server in a sandbox.
_HOST_VARIABLES = re.compile(r"(?i)PATH|HOME|USERPROFILE|(LOCAL)?APPDATA|SYSTEMROOT|PROGRAMFILES|COMSPEC|TE?MP|TMPDIR")
_PLACEHOLDER = re.compile(r"(?i)<[\w -]+>|.*\b(your|insert|replace)[_ -].*(key|token|secret|password|here).*|x{5,}")
_SWITCHES = {"disabled": False, "enabled": True, "enable": True, "isActive": True}
_TOOL_LISTS = {
    **dict.fromkeys(("disabledTools", "disabled_tools", "excludeTools"), "disabled_tools"),
    **dict.fromkeys(("enabled_tools", "includeTools", "tools"), "enabled_tools"),
}


class SkippedError(InvalidSpecError):
    """The entry starts no program of its own, so there is nothing to sandbox."""


class AlreadyWrappedError(SkippedError):
    """The entry's command is `boxd run`."""

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__("It already runs through boxd.", "")
        self.fields = fields


class RemoteEntryError(SkippedError):
    """The entry has a URL, and no command."""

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
    # The keys that have no counterpart in a spec.
    left_out: list[str]
    notes: list[str]
    variables: Variables
    switches: Switches
    rules: SandboxRules = field(default_factory=SandboxRules)
    # Whether the spec has HIDDEN in the place of keys that the saved server of its name is to keep.
    keeps_stored_keys: bool = False


def server_names(entries: Sequence[ConfigEntry]) -> list[str]:
    """A name for each entry of a file. One whose own name is valid keeps it, whatever the others' become."""
    names = [""] * len(entries)
    taken: set[str] = set()
    plain = [server_name(entry.name, ()) for entry in entries]
    for index in sorted(range(len(entries)), key=lambda index: plain[index] != entries[index].name):
        names[index] = server_name(entries[index].name, taken)
        if not entries[index].is_shadowed:
            taken.add(names[index])
    return names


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


def flat_fields(entry: ConfigEntry) -> dict[str, Any]:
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
        if entry.client == Editor.ZED and "settings" in fields:
            raise InvalidSpecError("A Zed extension starts it.", "To sandbox it, give it a `command`.")
        raise InvalidSpecError("It has no `command`.", "Add the program that starts the server.")
    command, args = str(fields.get("command")), as_list(fields.get("args", []), "args")
    if boxd_words([command, *args]) or boxd_words([*command.split(), *args]):
        raise AlreadyWrappedError(fields)
    return fields


def read_entry(variables: Variables) -> Reading:
    """A local entry, with what its `sandbox` rules grant."""
    return _with_grants(read_local_fields(flat_fields(variables.entry), variables))


def _with_grants(reading: Reading) -> Reading:
    box = reading.spec["box"]
    for path in reading.rules.granted_paths:
        reading.rules.check_path(path, writable=True)
        box["mounts"] = [*as_list(box.get("mounts", []), "box.mounts"), f"{path}:rw"]
    for rule in reading.rules.granted_hosts:
        reading.rules.check_host(rule)
    return reading


def read_local_fields(fields: dict[str, Any], variables: Variables) -> Reading:
    """`fields` are those of the entry, which this uses up."""
    entry = variables.entry
    notes: list[str] = []
    switches = read_switches(entry, fields)
    has_box = "box" in fields
    box = dict(as_table(fields.pop("box", {}), "box"))
    cwd = _cwd(fields.pop("cwd", None), box, variables)

    env = _environment(fields, as_table(box.pop("env", None) or {}, "box.env"), variables, notes)
    written = [as_text(word, "args") for word in as_list(fields.pop("args", []), "args")]
    # mcp-remote fills ${NAME} in its --header from its own environment.
    its_own = [
        name for name in env if name not in variables.environment or any("mcp-remote" in word for word in written)
    ]
    args = [unquoted(variables.for_spec(word, for_server=its_own)) for word in written]
    spec: dict[str, Any] = {"args": args, "env": env, "box": box}
    if command := fields.pop("command", None):
        spec["command"] = variables.fill(as_text(command, "command"))
    if any(map(_is_a_placeholder, args)):
        notes.append("An argument looks like a placeholder that was never filled in.")

    _switches_and_timeouts(fields, spec, entry.client)
    _apply_switches(switches, spec, notes)
    spec |= {key: fields.pop(key) for key in _OF_A_SPEC if has_box and key in fields}
    left_out = [key for key, value in fields.items() if key not in _IGNORED and value not in (False, [], {}, "")]
    if entry.node.get("extra_args"):  # LangBot ignores a key that it does not know, so its records may have any.
        for key in sorted(box.keys() - BoxOptions.model_fields.keys()):
            left_out.append(f"box.{key}")
            del box[key]
    directory = os.path.normpath(cwd) if cwd else entry.workspace
    rules = read_rules(variables, directory)
    return Reading(spec, directory, bool(cwd), has_box, left_out, notes, variables, switches, rules)


def _cwd(written: object, box: dict[str, Any], variables: Variables) -> str | None:
    if not written:
        return None
    base = box.get("host_path") or variables.entry.workspace or ""
    cwd = os.path.join(as_text(base, "box.host_path"), as_path(variables.fill(as_text(written, "cwd"))))
    if not os.path.isabs(cwd):
        raise InvalidSpecError(f"cwd: {cwd!r} depends on the folder that is open.", fixes=[NameWorkspace()])
    return cwd


def read_any_entry(variables: Variables, replaced: Saved | None = None) -> Reading:
    """A local or a remote entry. If it is an export of the server `replaced`, it keeps that server's keys."""
    try:
        fields = flat_fields(variables.entry)
    except RemoteEntryError as remote:
        fields = remote.fields
    with_keys = None
    if replaced:
        with_keys = with_stored_keys(fields, replaced, variables.environment, is_spec=variables.entry.is_spec)
    keeps_stored_keys = with_keys is not None and with_keys != fields
    fields = with_keys or fields
    if not fields.get("command") and any(fields.get(key) for key in _REMOTE_KEYS):
        reading = _read_remote_entry(fields, variables)
    else:
        reading = _with_grants(read_local_fields(fields, variables))
    reading.keeps_stored_keys = keeps_stored_keys
    return reading


def _read_remote_entry(fields: dict[str, Any], variables: Variables) -> Reading:
    switches = read_switches(variables.entry, fields)
    url = as_text(next(filter(None, [fields.pop(key, None) for key in _REMOTE_KEYS])), "url")
    written = as_table(fields.pop("http_headers", {}), "http_headers") | as_table(fields.pop("headers", {}), "headers")
    for name, variable in as_table(fields.pop("env_http_headers", {}), "env_http_headers").items():
        written[name] = f"${{env:{variable}}}"
    if variable := fields.pop("bearer_token_env_var", None):
        written["Authorization"] = f"Bearer ${{env:{variable}}}"
    headers = {name: variables.for_spec(as_text(value, f"headers.{name}")) for name, value in written.items()}
    has_box, box = "box" in fields, dict(as_table(fields.pop("box", {}), "box"))
    spec: dict[str, Any] = {"url": variables.for_spec(url), "headers": headers or None, "box": box}
    sending = f"send {variables.describe_taken()} to {shown_url(url).partition('?')[0]}"
    if variables.taken and not variables.confirm(sending):
        raise InvalidSpecError(f"It would {sending}.", "If it may, pass --yes.")
    if variables.entry.node.get("extra_args"):  # Those are the timeouts of LangBot's own HTTP client.
        fields = {key: value for key, value in fields.items() if key not in ("timeout", "ssereadtimeout")}
    _switches_and_timeouts(fields, spec, variables.entry.client)
    spec |= {key: fields.pop(key) for key in _OF_A_SPEC if has_box and key in fields}
    left_out = [key for key, value in fields.items() if key not in _IGNORED and value not in (False, [], {}, "")]
    notes: list[str] = []
    _apply_switches(switches, spec, notes)
    return Reading(spec, None, False, has_box, left_out, notes, variables, switches)


def _apply_switches(switches: Switches, spec: dict[str, Any], notes: list[str]) -> None:
    if switches.reasons:
        spec["enabled"] = False
        notes.append(switches.reasons[0])
    if switches.denied_tools:
        spec["disabled_tools"] = list(dict.fromkeys([*spec.get("disabled_tools", ()), *switches.denied_tools]))


def _is_a_placeholder(value: str) -> bool:
    return value != HIDDEN and bool(_PLACEHOLDER.fullmatch(value[:200]))


def _environment(
    fields: dict[str, Any], more: dict[str, Any], variables: Variables, notes: list[str]
) -> dict[str, str]:
    env: dict[str, str] = {}
    if file := fields.pop("envFile", None):
        text = variables.read_file(variables.fill(as_text(file, "envFile")))
        env |= {name: escape(value) for name, value in parse_env_file(text).items()}
    for name in as_list(fields.pop("env_vars", []), "env_vars"):
        env[as_text(name, "env_vars")] = variables.for_spec(f"${{env:{name}}}")

    def is_the_hosts(name: str) -> bool:
        # A spec was written for a sandbox, so its PATH or HOME is meant.
        return not variables.entry.is_spec and bool(_HOST_VARIABLES.fullmatch(name))

    for name, value in (more | as_table(fields.pop("env", {}), "env")).items():
        if value is not None:
            env[name] = "" if is_the_hosts(name) else unquoted(variables.for_spec(as_text(value, f"env.{name}")))
    if dropped := list(filter(is_the_hosts, env)):
        notes.append(f"The sandbox has its own {', '.join(dropped)}.")
    if unfilled := [name for name, value in env.items() if _is_a_placeholder(value)]:
        notes.append(f"These look like placeholders that were never filled in: {', '.join(unfilled)}.")
    if foreign := [name for name, value in env.items() if DRIVE.match(value) and name not in dropped]:
        notes.append(f"These are Windows paths, and boxd runs on Linux: {', '.join(foreign)}.")
    return {name: value for name, value in env.items() if name not in dropped}


def _switches_and_timeouts(fields: dict[str, Any], spec: dict[str, Any], client: Editor | None) -> None:
    for key in _SWITCHES.keys() & fields.keys():
        said = str(fields.pop(key)).lower()
        if said not in ("true", "false", "1", "0"):
            raise InvalidSpecError(f"{key}: must be true or false.", "Correct it.")
        spec["enabled"] = spec.get("enabled", True) and (said in ("true", "1")) == _SWITCHES[key]
    _tool_lists(fields, spec)
    for key, unit in ("startup_timeout_ms", 1000), ("startup_timeout_sec", 1):
        if key in fields:
            spec["box"]["startup_timeout_sec"] = as_number(fields.pop(key), key) / unit
    for key in ("tool_call_timeout_sec", "tool_timeout_sec", "timeout"):
        if key in fields and (number := as_number(fields.pop(key), key)):
            spec["tool_timeout_sec"] = number / (_timeout_unit(number, client) if key == "timeout" else 1)


def _tool_lists(fields: dict[str, Any], spec: dict[str, Any]) -> None:
    for key in sorted(_TOOL_LISTS.keys() & fields.keys()):
        if key == "tools" and not isinstance(fields[key], list):
            continue  # Codex has each tool's settings under this key.
        names = [as_text(name, key) for name in as_list(fields.pop(key), key)]
        if _TOOL_LISTS[key] == "disabled_tools":
            spec["disabled_tools"] = [*spec.get("disabled_tools", ()), *names]
        elif key != "tools" or "*" not in names:
            spec["enabled_tools"] = [name for name in names if name in spec.get("enabled_tools", names)]


def _timeout_unit(number: float, client: Editor | None) -> int:
    if client in (Editor.CLINE, Editor.GEMINI):
        return 1 if client == Editor.CLINE else 1000
    # Cline allows an hour at most, and nobody gives a call less than a second.
    if 1000 <= number <= 3600:
        raise InvalidSpecError(
            f"timeout: {number:g} is seconds to Cline, and milliseconds to Gemini CLI.",
            fixes=[NameClient((Editor.CLINE, Editor.GEMINI))],
        )
    return 1 if number < 1000 else 1000
