"""The commands that show how the servers stand: `ls`, `ps` and `logs`."""

import asyncio
import contextlib
import json
import shlex
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

from boxd.cli import fixes, output
from boxd.cli.connection import ask
from boxd.cli.installs.outdated import list_outdated, warn_of_its_standing
from boxd.cli.parameters import AsJson, ServerName
from boxd.client import Box, BoxError
from boxd.diagnostics import NoticeCode
from boxd.model.config import MEGABYTE

_LOGIN_STATES = {"signed_in": "logged in", "signed_out": "needs a login", "expired": "needs a new login"}


def ls(
    outdated: Annotated[
        bool, Option("--outdated", help="Ask the registry which installed ones have a newer version.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the saved servers."""
    if outdated:
        list_outdated(as_json=as_json)
        return

    servers = asyncio.run(Box().servers())
    if as_json:
        output.as_json(servers)
    elif servers:
        output.table(("NAME", "STATE", "PROFILE", "NETWORK", "COMMAND"), map(_server_row, servers))
        for server in servers:
            warn_of_its_standing(server)
    else:
        output.note("There are no servers yet. Try `boxd add time -- uvx mcp-server-time`.")
    warn_of_damage()


def warn_of_damage() -> None:
    """Name the damaged records, which lists leave out."""
    # Only an admin may ask.
    with contextlib.suppress(BoxError):
        for record in ask("GET", "/v1/damage")["damaged"]:
            output.warning(f"{record['message']} {record['hint']}")


def ps(as_json: AsJson = False) -> None:
    """List the sessions and their processes, with CPU and memory."""
    sessions = asyncio.run(Box().sessions())
    if as_json:
        output.as_json(sessions)
    elif sessions:
        rows = [row for session in sessions for row in _session_rows(session)]
        output.table(("SESSION", "PROCESS", "STATE", "CPU", "MEMORY", "SERVER"), rows)
    else:
        output.note("Nothing is running.")


def logs(
    name: ServerName,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new lines.")] = False,
    tail: Annotated[int, Option("--tail", "-n", min=0, help="How many earlier lines.")] = 200,
    as_json: AsJson = False,
) -> None:
    """Show what a server and its installs printed."""
    if follow:
        asyncio.run(_follow_log(name, tail, as_json=as_json))
        return

    entries = asyncio.run(Box().logs(name, tail=tail))
    if as_json:
        output.as_json(entries)
    else:
        for entry in entries:
            output.result(_log_line(entry))


def _server_row(server: dict[str, Any]) -> list[str]:
    # Only an admin is sent the spec.
    box = server.get("box", {})
    url = server.get("url", "").partition("?")[0]  # The query may hold a key.
    program = server.get("command") or url or box.get("image")
    words = [word for word in (program, *server.get("args", ())) if word]
    return [
        server["name"],
        _describe_state(server),
        box.get("profile", "-"),
        _describe_network(box.get("network", "-")) + _describe_ports(box.get("ports", ())),
        shlex.join(words),
    ]


def _describe_state(server: dict[str, Any]) -> str:
    state = _describe_processes(server)
    login = server["status"].get("login")
    if login in _LOGIN_STATES:
        state += f", {_LOGIN_STATES[login]}"
    notice = server["status"].get("registry_notice")
    if notice:
        state += ", deleted from the registry" if notice["code"] == NoticeCode.DELETED else ", deprecated"
    newer = server["status"].get("newer_version")
    if newer:
        state += f", {newer} available"
    day = server["status"].get("held_back_to")
    return f"{state}, dependencies as of {day}" if day else state


def _describe_processes(server: dict[str, Any]) -> str:
    running = server["status"]["processes"]
    warm = server["status"].get("warm")
    if warm and not running:
        return f"{warm} warm"

    if not server["enabled"]:
        state = "disabled"
    elif running:
        state = f"{running} running"
    else:
        state = "stopped"
    return f"{state}, {warm} warm" if warm else state


def _describe_network(setting: str | list[str]) -> str:
    if isinstance(setting, str):
        return setting
    return ",".join(setting) or "deny"


def _describe_ports(ports: Sequence[int]) -> str:
    return "".join(f", port {port}" for port in ports)


def _session_rows(session: dict[str, Any]) -> list[list[str]]:
    """Return a row for the session itself, and one for each of its processes."""
    state = "open" if session["processes"] else "idle"
    rows = [[session["id"], "-", state, *_usage_cells(session), _describe_session(session)]]
    for process in session["processes"]:
        rows.append([session["id"], process["id"], process["state"], *_usage_cells(process), process["server"]])
    return rows


def _describe_session(session: dict[str, Any]) -> str:
    kind = "private" if session["private"] else "shared"
    if session.get("shell"):
        kind = f"kept for {session['shell']}"
    elif session["agent"]:
        kind += f" of {session['agent']}"
    network = _describe_network(session["network"]) + _describe_ports(session.get("ports", ()))
    memory = f"{session['limits']['memory_mb']} MB"
    if not session["private"]:
        memory += " for each process"
    return f"({kind}, network {network}, {memory}, {session['image']})"


def _usage_cells(item: dict[str, Any]) -> list[str]:
    """Return the CPU and the memory of a session or a process."""
    if item["memory_bytes"] is None:
        return ["-", "-"]
    return [f"{item['cpu_percent']:.1f}%", f"{item['memory_bytes'] / MEGABYTE:.0f} MB"]


async def _follow_log(name: str, tail: int, *, as_json: bool) -> None:
    async for entry in Box().follow_logs(name, tail=tail):
        output.result(json.dumps(entry) if as_json else _log_line(entry))


def _log_line(entry: dict[str, Any]) -> str:
    text = fixes.text_of(entry["notice"]) if "notice" in entry else entry["text"]
    return f"{output.format_time(entry['time'])} {entry['source']:<7} {text}"
