"""Presents the outcomes as a Markdown table."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from benchmarks.compatibility.trial import Outcome

TABLE_HEADER = "| Server | Index | Version | Tools | Result | boxd added |\n|---|---|---|---|---|---|"
_MAX_FAILURE_LENGTH = 300


def table_row(outcome: Outcome) -> str:
    server = outcome.server
    cells = [
        f"`{server.package}`",
        server.index,
        server.version,
        str(outcome.tool_count or "-"),
        _describe_result(outcome),
        ", ".join(outcome.additions),
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def summary(outcomes: Sequence[Outcome]) -> str:
    working = [outcome for outcome in outcomes if not outcome.failure]
    called_count = sum(1 for outcome in working if outcome.server.calls)
    return (
        f"**{len(working)} of {len(outcomes)} work.** Of those, {called_count} gave a checked result, "
        f"and {len(working) - called_count} only listed their tools."
    )


def write_docs(outcomes: Sequence[Outcome], backend: str, page: Path) -> None:
    """Replace the page's table for a backend."""
    rows = [table_row(outcome) for outcome in outcomes]
    section = "\n".join([summary(outcomes), "", TABLE_HEADER, *rows, ""])
    generated_part = re.compile(rf"(?s)(?<=<!-- {backend} -->\n).*?(?=<!-- end -->)")
    page.write_text(generated_part.sub(lambda _: section, page.read_text(), count=1))


def _describe_result(outcome: Outcome) -> str:
    server = outcome.server
    if outcome.failure:
        return f"**Fails.** {textwrap.shorten(outcome.failure, _MAX_FAILURE_LENGTH)}"
    return server.result if server.calls else f"No call. {server.why_no_call}"
