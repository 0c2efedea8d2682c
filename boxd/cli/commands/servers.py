"""Commands that manage servers."""

import asyncio
import json
import os
import shlex
import time
from typing import Annotated, Any

from typer import Argument, Option

from boxd.cli import fixes, output
from boxd.cli.connection import ask
from boxd.cli.options import ServerOptions
from boxd.cli.parameters import AsJson, Command, with_server_options
from boxd.client import Box
from boxd.client._address import route
from boxd.commandline.absolute_paths import make_paths_absolute
from boxd.errors import InvalidSpecError
from boxd.model.profile import NETWORKS
from boxd.model.raw import split_mount
from boxd.model.server import BoxOptions, ServerSpec

Name = Annotated[str, Argument(metavar="NAME", help="The server's name.")]
Tools = Annotated[list[str] | None, Argument(metavar="[TOOL]...", help="By the server's own names for them.")]


@with_server_options
def add(name: Name, command: Command = None, *, options: ServerOptions) -> None:
    """Save a server."""
    spec = options.changes(command)
    if command:
        make_paths_absolute(spec, os.getcwd())
    _saved(ask("PUT", route("servers", name), spec, {"If-None-Match": "*"}), spec["env"])


@with_server_options
def edit(
    name: Name,
    command: Command = None,
    unset: Annotated[list[str] | None, Option(metavar="KEY", help="Remove a key, like network or env.NAME.")] = None,
    *,
    options: ServerOptions,
) -> None:
    """Change a saved server, and stop its processes. --mount, --network HOST and other lists add to what it has."""
    stored, changes = asyncio.run(Box().get(name)), options.changes(command)
    box = changes["box"]
    if command:
        make_paths_absolute(changes, None if stored["box"].get("host_path") or stored.get("cwd") else os.getcwd())
    removed = [key.removeprefix("box.") for key in unset or ()]
    if options.constraint and "constraints" not in removed:
        box["constraints"] = list(dict.fromkeys(stored["box"].get("constraints", []) + box["constraints"]))
    for key in NETWORKS:
        if isinstance(box.get(key), list) and isinstance(stored["box"].get(key), list) and key not in removed:
            box[key][:0] = stored["box"][key]
    if options.disable_tool and "disabled_tools" not in removed:
        changes["disabled_tools"] = list(dict.fromkeys(stored.get("disabled_tools", []) + options.disable_tool))
    if options.mount and "mounts" not in removed:
        again = {split_mount(mount)[0] for mount in box["mounts"]}
        box["mounts"][:0] = [mount for mount in stored["box"].get("mounts", []) if mount["source"] not in again]
    for key in removed:
        if key.removeprefix("env.") in stored["env"] and key.startswith("env."):
            changes["env"].setdefault(key.removeprefix("env."), None)
        elif key.startswith("headers.") and key.removeprefix("headers.") in stored.get("headers", ()):
            changes.setdefault("headers", {}).setdefault(key.removeprefix("headers."), None)
        elif key in BoxOptions.model_fields:
            box.setdefault(key, None)
        elif key in ServerSpec.model_fields and key not in ("env", "box"):
            changes.setdefault(key, None)
        else:
            raise InvalidSpecError(
                f"--unset: {key!r} is not a key that can be removed.", "Name one like network, cwd or env.NAME."
            )
    _saved(asyncio.run(Box().patch(name, changes)), changes["env"])
    for key in NETWORKS:
        if key in removed and box[key] is None:
            output.note(f"Its {key} is now its profile's, which may be `on`. For none, set it to `deny`.")


def _saved(server: dict[str, Any], env: dict[str, str]) -> None:
    for notice in server["status"]["notices"]:
        output.warning(fixes.text_of(notice, env))
    output.note(f"Saved {server['name']}. Try it with `boxd test {shlex.quote(server['name'])}`.")


def enable(name: Name, tools: Tools = None) -> None:
    """Let clients use a server, or those of its tools."""
    changes: dict[str, Any] = {"enabled": True}
    if tools:
        stored = asyncio.run(Box().get(name))
        changes = {"disabled_tools": [tool for tool in stored.get("disabled_tools", ()) if tool not in tools] or None}
        if "enabled_tools" in stored:
            changes["enabled_tools"] = list(dict.fromkeys(stored["enabled_tools"] + tools))
    asyncio.run(Box().patch(name, changes))
    output.note(f"Enabled {_what(name, tools)}.")


def disable(name: Name, tools: Tools = None) -> None:
    """Hide a server, or those of its tools, and refuse calls on every route. It stops the server's processes."""
    changes: dict[str, Any] = {"enabled": False}
    if tools:
        changes = {
            "disabled_tools": list(dict.fromkeys(asyncio.run(Box().get(name)).get("disabled_tools", []) + tools))
        }
    for notice in asyncio.run(Box().patch(name, changes))["status"]["notices"]:
        output.warning(fixes.text_of(notice))
    output.note(f"Disabled {_what(name, tools)}.")


def _what(name: str, tools: list[str] | None) -> str:
    return f"{', '.join(tools)} of {name}" if tools else name


def rm(name: Name) -> None:
    """Remove a server, and stop its processes."""
    asyncio.run(Box().remove(name))
    output.note(f"Removed {name}. If it kept a HOME, that stays on disk until `boxd gc`.")


def ls(as_json: AsJson = False) -> None:
    """List the saved servers."""
    servers = asyncio.run(Box().servers())
    if as_json:
        return output.as_json(servers)
    if not servers:
        return output.note("There are no servers yet. Try `boxd add time -- uvx mcp-server-time`.")
    rows = []
    for server in servers:
        box, count = server.get("box", {}), server["status"]["processes"]
        state = "disabled" if not server["enabled"] else f"{count} running" if count else "stopped"
        if warm := server["status"].get("warm"):
            state = f"{state}, {warm} warm" if count else f"{warm} warm"
        command = shlex.join(
            filter(
                None,
                (
                    server.get("command") or _without_query(server.get("url")) or box.get("image"),
                    *server.get("args", ()),
                ),
            )
        )
        rows.append((server["name"], state, box.get("profile", "-"), _network(box.get("network", "-")), command))
    return output.table(("NAME", "STATE", "PROFILE", "NETWORK", "COMMAND"), rows)


def ps(as_json: AsJson = False) -> None:
    """List the sessions and their processes, with CPU and memory."""
    sessions = asyncio.run(Box().sessions())
    if as_json:
        return output.as_json(sessions)
    if not sessions:
        return output.note("Nothing is running.")
    rows = []
    for session in sessions:
        kind = ("private" if session["private"] else "shared") + f" of {session['agent']}" * bool(session["agent"])
        kind = f"kept for {session['shell']}" if session.get("shell") else kind
        about = (
            f"({kind}, network {_network(session['network'])}, {session['limits']['memory_mb']} MB, {session['image']})"
        )
        rows.append((session["id"], "-", "open" if session["processes"] else "idle", *_usage(session), about))
        rows += [
            (session["id"], each["id"], each["state"], *_usage(each), each["server"]) for each in session["processes"]
        ]
    return output.table(("SESSION", "PROCESS", "STATE", "CPU", "MEMORY", "SERVER"), rows)


def _without_query(url: str | None) -> str | None:
    return url and url.partition("?")[0]


def _network(setting: str | list[str]) -> str:
    return setting if isinstance(setting, str) else ",".join(setting) or "deny"


def _usage(item: dict[str, Any]) -> tuple[str, str]:
    if item["memory_bytes"] is None:
        return "-", "-"
    return f"{item['cpu_percent']:.1f}%", f"{item['memory_bytes'] / 2**20:.0f} MB"


def logs(
    name: Name,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new lines.")] = False,
    tail: Annotated[int, Option("--tail", "-n", min=0, help="How many earlier lines.")] = 200,
    as_json: AsJson = False,
) -> None:
    """Show what a server and its installs printed."""

    def show(entry: dict[str, Any]) -> None:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"]))
        text = fixes.text_of(entry["notice"]) if "notice" in entry else entry["text"]
        output.result(json.dumps(entry) if as_json else f"{when} {entry['source']:<7} {text}")

    async def keep_showing() -> None:
        async for entry in Box().follow_logs(name, tail=tail):
            show(entry)

    if follow:
        asyncio.run(keep_showing())
    elif as_json:
        output.as_json(asyncio.run(Box().logs(name, tail=tail)))
    else:
        for entry in asyncio.run(Box().logs(name, tail=tail)):
            show(entry)


def update(name: Name) -> None:
    """Resolve a server's dependencies afresh. It keeps the old ones if it does not start on the new."""
    asyncio.run(Box().update(name, on_progress=output.Progress()))
    output.note(f"Updated {name}. Processes that were running keep their versions until `boxd restart`.")


def restart(name: Name) -> None:
    """Stop a server's processes, and drop its cached lists. The next use starts a new one."""
    output.note(f"Processes of {name} stopped: {asyncio.run(Box().restart(name))}.")
