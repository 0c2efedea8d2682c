"""The replies about a whole list of servers and agents, and about damaged records."""

from typing import Annotated, Any, Literal

from typing_extensions import TypedDict

from boxd.api.schemas import about


class FieldChangeJson(TypedDict):
    """One field that differs. A key is shown as `<hidden>`, so the two values may look the same."""

    field: Annotated[str, about("Its place in the record, such as `box.memory_mb`.")]
    old: Annotated[Any, about("Its value before, or null if it was not set.")]
    new: Annotated[Any, about("Its value afterwards, or null if it is not set.")]


class RecordChangeJson(TypedDict):
    """A server or an agent that is added, changed or removed."""

    action: Annotated[Literal["add", "change", "remove"], about("What happens to it.")]
    kind: Annotated[Literal["server", "agent"], about("What it is.")]
    name: Annotated[str, about("Its name.")]
    fields: Annotated[list[FieldChangeJson], about("The fields that differ. A removal has none.")]


class ApplyReply(TypedDict):
    """What the list has changed, or would change."""

    changes: Annotated[list[RecordChangeJson], about("The servers, and then the agents. Empty if all is as listed.")]
    warnings: Annotated[list[str], about("Each starts with its place in the list, such as `servers.notes`.")]
    digest: Annotated[str, about("Stands for exactly these changes.")]


class ExportReply(TypedDict):
    """All that is saved, without defaults, and with `<hidden>` in the place of each key."""

    servers: Annotated[dict[str, dict[str, Any]], about("The specs, in the order of their names.")]
    agents: Annotated[dict[str, dict[str, Any]], about("The agents, in the order of their names.")]


class DamagedRecordJson(TypedDict):
    """A record of the database that cannot be read."""

    kind: Annotated[Literal["server", "agent", "secret", "token", "pins"], about("What it is a record of.")]
    name: Annotated[str, about("Its name. For pins, that of their server.")]
    message: Annotated[str, about("What is wrong.")]
    hint: Annotated[str, about("What to do about it.")]


class DamageReply(TypedDict):
    """The damage that the daemon found when it started."""

    damaged: Annotated[list[DamagedRecordJson], about("The records that have not been replaced or removed yet.")]
