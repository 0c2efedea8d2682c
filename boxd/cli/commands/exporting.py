"""`boxd export`, and the words that start this boxd from a client's config."""

import asyncio
import os
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import tomlkit
from typer import Argument, Option

from boxd.cli import output
from boxd.cli.commands.run import PLACES
from boxd.cli.connection import ask
from boxd.client import Box
from boxd.client._address import route
from boxd.editors.document import Editor
from boxd.editors.exported import as_langbot_fields, as_spec


def export(
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="By default, every enabled server.")] = None,
    client: Annotated[Editor | None, Option(help="Write this client's form, instead of mcpServers JSON.")] = None,
    specs: Annotated[bool, Option("--specs", help="Write the specs themselves, for `boxd import` elsewhere.")] = False,
) -> None:
    """Print the config that lets a client use saved servers. No key is in it."""
    servers = [asyncio.run(Box().get(name)) for name in names] if names else asyncio.run(Box().servers())
    if client == Editor.LANGBOT:
        return output.as_json([_for_langbot(outline_of(server["name"])) for server in servers])
    if specs:
        return output.as_json(
            {"mcpServers": {server["name"]: as_spec(outline_of(server["name"])) for server in servers}}
        )
    program, *words = run_words()
    table: dict[str, dict[str, Any]] = {}
    for server in servers:
        if server["enabled"] or names:
            table[server["name"]] = {"command": program, "args": [*words, server["name"]]}
    match client:
        case Editor.CODEX:
            return output.result(tomlkit.dumps({"mcp_servers": table}).rstrip())
        case Editor.VSCODE:
            return output.as_json({"servers": {name: {"type": "stdio", **entry} for name, entry in table.items()}})
        case Editor.ZED:
            return output.as_json(
                {"context_servers": {name: {"source": "custom", **entry} for name, entry in table.items()}}
            )
    return output.as_json({"mcpServers": table})


def run_words(variables: Iterable[str] = ()) -> list[str]:
    """`boxd run`, for a client with a bare environment. It will set `variables` for that process."""
    script = os.path.join(os.path.dirname(sys.executable), "boxd")
    script = os.path.abspath(sys.argv[0]) if os.path.basename(sys.argv[0]) == "boxd" else script
    # A server's PYTHONPATH must not have boxd import the server's code, outside the sandbox.
    is_safe = os.path.isfile(script) and not any(name.startswith("PYTHON") for name in variables)
    places = {option: os.path.abspath(place) for option, name in PLACES.items() if (place := os.environ.get(name))}
    home = ["--home", places["--home"]] if "--home" in places else [word for pair in places.items() for word in pair]
    return [*([script] if is_safe else [sys.executable, "-EP", "-m", "boxd"]), "run", *home]


def outline_of(name: str) -> dict[str, Any]:
    found: dict[str, Any] = ask("GET", route("drafts/from", name))
    return found


def _for_langbot(server: dict[str, Any]) -> dict[str, Any]:
    """LangBot sandboxes its servers itself, so it gets the spec. The keys are left to fill in."""
    inner = as_langbot_fields(server)
    if "tool_timeout_sec" in server:
        inner["tool_call_timeout_sec"] = server["tool_timeout_sec"]
    if "cwd" in server:
        output.warning(f"{server['name']}: LangBot's record has no place for its cwd.")
    hides_tools = "enabled_tools" in server or bool(server.get("disabled_tools"))
    if hides_tools:
        key = "enabled_tools" if "enabled_tools" in server else "disabled_tools"
        output.warning(
            f"{server['name']}: LangBot's record has no place for its {key}, so the record is switched off. "
            "Switched on, it offers every tool."
        )
    return {
        "name": server["name"],
        "enable": server["enabled"] and not hides_tools,
        "mode": "remote" if "url" in server else "stdio",
        "extra_args": inner,
    }
