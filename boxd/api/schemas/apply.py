"""The replies about a whole list of servers and agents, and about damaged records."""

from typing import Any, Literal

from typing_extensions import TypedDict


class FieldChangeJson(TypedDict):
    """One field that differs, such as `box.memory_mb`. A value is null where it is not set, and no key is shown."""

    field: str
    old: Any
    new: Any


class RecordChangeJson(TypedDict):
    """A server or an agent that is added, changed or removed."""

    action: Literal["add", "change", "remove"]
    kind: Literal["server", "agent"]
    name: str
    fields: list[FieldChangeJson]


class ApplyReply(TypedDict):
    """What the list has changed, or would change. `digest` stands for exactly these changes."""

    changes: list[RecordChangeJson]
    warnings: list[str]
    digest: str


class ExportReply(TypedDict):
    """The saved servers and agents by their names, with `<hidden>` in the place of each key."""

    servers: dict[str, dict[str, Any]]
    agents: dict[str, dict[str, Any]]


class DamagedRecordJson(TypedDict):
    """A record of the database that cannot be read, and what to do about it."""

    kind: Literal["server", "agent", "secret", "token", "pins"]
    name: str
    message: str
    hint: str


class DamageReply(TypedDict):
    """The damaged records that have not been replaced or removed yet."""

    damaged: list[DamagedRecordJson]
