"""The `apply` command, which makes the saved servers and agents match a file."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.cli.list_file import read_list_file
from boxd.client import query
from boxd.errors import InvalidRequestError

_SIGNS = {"add": "+", "change": "~", "remove": "-"}
_MAX_REMOVALS_NAMED = 10


def apply(
    file: Annotated[Path, Argument(metavar="FILE", help="The list, or - for stdin.", allow_dash=True, readable=False)],
    dry_run: Annotated[bool, Option("--dry-run", help="Show the diff, and change nothing.")] = False,
    prune: Annotated[bool, Option("--prune", help="Remove the servers and agents that the list lacks.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Remove them without asking.")] = False,
) -> None:
    """Make the saved servers and agents match a list, all or nothing. `boxd export --all` prints one."""
    listed = read_list_file(file)
    is_empty = not listed.get("servers") and not listed.get("agents")
    may_need_consent = prune and not yes and (is_empty or output.has_a_terminal())

    only_looks = dry_run or may_need_consent
    reply = ask("POST", f"/v1/apply{query(prune=prune, dry_run=only_looks)}", listed)
    _print_changes(reply)
    if not reply["changes"]:
        output.note("No changes.")
        return

    counts = Counter(change["action"] for change in reply["changes"])
    if dry_run:
        output.note(f"To add: {counts['add']}, to change: {counts['change']}, to remove: {counts['remove']}.")
        output.note("Nothing was changed.")
        return
    if may_need_consent:
        if counts["remove"]:
            _require_consent([change for change in reply["changes"] if change["action"] == "remove"])
        ask("POST", f"/v1/apply{query(prune=prune, digest=reply['digest'])}", listed)
    output.note(f"Added: {counts['add']}, changed: {counts['change']}, removed: {counts['remove']}.")


def _require_consent(removals: list[dict[str, Any]]) -> None:
    if not output.has_a_terminal():
        # That is what a script writes when the step before it has failed.
        raise InvalidRequestError(
            "The list is empty, so --prune would remove everything.",
            "If that is meant, add --yes. Nothing was changed.",
        )
    named = ", ".join(f"the {each['kind']} {each['name']}" for each in removals[:_MAX_REMOVALS_NAMED])
    if len(removals) > _MAX_REMOVALS_NAMED:
        named += f" and {len(removals) - _MAX_REMOVALS_NAMED} more"
    if not output.confirm_on_terminal(f"Remove {named}? Their keys and tokens go too."):
        output.note("Nothing was changed.")
        raise Exit(1)


def _print_changes(reply: dict[str, Any]) -> None:
    lines = []
    for change in reply["changes"]:
        lines.append(f"{_SIGNS[change['action']]} {change['kind']} {change['name']}")
        lines += [f"    {output.one_line(_describe_field(field))}" for field in change["fields"]]
    if lines:
        output.result("\n".join(lines))
    for warning in reply["warnings"]:
        output.warning(warning)


def _describe_field(change: dict[str, Any]) -> str:
    old = json.dumps(change["old"], ensure_ascii=False)
    new = json.dumps(change["new"], ensure_ascii=False)
    if change["old"] is None:
        return f"+ {change['field']}: {new}"
    if change["new"] is None:
        return f"- {change['field']}: {old}"
    if old == new:
        return f"~ {change['field']}: {new}, with another value"
    return f"~ {change['field']}: {old} -> {new}"
