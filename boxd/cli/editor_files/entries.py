"""What `import`, `wrap` and `unwrap` share: the file with its chosen entries, and the report on each entry."""

import os
from collections.abc import Iterator
from pathlib import Path

from boxd.cli import fixes, output
from boxd.cli.editor_files.lookup import Lookups
from boxd.client import BoxError
from boxd.diagnostics import SpecChange
from boxd.editors.document import (
    WHERE_SERVERS_STAND,
    ConfigEntry,
    Editor,
    parse_document,
    read_file,
    unrecognised_servers,
)
from boxd.editors.entry import server_names
from boxd.editors.masking import without_keys
from boxd.errors import BoxdError, InvalidConfigError, NotFoundError


class EditorFile:
    """An editor's config file as a command has read it, with the entries that --only chooses."""

    def __init__(
        self,
        path: Path,
        only: list[str] | None,
        client: Editor | None = None,
        workspace: str | None = None,
        inputs: list[str] | None = None,
        lookups: Lookups | None = None,
    ) -> None:
        self.path = path
        # None if no package index is to be asked about its entries.
        self.lookups = lookups
        self._only = only or []
        if workspace:
            workspace = os.path.abspath(workspace)
        content = read_file(path)
        self.encoding = content.encoding
        self.document = parse_document(content.text, path, client, workspace)

        names = [entry.name for entry in self.document.entries]
        for name in self._only:
            if name not in names:
                raise NotFoundError(f"{path} has no server named {name!r}.", f"It has: {', '.join(names) or 'none'}.")
        self.entries = [entry for entry in self.document.entries if self._is_chosen(entry)]

        # The value of each ${input:ID}, by its id.
        self.inputs = dict(self.document.input_defaults)
        for text in inputs or ():
            input_id, _, value = text.partition("=")
            self.inputs[input_id] = value

    def require_entries(self, consequence: str) -> None:
        """Raise if the file has no entry. `consequence` ends the error's sentence."""
        if not self.entries:
            raise InvalidConfigError(
                f"{self.path} has no servers that boxd recognises, so {consequence}.", WHERE_SERVERS_STAND
            )

    def named_entries(self) -> Iterator[tuple[ConfigEntry, str]]:
        """Yield each chosen entry with its name in boxd, which is the same whichever others are chosen."""
        for entry, name in zip(self.document.entries, server_names(self.document.entries), strict=True):
            if self._is_chosen(entry):
                yield entry, name

    def report_unrecognised(self, consequence: str) -> int:
        """Report the servers that stand where boxd does not read any, and return their number.

        With --only, the user has not asked for them, and so there are none.
        """
        names = [] if self._only else unrecognised_servers(self.document)
        for name in names:
            output.result(_on_one_line(f"{name}: not recognised, so {consequence}. {WHERE_SERVERS_STAND}"))
        return len(names)

    def _is_chosen(self, entry: ConfigEntry) -> bool:
        return not self._only or entry.name in self._only


def report(entry: ConfigEntry, outcome: str, *details: str) -> None:
    """Print what became of an entry, with an indented line for each detail that is not empty.

    An error may quote an argument, so the entry's keys are hidden.
    """
    output.result(_on_one_line(f"{entry.name}: {without_keys(outcome, entry)}"))
    for detail in details:
        if detail:
            output.result("  " + _on_one_line(without_keys(detail, entry)))


def hint_for_refusal(error: BoxdError | BoxError, how_to_pass_options: str) -> str:
    """Return the hint for a refused entry. `import` and `wrap` take no server options, so it says what does."""
    hint = fixes.hint_for_exception(error)
    if any(isinstance(fix, SpecChange) for fix in fixes.fixes_of_exception(error)):
        hint += f" {how_to_pass_options}"
    return hint


def affects_every_entry(error: BoxdError | BoxError) -> bool:
    """Return whether an error is about the way to the daemon, so that trying the next entry is pointless."""
    return error.code in ("daemon_unavailable", "forbidden", "unauthorized")


def _on_one_line(text: str) -> str:
    """Join the lines of a text, so that a name in the file cannot pass for a line of the report."""
    return " ".join(text.splitlines())
