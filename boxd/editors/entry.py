"""Turns one entry of a client's file, with that client's keys and units, into a spec."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from boxd.commandline.forms import DRIVE, program_name
from boxd.diagnostics import NameWorkspace
from boxd.editors.client_options import move_client_options
from boxd.editors.document import ConfigEntry, Editor, nested_transport
from boxd.editors.exported import Saved, with_stored_keys
from boxd.editors.fields import as_list, as_path, as_table, as_text, unquoted
from boxd.editors.oauth_fields import take_oauth
from boxd.editors.sandbox_rules import SandboxRules, read_rules
from boxd.editors.switches import Switches, read_switches
from boxd.editors.variables import Variables, parse_env_file
from boxd.errors import InvalidSpecError
from boxd.model.keys import HIDDEN, shown_url
from boxd.model.raw import LANGBOT_HTTP_TIMEOUTS, MAX_NAME_CHARS, escape, is_name_character, without
from boxd.model.server import BoxOptions

_REMOTE_KEYS = ("url", "serverUrl", "httpUrl")
# These keys are read only from an entry that is a spec, as `boxd export --specs` writes it.
_SPEC_ONLY_KEYS = ("sharing", "legacy_protocol", "warm", "idle_timeout_sec", "trusted", "origin")
# These keys steer the client itself, or say nothing that a spec needs.
_IGNORED_KEYS = {
    *("name", "status", "type", "mode", "transport", "transportType", "source", "settings", "description", "uuid"),
    *("sandbox", "sandboxEnabled", "gallery", "version"),
}
# These describe the host, and would only mislead a server in a sandbox.
_HOST_VARIABLES = re.compile(r"(?i)PATH|HOME|USERPROFILE|(LOCAL)?APPDATA|SYSTEMROOT|PROGRAMFILES|COMSPEC|TE?MP|TMPDIR")
# What a README has where its reader is to put a value, like `<token>` or `YOUR_API_KEY`.
_PLACEHOLDER = re.compile(r"(?i)<[\w -]+>|.*\b(your|insert|replace)[_ -].*(key|token|secret|password|here).*|x{5,}")
# Only the start of a value is compared with that pattern, which would be slow on a long text.
_MAX_PLACEHOLDER_CHARS = 200
# How much of a name is kept when a number is added to it, so that the result is not too long.
_NUMBERED_NAME_CHARS = MAX_NAME_CHARS - 6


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
    """The result of reading one entry: a spec, and what else was learnt on the way."""

    # The spec as plain JSON. Its relative paths still start at `directory`.
    spec: dict[str, Any]
    # Where the client would start the server, if that is known.
    directory: str | None
    # Whether the entry itself names that directory.
    has_cwd: bool
    # Whether the entry has `box` options, and so already says what its sandbox is to be.
    has_box: bool
    # The keys that have no counterpart in a spec.
    left_out: list[str]
    # Sentences that tell the user what was changed or looks wrong.
    notes: list[str]
    variables: Variables
    switches: Switches
    rules: SandboxRules = field(default_factory=SandboxRules)
    # Whether the spec has HIDDEN in the place of keys that the saved server of its name is to keep.
    keeps_stored_keys: bool = False

    @property
    def belongs_to_folder(self) -> bool:
        """Whether the entry is meant for `directory` alone, and not for whichever folder its client has open."""
        return self.has_cwd or self.variables.entry.is_of_a_project


def server_names(entries: Sequence[ConfigEntry]) -> list[str]:
    """Return a valid server name for each entry of a file, in the order of the entries."""

    def needs_new_name(index: int) -> bool:
        return server_name(entries[index].name, ()) != entries[index].name

    names = {}
    taken: set[str] = set()
    # The entries whose own names are valid go first, so that no other entry's new name can take one of those.
    for index in sorted(range(len(entries)), key=needs_new_name):
        names[index] = server_name(entries[index].name, taken)
        if not entries[index].is_shadowed:
            taken.add(names[index])
    return [names[index] for index in range(len(entries))]


def server_name(written: str, taken: Collection[str]) -> str:
    """Turn any text into a valid name that is not taken. For example, `owner/repo` becomes `owner-repo`."""
    composed = unicodedata.normalize("NFC", written)
    spaced = "".join(char if is_name_character(char) else " " for char in composed)
    hyphenated = "-".join(spaced.split()).lstrip(".-")
    stem = hyphenated[:MAX_NAME_CHARS] or "server"

    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem[:_NUMBERED_NAME_CHARS]}-{number}"
    return name


def is_boxd_run(argv: list[Any]) -> bool:
    """Tell whether a command is `boxd run`, or `python -m boxd run` with up to two other words before the `-m`."""
    match argv:
        case [str(program), "run", *_] if program_name(program) == "boxd":
            return True
    return any(argv[index : index + 3] == ["-m", "boxd", "run"] for index in (1, 2, 3))


def flat_fields(entry: ConfigEntry) -> dict[str, Any]:
    """Return the fields of a local server's entry, in the form that most clients have.

    Raises a SkippedError for an entry that is remote or already wrapped, and InvalidSpecError for a broken one.
    """
    fields = _flatten(_entry_object(entry), entry)
    if _is_remote(fields):
        raise RemoteEntryError(fields)
    if not fields.get("command") and "box" not in fields:
        if entry.client == Editor.ZED and "settings" in fields:
            raise InvalidSpecError("A Zed extension starts it.", "To sandbox it, give it a `command`.")
        raise InvalidSpecError("It has no `command`.", "Add the program that starts the server.")

    command = str(fields.get("command"))
    args = as_list(fields.get("args", []), "args")
    # The command may be a path with spaces in it, or a whole line.
    if is_boxd_run([command, *args]) or is_boxd_run([*command.split(), *args]):
        raise AlreadyWrappedError(fields)
    return fields


def _entry_object(entry: ConfigEntry) -> dict[str, Any]:
    if entry.is_shadowed:
        raise InvalidSpecError(
            "A later entry has the same name, and clients use that one.", "Rename or remove this one."
        )
    try:
        value = entry.node.value()
    except (ValueError, RecursionError) as error:
        raise InvalidSpecError(f"It cannot be read: {error}.", "Correct that.") from None
    if not isinstance(value, dict):
        raise InvalidSpecError("It is not an object.", 'Write it like {"command": "uvx", "args": ["my-server"]}.')
    return value


def _flatten(fields: dict[str, Any], entry: ConfigEntry) -> dict[str, Any]:
    """Move nested fields to the top, and drop those that are null."""
    if isinstance(fields.get("extra_args"), dict):  # LangBot's form.
        fields = fields["extra_args"] | without(fields, "extra_args")

    transport = fields.get("transport")
    if nested_transport(entry.node):
        fields = without(fields, "transport") | fields["transport"]
    elif isinstance(transport, dict) and transport.get("command"):
        # Cline runs the one inside and other clients the one outside, so wrapping either could leave it unsandboxed.
        raise InvalidSpecError("It has a command under `transport`, and a command or URL of its own.", "Remove one.")
    if entry.client == Editor.OPENCODE:
        fields = _from_opencode(fields)

    nested = fields.get("command")
    if isinstance(nested, dict):  # Zed's older form, which calls the program `path`.
        fields = fields | {"command": nested.get("path")} | without(nested, "path")
    return {key: value for key, value in fields.items() if value is not None}


def _from_opencode(fields: dict[str, Any]) -> dict[str, Any]:
    """opencode has the program and its arguments in one list, and calls the variables `environment`."""
    words = fields.get("command")
    if isinstance(words, list) and words:
        fields = fields | {"command": words[0], "args": words[1:]}
    if "environment" in fields:
        fields = without(fields, "environment") | {"env": fields["environment"]}

    # opencode 2 has a timeout for each step.
    timeouts = fields.get("timeout")
    if isinstance(timeouts, dict):
        fields = fields | {"timeout": timeouts.get("execution"), "startup_timeout_ms": timeouts.get("startup")}
    return fields


def _is_remote(fields: dict[str, Any]) -> bool:
    return not fields.get("command") and any(fields.get(key) for key in _REMOTE_KEYS)


def read_entry(variables: Variables) -> Reading:
    """Read `variables.entry`, which must be a local server, and give it what its `sandbox` rules grant."""
    reading = read_local_fields(flat_fields(variables.entry), variables)
    _apply_grants(reading)
    return reading


def read_any_entry(variables: Variables, replaced: Saved | None = None) -> Reading:
    """Read `variables.entry`, whether it is local or remote.

    If the entry is an export of the saved server `replaced`, its spec keeps that server's keys.
    """
    try:
        fields = flat_fields(variables.entry)
    except RemoteEntryError as remote:
        fields = remote.fields

    keeps_stored_keys = False
    if replaced:
        with_keys = with_stored_keys(fields, replaced, variables.environment, is_spec=variables.entry.is_spec)
        if with_keys is not None:
            keeps_stored_keys = with_keys != fields
            fields = with_keys

    if _is_remote(fields):
        reading = _read_remote_fields(fields, variables)
    else:
        reading = read_local_fields(fields, variables)
        _apply_grants(reading)
    reading.keeps_stored_keys = keeps_stored_keys
    return reading


def _apply_grants(reading: Reading) -> None:
    """Mount the paths that the entry's `sandbox` rules grant, and check that nothing they grant is also denied."""
    box = reading.spec["box"]
    for path in reading.rules.granted_paths:
        reading.rules.check_path(path, writable=True)
        box["mounts"] = [*as_list(box.get("mounts", []), "box.mounts"), f"{path}:rw"]
    for rule in reading.rules.granted_hosts:
        reading.rules.check_host(rule)


def read_local_fields(fields: dict[str, Any], variables: Variables) -> Reading:
    """Read the flat fields of a local server's entry.

    Each field is removed from `fields` as it is read. Those that remain have no counterpart in a spec.
    """
    entry = variables.entry
    switches = read_switches(entry, fields)
    has_box = "box" in fields
    box = dict(as_table(fields.pop("box", {}), "box"))
    cwd = _absolute_cwd(fields.pop("cwd", None), box, variables)

    notes: list[str] = []
    box_env = as_table(box.pop("env", None) or {}, "box.env")
    env = _take_env(fields, box_env, variables, notes)
    args = _take_args(fields, env, variables)
    if any(_is_placeholder(word) for word in args):
        notes.append("An argument looks like a placeholder that was never filled in.")

    spec: dict[str, Any] = {"args": args, "env": env, "box": box}
    command = fields.pop("command", None)
    if command:
        spec["command"] = variables.fill(as_text(command, "command"))

    move_client_options(fields, spec, entry.client)
    _apply_switches(switches, spec, notes)
    if has_box:
        _move_spec_only_keys(fields, spec)

    left_out = _unread_keys(fields)
    if entry.node.get("extra_args"):  # LangBot ignores a key that it does not know, so its records may have any.
        for key in sorted(box.keys() - BoxOptions.model_fields.keys()):
            left_out.append(f"box.{key}")
            del box[key]

    directory = os.path.normpath(cwd) if cwd else entry.workspace
    return Reading(
        spec=spec,
        directory=directory,
        has_cwd=bool(cwd),
        has_box=has_box,
        left_out=left_out,
        notes=notes,
        variables=variables,
        switches=switches,
        rules=read_rules(variables, directory),
    )


def _absolute_cwd(written: object, box: dict[str, Any], variables: Variables) -> str | None:
    """Return the entry's `cwd`. A relative one starts at `box.host_path`, or else at the workspace."""
    if not written:
        return None

    base = as_text(box.get("host_path") or variables.entry.workspace or "", "box.host_path")
    path = as_path(variables.fill(as_text(written, "cwd")))
    cwd = os.path.join(base, path)
    if not os.path.isabs(cwd):
        raise InvalidSpecError(f"cwd: {cwd!r} depends on the folder that is open.", fixes=[NameWorkspace()])
    return cwd


def _take_env(
    fields: dict[str, Any], box_env: dict[str, Any], variables: Variables, notes: list[str]
) -> dict[str, str]:
    """Collect the server's variables from `envFile`, `env_vars`, `box.env` and `env`. The later ones win."""
    env: dict[str, str] = {}
    env_file = fields.pop("envFile", None)
    if env_file:
        text = variables.read_file(variables.fill(as_text(env_file, "envFile")))
        env = {name: escape(value) for name, value in parse_env_file(text).items()}

    for name in _passed_on_names(as_list(fields.pop("env_vars", []), "env_vars"), notes):
        env[name] = variables.for_spec(f"${{env:{name}}}")

    written = box_env | as_table(fields.pop("env", {}), "env")
    for name, value in written.items():
        if value is None:
            continue
        if _describes_the_host(name, variables.entry):
            env[name] = ""  # It is dropped below, so the variables in its value need not be resolved.
        else:
            env[name] = unquoted(variables.for_spec(as_text(value, f"env.{name}")))

    dropped = [name for name in env if _describes_the_host(name, variables.entry)]
    notes += _notes_on_env(env, dropped)
    return without(env, *dropped)


def _passed_on_names(env_vars: list[Any], notes: list[str]) -> list[str]:
    """Return the names in Codex's `env_vars`. Each is text, or an object that also says whose variable it is."""
    names = []
    for item in env_vars:
        variable = item if isinstance(item, dict) else {"name": item}
        name = as_text(variable.get("name"), "env_vars: each name")
        source = variable.get("source", "local")
        if source == "local":
            names.append(name)
        elif source == "remote":
            notes.append(f"It does not get {name}, which Codex takes from a remote machine.")
        else:
            raise InvalidSpecError('env_vars: a source must be "local" or "remote".', "Correct it.")
    return names


def _describes_the_host(name: str, entry: ConfigEntry) -> bool:
    # A spec was written for a sandbox, so a PATH or a HOME in it is meant for the sandbox.
    return not entry.is_spec and bool(_HOST_VARIABLES.fullmatch(name))


def _notes_on_env(env: dict[str, str], dropped: list[str]) -> list[str]:
    placeholders = [name for name, value in env.items() if _is_placeholder(value)]
    windows_paths = [name for name, value in env.items() if DRIVE.match(value) and name not in dropped]

    notes = []
    if dropped:
        notes.append(f"The sandbox has its own {', '.join(dropped)}.")
    if placeholders:
        notes.append(f"These look like placeholders that were never filled in: {', '.join(placeholders)}.")
    if windows_paths:
        notes.append(f"These are Windows paths, and boxd runs on Linux: {', '.join(windows_paths)}.")
    return notes


def _is_placeholder(value: str) -> bool:
    return value != HIDDEN and bool(_PLACEHOLDER.fullmatch(value[:_MAX_PLACEHOLDER_CHARS]))


def _take_args(fields: dict[str, Any], env: dict[str, str], variables: Variables) -> list[str]:
    """Return the arguments with their variables filled in, except those that are left to the server."""
    written = [as_text(word, "args") for word in as_list(fields.pop("args", []), "args")]
    # mcp-remote fills in ${NAME} in its --header from its own environment, even if the user's has that name too.
    is_mcp_remote = any("mcp-remote" in word for word in [str(fields.get("command")), *written])
    for_server = [name for name in env if is_mcp_remote or name not in variables.environment]
    return [unquoted(variables.for_spec(word, for_server=for_server)) for word in written]


def _read_remote_fields(fields: dict[str, Any], variables: Variables) -> Reading:
    """Read the flat fields of a remote server's entry, removing each from `fields` as `read_local_fields` does."""
    entry = variables.entry
    switches = read_switches(entry, fields)
    urls = [fields.pop(key, None) for key in _REMOTE_KEYS]
    written_url = as_text(next(url for url in urls if url), "url")
    headers = _take_headers(fields, variables)
    has_box = "box" in fields
    box = dict(as_table(fields.pop("box", {}), "box"))
    spec: dict[str, Any] = {"url": variables.for_spec(written_url), "headers": headers or None, "box": box}
    oauth = take_oauth(fields, variables)
    if oauth:
        spec["oauth"] = oauth
    _confirm_sending(variables, written_url)

    if entry.node.get("extra_args"):
        fields = without(fields, *LANGBOT_HTTP_TIMEOUTS)
    move_client_options(fields, spec, entry.client)
    if has_box:
        _move_spec_only_keys(fields, spec)
    notes: list[str] = []
    _apply_switches(switches, spec, notes)

    return Reading(
        spec=spec,
        directory=None,
        has_cwd=False,
        has_box=has_box,
        left_out=_unread_keys(fields),
        notes=notes,
        variables=variables,
        switches=switches,
    )


def _take_headers(fields: dict[str, Any], variables: Variables) -> dict[str, str]:
    """Collect the headers from `headers`, and from the three keys in which Codex has them."""
    written = as_table(fields.pop("http_headers", {}), "http_headers") | as_table(fields.pop("headers", {}), "headers")
    for name, variable in as_table(fields.pop("env_http_headers", {}), "env_http_headers").items():
        written[name] = f"${{env:{variable}}}"
    token_variable = fields.pop("bearer_token_env_var", None)
    if token_variable:
        written["Authorization"] = f"Bearer ${{env:{token_variable}}}"
    return {name: variables.for_spec(as_text(value, f"headers.{name}")) for name, value in written.items()}


def _confirm_sending(variables: Variables, url: str) -> None:
    """Ask before values from the user's environment are sent to a remote server."""
    if not variables.taken:
        return
    destination = shown_url(url).partition("?")[0]
    action = f"send {variables.describe_taken()} to {destination}"
    if not variables.confirm(action):
        raise InvalidSpecError(f"It would {action}.", "If it may, pass --yes.")


def _apply_switches(switches: Switches, spec: dict[str, Any], notes: list[str]) -> None:
    if switches.reasons:
        spec["enabled"] = False
        notes.append(switches.reasons[0])
    if switches.denied_tools:
        disabled = [*spec.get("disabled_tools", ()), *switches.denied_tools]
        spec["disabled_tools"] = list(dict.fromkeys(disabled))


def _move_spec_only_keys(fields: dict[str, Any], spec: dict[str, Any]) -> None:
    for key in _SPEC_ONLY_KEYS:
        if key in fields:
            spec[key] = fields.pop(key)


def _unread_keys(fields: dict[str, Any]) -> list[str]:
    """Return the remaining keys that the user should hear about. One that is off or empty makes no difference."""
    return [key for key, value in fields.items() if key not in _IGNORED_KEYS and value not in (False, [], {}, "")]
