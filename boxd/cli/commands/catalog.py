"""The commands about what the catalog has recorded: `discover`, `trust` and `calls`."""

import asyncio
import difflib
import json
import shlex
import sys
from typing import Annotated, Any

from typer import Argument, Exit, Option

from boxd.cli import output
from boxd.cli.listings import print_lists
from boxd.cli.parameters import AsAgent, AsJson, ServerName
from boxd.client import Box


def discover(name: ServerName, agent: AsAgent = None, as_json: AsJson = False) -> None:
    """Read a server's tools, resources and prompts into the catalog afresh."""
    found = asyncio.run(Box().discover(name, agent=agent))
    if as_json:
        output.as_json(found)
        return

    resources = found["resources"] + found["resourceTemplates"]
    print_lists({"tools": found["tools"], "resources": resources, "prompts": found["prompts"]})
    warn_of_held_tools(name, found["held"])


def warn_of_held_tools(server: str, held: list[str]) -> None:
    if held:
        output.warning(f"These are new or changed, and wait for `boxd trust {server}`: {', '.join(held)}")


def trust(
    name: ServerName,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask, even on a terminal.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the difference.")] = False,
) -> None:
    """Show the tools that are new or have changed since they were pinned, and let clients have them."""
    held = asyncio.run(Box().changes(name))
    if not held["changes"]:
        output.note(f"No tool of {name} is held back. `boxd discover {shlex.quote(name)}` looks again.")
        return

    for change in held["changes"]:
        output.result(_diff(change))
    if dry_run:
        return
    if sys.stdin.isatty() and not yes and not output.confirm("Accept these?"):
        raise Exit(1)

    # With the digest, the daemon accepts only what was shown, even if the server has changed again since.
    asyncio.run(Box().trust(name, digest=held["digest"]))
    accepted = dict.fromkeys(change["tool"] for change in held["changes"])
    output.note(f"Accepted {', '.join(accepted)}.")


def calls(
    server: Annotated[str | None, Argument(metavar="[NAME]", help="Only this server's.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only this agent's.")] = None,
    tail: Annotated[int, Option("--tail", "-n", min=0, max=100_000, help="How many calls.")] = 200,
    as_json: AsJson = False,
) -> None:
    """Show the last calls of tools."""
    history = asyncio.run(Box().calls(server=server, agent=agent, tail=tail))
    if as_json:
        output.as_json(history)
    else:
        output.table(("TIME", "AGENT", "SERVER", "TOOL", "TOOK", "OUTCOME"), map(_call_row, history))


def _diff(change: dict[str, Any]) -> str:
    before = "pinned" if change["pinned"] else "not there"
    after = f"now, for {change['agent']}" if change["agent"] else "now"
    tool = change["tool"]
    return definition_diff(change["pinned"], change["offered"], f"{tool} ({before})", f"{tool} ({after})")


def definition_diff(old: object, new: object, old_label: str, new_label: str) -> str:
    """Return the difference between two definitions of a tool, with all that a model would read made visible."""
    lines = difflib.unified_diff(_definition_lines(old), _definition_lines(new), old_label, new_label, lineterm="")
    return "\n".join(lines)


def _definition_lines(definition: object) -> list[str]:
    if not definition:
        return []
    text = json.dumps(definition, indent=2, sort_keys=True, ensure_ascii=False)
    return "".join(map(_make_visible, text)).splitlines()


def _make_visible(character: str) -> str:
    """Escape a character that a terminal does not show, since a model would read it all the same."""
    if character.isprintable() or character == "\n":
        return character
    return json.dumps(character)[1:-1]


def _call_row(call: dict[str, Any]) -> list[str]:
    return [
        output.format_time(call["time"]),
        call["agent"] or "-",
        call["server"] or "-",
        call["tool"],
        f"{call['duration_ms']:.0f} ms",
        call["outcome"],
    ]
