"""The `boxd search` and `boxd info` commands, which show what the MCP registry has."""

import asyncio
import math
import shutil
import sys
from typing import Annotated, Any

from typer import Argument, Option

from boxd.cli import output
from boxd.cli.parameters import AsJson
from boxd.client import Box

Json = dict[str, Any]

_MAX_DESCRIPTION_CELLS = 100
_MIN_DESCRIPTION_CELLS = 30
# A table pads each row to its longest cell, so one long version would spoil them all.
_MAX_VERSION_CELLS = 24
_DATE_CHARS = len("2026-01-31")

_Limit = Annotated[int, Option("--limit", "-n", min=1, max=500, help="How many a page has.")]
_Page = Annotated[int, Option(min=1, help="Which page to show.")]
_Refresh = Annotated[bool, Option("--refresh", help="Ask the registry even if a recent answer is cached.")]


def search(
    words: Annotated[list[str], Argument(metavar="WORDS...", help="One of them must be in the server's name.")],
    limit: _Limit = 20,
    page: _Page = 1,
    refresh: _Refresh = False,
    as_json: AsJson = False,
) -> None:
    """Find servers in the MCP registry."""
    found = asyncio.run(Box().search(" ".join(words), limit=limit, offset=(page - 1) * limit, refresh=refresh))
    _warn_if_stale(found)
    if as_json:
        output.as_json(found)
        return

    if found["entries"]:
        _print_matches(found["entries"])
        output.note("\n`boxd info NAME` shows one, and `boxd install NAME` installs it.")
    elif not found["total"]:
        output.note(f"Nothing was found in {found['registry']}. A registry searches only names, so try another word.")
    _note_what_is_left_out(found, "servers", limit, page)
    if not found["is_complete"]:
        output.note("The registry has more matches than boxd reads. To find the others, use a rarer word.")


def info(
    name: Annotated[str, Argument(metavar="NAME[@VERSION]", help="The server's name in the registry.")],
    versions: Annotated[bool, Option("--versions", help="List its versions instead.")] = False,
    limit: _Limit = 20,
    page: _Page = 1,
    refresh: _Refresh = False,
    as_json: AsJson = False,
) -> None:
    """Show a server in the MCP registry: how it can be installed, and what it will ask for."""
    name, _, version = name.partition("@")
    if versions:
        found = asyncio.run(Box().versions(name, limit=limit, offset=(page - 1) * limit, refresh=refresh))
    else:
        found = asyncio.run(Box().entry(name, version or None, refresh=refresh))

    _warn_if_stale(found)
    if as_json:
        output.as_json(found)
    elif versions:
        output.table(("VERSION", "PUBLISHED", "STATUS"), map(_version_row, found["entries"]))
        _note_what_is_left_out(found, "versions", limit, page)
        if not found["is_complete"]:
            output.note("The registry has more versions than boxd reads.")
    else:
        _print_entry(found)


def _print_matches(entries: list[Json]) -> None:
    names = [entry["name"] for entry in entries]
    versions = [_shortened(entry["version"], _MAX_VERSION_CELLS) for entry in entries]
    room = _MAX_DESCRIPTION_CELLS
    if sys.stdout.isatty():
        taken = len(f"{max('NAME', *names, key=len)}  {max('VERSION', *versions, key=len)}  ")
        room = max(shutil.get_terminal_size().columns - taken, _MIN_DESCRIPTION_CELLS)

    summaries = [_shortened(_summary(entry), room) for entry in entries]
    output.table(("NAME", "VERSION", "DESCRIPTION"), zip(names, versions, summaries, strict=True))


def _summary(entry: Json) -> str:
    if entry["status"] == "active":
        return str(entry["description"])
    return f"({entry['status']}) {entry['status_message'] or entry['description']}"


def _version_row(entry: Json) -> list[str]:
    status = _status(entry)
    if entry["is_latest"]:
        status = f"latest, {status}"
    return [output.visible_line(cell) for cell in (entry["version"], entry["published_at"][:_DATE_CHARS], status)]


def _print_entry(entry: Json) -> None:
    facts = {
        "name": entry["name"],
        "title": entry["title"],
        "description": entry["description"],
        "version": entry["version"] + (" (not the latest)" if entry["is_latest"] is False else ""),
        "status": _status(entry),
        "published": entry["published_at"][:_DATE_CHARS],
        "repository": entry["repository_url"],
        "website": entry["website_url"],
    }
    for label, text in facts.items():
        if text:
            _print_line(0, f"{label}: {text}")

    for option in entry["options"]:
        output.result("")
        _print_line(0, f"{option['kind']}: {option['identifier']} {option['version'] or ''}")
        for value in option["inputs"]:
            _print_line(2, f"{_input_heading(value)} {value['description']}")
        if not option["inputs"]:
            _print_line(2, "It asks for nothing.")
    for part in entry["unusable"]:
        output.result("")
        _print_line(0, f"boxd cannot install {part['what']}: {part['reason']}")
    output.note(f"\n`boxd info {entry['name']} --versions` lists its versions.")


def _input_heading(value: Json) -> str:
    remarks = ["required" if value["is_required"] and not value["default"] else "optional"]
    if value["is_secret"]:
        remarks.append("secret")
    if value["choices"]:
        remarks.append(f"one of {' | '.join(value['choices'])}")
    if value["default"]:
        default = value["default"]
        remarks.append(f"default {default if isinstance(default, str) else ' '.join(default)}")
    return f"{value['key']} ({', '.join(remarks)})"


def _status(entry: Json) -> str:
    return ": ".join(filter(None, (entry["status"], entry["status_message"])))


def _note_what_is_left_out(found: Json, things: str, limit: int, page: int) -> None:
    last_page = math.ceil(found["total"] / limit)
    if page < last_page:
        output.note(f"This is page {page} of {last_page}, of {found['total']} {things}. Next: --page {page + 1}")
    elif page > last_page > 0:
        output.note(f"There is no page {page}. The last is {last_page}.")
    if found["unreadable"]:
        output.warning(f"Entries that are malformed were left out: {found['unreadable']}.")


def _warn_if_stale(found: Json) -> None:
    if found["stale"]:
        minutes = math.ceil(found["stale"]["age_sec"] / 60) or 1
        output.warning(f"{found['stale']['reason']} This is its answer of {minutes} min ago.")


def _print_line(indent: int, text: str) -> None:
    output.result(" " * indent + output.visible_line(text))


def _shortened(text: str, cells: int) -> str:
    from rich.cells import cell_len, set_cell_size

    line = output.visible_line(text)
    return line if cell_len(line) <= cells else f"{set_cell_size(line, cells - 3)}..."
