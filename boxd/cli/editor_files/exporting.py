"""Prints saved servers in the forms that editors, LangBot and `boxd import` read."""

import asyncio
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlencode

import tomlkit

from boxd.cli import output
from boxd.cli.connection import ask, fetch_outline
from boxd.cli.editor_files.run_command import run_words
from boxd.client import Box
from boxd.editors.document import Editor
from boxd.editors.exported import as_langbot_fields, as_spec


def fetch_servers(names: list[str] | None) -> list[dict[str, Any]]:
    """Return the servers of these names, or without names every saved server."""
    if names:
        return [asyncio.run(Box().get(name)) for name in names]
    return asyncio.run(Box().servers())


def print_entries(servers: Iterable[dict[str, Any]], client: Editor | None) -> None:
    """Print a config in the client's form, in which each entry is `boxd run NAME`."""
    program, *words = run_words()
    entries = {server["name"]: {"command": program, "args": [*words, server["name"]]} for server in servers}
    match client:
        case Editor.CODEX:
            output.result(tomlkit.dumps({"mcp_servers": entries}).rstrip())
        case Editor.VSCODE:
            output.as_json({"servers": {name: {"type": "stdio", **entry} for name, entry in entries.items()}})
        case Editor.ZED:
            custom = {name: {"source": "custom", **entry} for name, entry in entries.items()}
            output.as_json({"context_servers": custom})
        case Editor.OPENCODE:
            local = {name: {"type": "local", "command": [program, *entry["args"]]} for name, entry in entries.items()}
            output.as_json({"mcp": local})
        case Editor.LIBRECHAT:
            import yaml

            output.result(yaml.safe_dump({"mcpServers": entries}, allow_unicode=True, sort_keys=False).rstrip())
        case _:
            output.as_json({"mcpServers": entries})


def print_specs(servers: Iterable[dict[str, Any]]) -> None:
    """Print the specs themselves, with a variable in the place of each key."""
    specs = {server["name"]: as_spec(fetch_outline(server["name"])) for server in servers}
    output.as_json({"mcpServers": specs})
    _warn_of_bundles(specs)


def print_list(plain: list[str]) -> None:
    """Print every server and agent as `boxd apply` takes them. `plain` names the variables that are settings."""
    listed = ask("GET", f"/v1/export?{urlencode({'plain': plain}, doseq=True, errors='replace')}")
    output.as_json(listed)
    _warn_of_bundles(listed["servers"])


def _warn_of_bundles(specs: dict[str, Any]) -> None:
    for name, spec in specs.items():
        if spec.get("box", {}).get("bundle"):
            output.warning(f"{name}: its bundle is not in this file. Another daemon gets it from `boxd bundle FILE`.")


def print_langbot_records(servers: Iterable[dict[str, Any]]) -> None:
    """Print LangBot's records. LangBot sandboxes its servers itself, so each has the spec, with its keys left empty."""
    output.as_json([_langbot_record(fetch_outline(server["name"])) for server in servers])


def _langbot_record(outline: dict[str, Any]) -> dict[str, Any]:
    name = outline["name"]
    extra_args = as_langbot_fields(outline)
    if "tool_timeout_sec" in outline:
        extra_args["tool_call_timeout_sec"] = outline["tool_timeout_sec"]
    if "cwd" in outline:
        output.warning(f"{name}: LangBot's record has no place for its cwd.")

    hides_tools = "enabled_tools" in outline or bool(outline.get("disabled_tools"))
    if hides_tools:
        key = "enabled_tools" if "enabled_tools" in outline else "disabled_tools"
        output.warning(
            f"{name}: LangBot's record has no place for its {key}, so the record is switched off. "
            "Switched on, it offers every tool."
        )
    has_bundle = bool(outline.get("box", {}).get("bundle"))
    if has_bundle:
        output.warning(f"{name}: LangBot cannot run a bundle, so the record is switched off.")
    return {
        "name": name,
        "enable": outline["enabled"] and not hides_tools and not has_bundle,
        "mode": "remote" if "url" in outline else "stdio",
        "extra_args": extra_args,
    }
