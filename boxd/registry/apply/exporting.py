"""Writes servers and agents as a list that can be kept in git: sorted, without defaults, and with no value of a key."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from boxd.editors.exported import outline
from boxd.model.agent import AgentSpec
from boxd.model.keys import HIDDEN, keys_in
from boxd.model.server import ServerSpec
from boxd.store import Snapshot

# No name tells for sure that a variable is not a key. These values cannot be one, whatever their name.
_PLAIN_VALUES = frozenset(
    ("", "0", "1", "true", "false", "yes", "no", "on", "off", "trace", "debug", "info", "warn", "warning", "error")
)


def export_text(snapshot: Snapshot, plain: Sequence[str]) -> bytes:
    """Write the whole list as JSON. This takes long, so call it in a thread."""
    # Each record is encoded by itself, since the encoder lets no other thread run meanwhile.
    servers = [_member(name, exported_server(spec, plain)) for name, spec in snapshot.servers.items()]
    agents = [_member(name, exported_agent(agent)) for name, agent in snapshot.agents.items()]
    return f'{{"servers": {{{", ".join(servers)}}}, "agents": {{{", ".join(agents)}}}}}'.encode()


def exported_server(spec: ServerSpec, plain: Sequence[str] = ()) -> dict[str, Any]:
    """Return a spec with HIDDEN in the place of each key, and with its references to secrets.

    `plain` has patterns for the names of the variables and headers that are settings, and whose values are shown.
    """
    outlined = outline("", spec)
    fields = {key: outlined[key] for key in written_server(spec)}
    if "box" in fields:
        fields["box"] = spec.box.model_dump(mode="json", exclude_defaults=True) | spec.box.shown_commands()
    for table, values in (("env", spec.env), ("headers", spec.headers)):
        if values:
            shown = {name: value for name, value in values.items() if _is_a_setting(name, value, plain)}
            fields[table] = _by_name(outlined[table] | shown)
    return fields


def exported_agent(agent: AgentSpec) -> dict[str, Any]:
    """Return an agent with HIDDEN in the place of all its values. They are a tenant's, so none counts as a setting."""
    fields = written_agent(agent)
    for binding in fields.get("servers", {}).values():
        for table in ("env", "headers"):
            if table in binding:
                binding[table] = dict.fromkeys(sorted(binding[table]), HIDDEN)
    return fields


def written_server(spec: ServerSpec) -> dict[str, Any]:
    """Return a spec without its defaults, and with its keys in the clear."""
    return spec.model_dump(mode="json", exclude_defaults=True)


def written_agent(agent: AgentSpec) -> dict[str, Any]:
    """Return an agent without its defaults, and with its keys in the clear."""
    fields = agent.model_dump(mode="json", exclude_defaults=True)
    if "servers" in fields:
        fields["servers"] = _by_name(fields["servers"])
    return fields


def _is_a_setting(name: str, value: str, plain: Sequence[str]) -> bool:
    if value.lower() in _PLAIN_VALUES:
        return True
    # In a list, such a value would be taken for a path from the list's own directory.
    if value.startswith((".", "~")):
        return False
    return any(fnmatchcase(name, pattern) for pattern in plain) and not keys_in([f"{name}={value}"])


def _by_name(table: dict[str, Any]) -> dict[str, Any]:
    return dict(sorted(table.items()))


def _member(name: str, fields: dict[str, Any]) -> str:
    return f"{json.dumps(name)}: {json.dumps(fields)}"
