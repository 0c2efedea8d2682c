"""Commands about the catalog: its tools, trust in them, and the calls that were made."""

import asyncio
import difflib
import json
import shlex
import sys
import time
from typing import Annotated, Any

from typer import Argument, Exit, Option

from boxd.cli import entries, fixes, output
from boxd.cli.commands.servers import Name
from boxd.cli.commands.tools import list_own_tools, show_lists, summary
from boxd.cli.parameters import Agent, AsJson
from boxd.client import Box


def tools(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A server. Without one, the whole catalog.")] = None,
    agent: Agent = None,
    format_name: Annotated[
        str | None, Option("--format", metavar="FORMAT", help="Print them for openai, anthropic, gemini and so on.")
    ] = None,
    wait: Annotated[float | None, Option(metavar="SECONDS", min=0, help="For servers that are slow to start.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the catalog's tools, or start one server and list its own."""
    if name and not format_name:
        return list_own_tools(name, agent, as_json)
    found = asyncio.run(
        Box().catalog(format=format_name or "mcp", agent=agent, servers=[name] if name else None, wait=wait)
    )
    if as_json or format_name:
        output.as_json(found["tools"])
    else:
        output.table(("NAME", "DESCRIPTION"), map(summary, found["tools"]))
    for notice in found["notices"]:
        output.warning(fixes.text_of(notice))
    return None


def discover(name: Name, agent: Agent = None, as_json: AsJson = False) -> None:
    """Read a server's tools, resources and prompts into the catalog afresh."""
    found = asyncio.run(Box().discover(name, agent=agent))
    if as_json:
        return output.as_json(found)
    resources = found["resources"] + found["resourceTemplates"]
    show_lists({"tools": found["tools"], "resources": resources, "prompts": found["prompts"]})
    if found["held"]:
        output.warning(f"These are new or changed, and wait for `boxd trust {name}`: {', '.join(found['held'])}")
    return None


def trust(
    name: Name,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask, even on a terminal.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the difference.")] = False,
) -> None:
    """Show the tools that are new or have changed since they were pinned, and let clients have them."""
    held = asyncio.run(Box().changes(name))
    if not held["changes"]:
        return output.note(f"No tool of {name} is held back. `boxd discover {shlex.quote(name)}` looks again.")
    for change in held["changes"]:
        whose = f", for {change['agent']}" if change["agent"] else ""
        labels = f"{change['tool']} ({'pinned' if change['pinned'] else 'not there'})", f"{change['tool']} (now{whose})"
        lines = difflib.unified_diff(_lines(change["pinned"]), _lines(change["offered"]), *labels, lineterm="")
        output.result("\n".join(lines))
    if dry_run:
        return None
    if sys.stdin.isatty() and not yes and not entries.agrees("Accept these?"):
        raise Exit(1)
    asyncio.run(Box().trust(name, digest=held["digest"]))
    return output.note(f"Accepted {', '.join(dict.fromkeys(change['tool'] for change in held['changes']))}.")


def _lines(definition: object) -> list[str]:
    """A character that a terminal does not show, and a model would read, is written as its escape."""
    text = json.dumps(definition, indent=2, sort_keys=True, ensure_ascii=False) if definition else ""
    return "".join(char if char.isprintable() or char == "\n" else json.dumps(char)[1:-1] for char in text).splitlines()


def calls(
    server: Annotated[str | None, Argument(metavar="[NAME]", help="Only this server's.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only this agent's.")] = None,
    tail: Annotated[int, Option("--tail", "-n", min=0, max=100_000, help="How many calls.")] = 200,
    as_json: AsJson = False,
) -> None:
    """Show the last calls of tools."""
    found = asyncio.run(Box().calls(server=server, agent=agent, tail=tail))
    if as_json:
        return output.as_json(found)
    return output.table(("TIME", "AGENT", "SERVER", "TOOL", "TOOK", "OUTCOME"), map(_row, found))


def _row(call: dict[str, Any]) -> tuple[str, ...]:
    when, took = time.strftime("%F %T", time.localtime(call["time"])), f"{call['duration_ms']:.0f} ms"
    return when, call["agent"] or "-", call["server"] or "-", call["tool"], took, call["outcome"]
