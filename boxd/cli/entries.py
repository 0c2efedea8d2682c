"""What `import`, `wrap` and `unwrap` have in common: choosing a file's entries, and asking the user."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxd.cli import output
from boxd.errors import NotFoundError
from boxd.spec.clients.document import Client, Document, Entry, parse_document, read_text

File = Annotated[Path, Argument(metavar="FILE", help="A client's config file.", allow_dash=True, readable=False)]
Only = Annotated[list[str] | None, Option(metavar="NAME", help="Just this entry. Repeat it for more.")]
WhichClient = Annotated[Client | None, Option(help="Whose file it is, where its path does not tell.")]
Workspace = Annotated[str | None, Option(metavar="DIR", help="The folder that the client has open.")]
Inputs = Annotated[list[str] | None, Option("--input", metavar="ID=VALUE", help="For VS Code's ${input:ID}.")]


def load(
    file: Path, only: list[str] | None, client: Client | None = None, workspace: str | None = None
) -> tuple[Document, list[Entry]]:
    document = parse_document(read_text(file), file, client, workspace and os.path.abspath(workspace))
    names = [entry.name for entry in document.entries]
    if missing := [name for name in only or () if name not in names]:
        raise NotFoundError(f"{file} has no server named {missing[0]!r}.", f"It has: {', '.join(names) or 'none'}.")
    return document, [entry for entry in document.entries if not only or entry.name in only]


def answers(document: Document, inputs: list[str] | None) -> dict[str, str]:
    return document.input_defaults | dict(given.partition("=")[::2] for given in inputs or ())


def report(entry: Entry, outcome: str, *details: str) -> None:
    """One line each, whatever the file's text holds."""
    output.result(" ".join(f"{entry.name}: {outcome}".splitlines()))
    for detail in filter(None, details):
        output.result("  " + " ".join(detail.splitlines()))


def agrees(question: str) -> bool:
    print(output.plain(f"  {question} [y/N] "), end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        output.note(answer.strip() or "(no answer)")
    return answer.strip().lower() in ("y", "yes")
