"""Checks the servers and the agents of a list, and gathers every mistake. No I/O.

A list may be long, so call these functions in a thread.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from boxd.editors.exported import outline
from boxd.errors import BoxdError, InvalidSpecError
from boxd.model.agent import AgentSpec, parse_agent
from boxd.model.keys import HIDDEN, shown_args
from boxd.model.raw import check_name, flatten_spec, read_json
from boxd.model.server import ServerSpec, parse_spec

_SECTIONS = ("servers", "agents")
_THE_SHAPE = 'A list is like {"servers": {"NAME": {...}}, "agents": {"NAME": {...}}}. `boxd export --all` prints one.'
# As editors and docker-compose write a variable.
_VARIABLE = re.compile(r"(?<!\$)\$\{(env:|\w+(\}|:-))")
_NO_VARIABLES = '${NAME} and ${env:NAME} are not filled in. For a variable, write {"from_env": "NAME"}.'
# Stands for a key that is missing, so that the rest of its record can still be checked. It is never saved.
_MISSING_KEY = "missing"


@dataclass
class Findings:
    """What is to be said about a list. Each line starts with its place there, such as `servers.notes`."""

    mistakes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Whether one of the mistakes is a hidden key that is not stored.
    lacks_keys: bool = False

    def extend(self, other: "Findings") -> None:
        self.mistakes += other.mistakes
        self.warnings += other.warnings
        self.lacks_keys |= other.lacks_keys

    def add_mistake(self, place: str, error: BoxdError) -> None:
        # The whole list's error says once that nothing was changed.
        hint = error.hint.replace("Nothing was changed.", "").strip()
        self.mistakes.append(f"{place}: {error.message} {hint}".rstrip())


@dataclass(frozen=True)
class WrittenList:
    """A list's records by their names, not checked yet. A section that the list leaves out is None."""

    servers: dict[str, Any] | None
    agents: dict[str, Any] | None


def read_list(body: bytes, findings: Findings) -> WrittenList:
    """Parse a list. Raises if it is not one at all."""
    data = read_json(body)
    if not isinstance(data, dict) or not data:
        raise InvalidSpecError("The list has neither `servers` nor `agents`.", _THE_SHAPE)
    for key, section in data.items():
        if key == "mcpServers":
            raise InvalidSpecError("That is an editor's file.", f"`boxd import` saves its servers. {_THE_SHAPE}")
        if key not in _SECTIONS:
            raise InvalidSpecError(f"The list has the unknown key {key[:80]!r}.", _THE_SHAPE)
        if not isinstance(section, dict):
            raise InvalidSpecError(f"{key}: must be an object.", _THE_SHAPE)
    return WrittenList(_read_section(data, "servers", findings), _read_section(data, "agents", findings))


def read_servers(
    written: Mapping[str, Any], saved: Mapping[str, ServerSpec], findings: Findings
) -> dict[str, ServerSpec]:
    """Give those of the servers that are valid."""
    specs = {}
    for name, data in written.items():
        place = f"servers.{name}"
        previous = saved.get(name)
        try:
            fields = _with_stored_keys(flatten_spec(data), previous)
            fields = _note_missing_keys(place, fields, previous, findings)
            specs[name] = parse_spec(fields, previous)
        except BoxdError as error:
            findings.add_mistake(place, error)
            continue

        spec = specs[name]
        if spec != previous and _seems_to_name_a_variable(spec):
            findings.warnings.append(f"{place}: {_NO_VARIABLES}")
    return specs


def read_agent(name: str, data: object, previous: AgentSpec | None, findings: Findings) -> AgentSpec | None:
    """Give an agent, or None if it is not valid. Its servers are not looked up."""
    place = f"agents.{name}"
    if isinstance(data, dict) and isinstance(data.get("servers"), dict):
        bindings = {}
        for server, binding in data["servers"].items():
            stored = previous.servers.get(server) if previous else None
            if isinstance(binding, dict) and binding:
                binding = _note_missing_values(f"{place}.servers.{server}", binding, stored, findings)
            elif binding is None:
                findings.mistakes.append(f"{place}.servers.{server}: it has no value. To bind the server, write {{}}.")
                continue
            bindings[server] = binding
        data = data | {"servers": bindings}

    try:
        agent = parse_agent(data, previous)
    except BoxdError as error:
        findings.add_mistake(place, error)
        return None

    if agent == previous:
        return previous
    for server, binding in agent.servers.items():
        values = [*binding.env.values(), *binding.headers.values()]
        if any(map(_VARIABLE.search, values)):
            findings.warnings.append(f"{place}.servers.{server}: {_NO_VARIABLES}")
        if any("${secret:" in value for value in values):
            findings.warnings.append(
                f"{place}.servers.{server}: an agent's keys are taken literally, so no secret is filled in."
            )
    return agent


def _read_section(data: dict[str, Any], section: str, findings: Findings) -> dict[str, Any] | None:
    if section not in data:
        return None
    records = {}
    for written_name, record in data[section].items():
        try:
            name = check_name(written_name)
        except BoxdError as error:
            findings.add_mistake(section, error)
            continue
        if name in records:
            findings.mistakes.append(f"{section}.{name}: it is there twice, in two spellings of a letter.")
        records[name] = record
    return records


def _seems_to_name_a_variable(spec: ServerSpec) -> bool:
    values = (*spec.env.values(), spec.url or "", *(spec.headers or {}).values(), *spec.oauth_keys().values())
    # In an argument, ${NAME} may be meant for the server's own shell.
    return any(map(_VARIABLE.search, values)) or any("${env:" in word for word in spec.args)


def _with_stored_keys(fields: dict[str, Any], previous: ServerSpec | None) -> dict[str, Any]:
    """Turn what an export has hidden into the forms with which `parse_spec` keeps a stored key.

    The two differ where a key is joined to a reference, since an export keeps the reference.
    """
    if previous is None or not previous.secret_names():
        return fields
    exported = outline("", previous)
    changed = dict(fields)

    for table in ("env", "headers", "oauth"):
        if isinstance(fields.get(table), dict):
            stored = exported.get(table, {})
            as_exported = [
                name for name, value in fields[table].items() if _is_hidden(value) and value == stored.get(name)
            ]
            changed[table] = fields[table] | dict.fromkeys(as_exported, HIDDEN)
    if isinstance(fields.get("args"), list):
        shown = dict(zip(exported["args"], shown_args(previous.args), strict=True))
        changed["args"] = [shown.get(word, word) if _is_hidden(word) else word for word in fields["args"]]
    if _is_hidden(fields.get("url")) and fields["url"] == exported.get("url"):
        changed["url"] = previous.shown()["url"]
    return changed


def _note_missing_keys(
    place: str, fields: dict[str, Any], previous: ServerSpec | None, findings: Findings
) -> dict[str, Any]:
    """Note each hidden key of a server that is not stored, and give the fields with a stand-in for it."""
    changed = _note_missing_values(place, fields, previous, findings)
    if isinstance(fields.get("box"), dict):
        changed["box"] = _note_missing_commands(f"{place}.box", fields["box"], previous, findings)
    if previous:
        # In a word, `parse_spec` tells whether the stored key fits.
        return changed

    for key in ("command", "url"):
        if _is_hidden(fields.get(key)):
            changed[key] = _note_missing(f"{place}.{key}", fields[key], findings)
    if isinstance(fields.get("args"), list):
        changed["args"] = [
            _note_missing(f"{place}.args.{index}", word, findings) if _is_hidden(word) else word
            for index, word in enumerate(fields["args"])
        ]
    return changed


def _note_missing_commands(
    place: str, box: dict[str, Any], previous: ServerSpec | None, findings: Findings
) -> dict[str, Any]:
    """Do the same for the commands of a server's install."""
    changed = dict(box)
    stored = previous.box.shown_commands() if previous else {}
    for key in ("build", "setup"):
        written = box.get(key)
        words = written if isinstance(written, list) else [written]
        if any(map(_is_hidden, words)) and written != stored.get(key):
            changed[key] = _note_missing(f"{place}.{key}", HIDDEN, findings)
    return changed


def _note_missing_values(place: str, fields: dict[str, Any], stored: object, findings: Findings) -> dict[str, Any]:
    """Do the same for the `env`, the `headers` and the `oauth` of a server or of an agent's binding."""
    changed = dict(fields)
    for table in ("env", "headers", "oauth"):
        if not isinstance(fields.get(table), dict):
            continue
        stored_values = dict(getattr(stored, table, None) or {})
        changed[table] = dict(fields[table])
        for name, value in fields[table].items():
            is_kept = value == HIDDEN and stored_values.get(name) is not None
            if _is_hidden(value) and not is_kept:
                changed[table][name] = _note_missing(f"{place}.{table}.{name}", value, findings)
    return changed


def _note_missing(place: str, text: str, findings: Findings) -> str:
    findings.mistakes.append(f"{place}: this key is missing. The list has {HIDDEN}, and no such key is stored.")
    findings.lacks_keys = True
    return text.replace(HIDDEN, _MISSING_KEY)


def _is_hidden(value: object) -> bool:
    return isinstance(value, str) and HIDDEN in value
