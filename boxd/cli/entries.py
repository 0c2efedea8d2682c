"""What `import`, `wrap` and `unwrap` have in common: choosing a file's entries, and asking the user."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxd.cli import output
from boxd.editors.document import ConfigEntry, Document, Editor, parse_document, read_text, unrecognised_servers
from boxd.editors.entry import server_names
from boxd.editors.masking import without_keys
from boxd.errors import NotFoundError

File = Annotated[Path, Argument(metavar="FILE", help="A client's config file.", allow_dash=True, readable=False)]
Only = Annotated[list[str] | None, Option(metavar="NAME", help="Just this entry. Repeat it for more.")]
WhichClient = Annotated[Editor | None, Option(help="Whose file it is, where its path does not tell.")]
Workspace = Annotated[str | None, Option(metavar="DIR", help="The folder that the client has open.")]
Inputs = Annotated[list[str] | None, Option("--input", metavar="ID=VALUE", help="For VS Code's ${input:ID}.")]

WHERE_SERVERS_STAND = "They stand under mcpServers, servers, context_servers or mcp_servers."


def load(
    file: Path, only: list[str] | None, client: Editor | None = None, workspace: str | None = None
) -> tuple[Document, list[ConfigEntry]]:
    document = parse_document(read_text(file), file, client, workspace and os.path.abspath(workspace))
    names = [entry.name for entry in document.entries]
    if missing := [name for name in only or () if name not in names]:
        raise NotFoundError(f"{file} has no server named {missing[0]!r}.", f"It has: {', '.join(names) or 'none'}.")
    return document, [entry for entry in document.entries if not only or entry.name in only]


def named(document: Document, chosen: list[ConfigEntry]) -> Iterator[tuple[ConfigEntry, str]]:
    """Each chosen entry with its name in boxd, which is the same whichever others are chosen."""
    wanted = set(map(id, chosen))
    for entry, name in zip(document.entries, server_names(document.entries), strict=True):
        if id(entry) in wanted:
            yield entry, name


def report_unrecognised(document: Document, consequence: str) -> int:
    """Tells of the servers that stand where boxd does not read any, and gives their number."""
    names = unrecognised_servers(document)
    for name in names:
        output.result(" ".join(f"{name}: not recognised, so {consequence}. {WHERE_SERVERS_STAND}".splitlines()))
    return len(names)


def answers(document: Document, inputs: list[str] | None) -> dict[str, str]:
    return document.input_defaults | dict(given.partition("=")[::2] for given in inputs or ())


def report(entry: ConfigEntry, outcome: str, *details: str) -> None:
    """One line each, whatever the file's text holds. An error may quote an argument, so the entry's keys are hidden."""
    output.result(" ".join(f"{entry.name}: {without_keys(outcome, entry)}".splitlines()))
    for detail in filter(None, details):
        output.result("  " + " ".join(without_keys(detail, entry).splitlines()))


def agrees(question: str) -> bool:
    print(output.plain(f"  {question} [y/N] "), end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        output.note(answer.strip() or "(no answer)")
    return answer.strip().lower() in ("y", "yes")
