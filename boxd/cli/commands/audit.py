"""The `boxd audit` command."""

from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.cli.parameters import AsJson
from boxd.client import query

# Every entry has these keys. Its other keys depend on its event.
_COMMON_KEYS = ("time", "kind", "by", "event")


class AuditKindOption(StrEnum):
    """The values of --kind."""

    CHANGE = "change"
    PROCESS = "process"
    REFUSAL = "refusal"


def audit(
    tail: Annotated[int, Option("--tail", "-n", min=0, max=100_000, help="How many entries.")] = 200,
    kind: Annotated[AuditKindOption | None, Option(help="Only entries of this kind.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only entries that concern this agent.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, which processes started and stopped, and what was refused."""
    entries = ask("GET", f"/v1/audit{query(tail=tail, kind=kind, agent=agent)}")["audit"]
    if as_json:
        output.as_json(entries)
    else:
        output.table(("TIME", "KIND", "BY", "EVENT", "DETAILS"), map(_entry_row, entries))


def _entry_row(entry: dict[str, Any]) -> list[str]:
    details = "; ".join(f"{key}: {value}" for key, value in entry.items() if key not in _COMMON_KEYS)
    return [output.format_time(entry["time"]), entry["kind"], entry["by"], entry["event"], details]
