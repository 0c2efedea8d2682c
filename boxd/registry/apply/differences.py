"""What applying a list changes, as it is shown: field by field, and with no value of a key. No I/O."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from boxd.model.agent import AgentSpec
from boxd.model.server import ServerSpec
from boxd.registry.apply.exporting import exported_agent, exported_server, written_agent, written_server

Action = Literal["add", "change", "remove"]
ListedKind = Literal["server", "agent"]
# The keys that lead to a value, from the top of a record.
_Place = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class FieldChange:
    """One field that differs, such as `box.memory_mb`. A value is None where it is not set."""

    field: str
    old: Any
    new: Any


@dataclass(frozen=True, slots=True)
class RecordChange:
    """A server or an agent that is added, changed or removed."""

    action: Action
    kind: ListedKind
    name: str
    fields: tuple[FieldChange, ...] = ()


def server_change(name: str, old: ServerSpec | None, new: ServerSpec) -> RecordChange:
    before = _Forms(written_server(old), exported_server(old)) if old else _Forms({}, {})
    after = _Forms(written_server(new), exported_server(new))
    return RecordChange("change" if old else "add", "server", name, tuple(_compare(before, after)))


def agent_change(name: str, old: AgentSpec | None, new: AgentSpec) -> RecordChange:
    before = _Forms(written_agent(old), exported_agent(old)) if old else _Forms({}, {})
    after = _Forms(written_agent(new), exported_agent(new))
    return RecordChange("change" if old else "add", "agent", name, tuple(_compare(before, after)))


def digest_of(changes: Iterable[RecordChange]) -> str:
    """Compute the digest with which an operator agrees to exactly the changes that were shown."""
    digest = hashlib.sha256()
    for change in changes:
        fields = [each.field for each in change.fields]
        digest.update(json.dumps([change.action, change.kind, change.name, fields]).encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class _Forms:
    """One record, as it is compared and as it is shown. The two have the same keys."""

    written: dict[str, Any]
    shown: dict[str, Any]


def _compare(before: _Forms, after: _Forms, place: _Place = ()) -> Iterator[FieldChange]:
    """Yield the fields that differ. An object that only one side has counts as one field."""
    for key in {**after.shown, **before.shown}:
        old = before.written.get(key)
        new = after.written.get(key)
        if old == new:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _compare(_Forms(old, before.shown[key]), _Forms(new, after.shown[key]), (*place, key))
        else:
            yield FieldChange(".".join((*place, key)), before.shown.get(key), after.shown.get(key))
