"""`boxd audit`."""

import time
from enum import StrEnum
from typing import Annotated

from typer import Option

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.cli.parameters import AsJson


class AuditKindOption(StrEnum):
    CHANGE = "change"
    PROCESS = "process"
    REFUSAL = "refusal"


def audit(
    tail: Annotated[int, Option("--tail", "-n", min=0, max=100_000, help="How many entries.")] = 200,
    kind: Annotated[AuditKindOption | None, Option(help="Only entries of this kind.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, which processes started and stopped, and what was refused."""
    entries = ask("GET", f"/v1/audit?tail={tail}" + (f"&kind={kind}" if kind else ""))["audit"]
    if as_json:
        return output.as_json(entries)
    rows = []
    for entry in entries:
        when = time.strftime("%F %T", time.localtime(entry.pop("time")))
        head = when, entry.pop("kind"), entry.pop("by"), entry.pop("event")
        rows.append((*head, "; ".join(f"{key}: {value}" for key, value in entry.items())))
    return output.table(("TIME", "KIND", "BY", "EVENT", "DETAILS"), rows)
