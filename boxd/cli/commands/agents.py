"""The `boxd agent` commands."""

import asyncio
import os
import re
from collections import defaultdict
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option, Typer

from boxd.cli import output
from boxd.cli.commands.status import warn_of_damage
from boxd.cli.options import describe_unset_variable, parse_header
from boxd.cli.parameters import AsJson
from boxd.client import Box
from boxd.errors import InvalidRequestError
from boxd.model.raw import check_name

app = Typer(help="Manage the agents: selections of servers, each with processes of its own.", no_args_is_help=True)

AgentName = Annotated[str, Argument(metavar="NAME", help="The agent's name.")]
# An agent's settings for each of its servers, by the server's name.
Bindings = dict[str, dict[str, Any]]


class AgentModeOption(StrEnum):
    """The values of --mode, which decides the servers that an agent has."""

    AUTO = "auto"
    MANUAL = "manual"
    DISABLED = "disabled"


@app.command("set")
def set_(
    name: AgentName,
    mode: Annotated[
        AgentModeOption | None, Option(help="auto has every enabled server. A new agent is manual.")
    ] = None,
    server: Annotated[list[str] | None, Option(metavar="NAME", help="Name each that it is to have.")] = None,
    env: Annotated[
        list[str] | None, Option("--env", "-e", metavar="SERVER:K=V", help="Its own key. K alone passes on yours.")
    ] = None,
    headers: Annotated[
        list[str] | None, Option("--header", metavar="SERVER:K:V", help="The same, for a remote server.")
    ] = None,
    unbind: Annotated[list[str] | None, Option(metavar="NAME", help="Remove a server, with its keys.")] = None,
    enable_tool: Annotated[
        list[str] | None, Option(metavar="SERVER:TOOL", help="Name each tool of that server that it is to have.")
    ] = None,
    disable_tool: Annotated[
        list[str] | None, Option(metavar="SERVER:TOOL", help="Name each tool of that server that is hidden from it.")
    ] = None,
    all_tools: Annotated[list[str] | None, Option(metavar="SERVER", help="Undo those two for a server.")] = None,
    calls_per_minute: Annotated[str | None, Option(metavar="N|none", help="The most calls of tools a minute.")] = None,
    max_processes: Annotated[str | None, Option(metavar="N|none", help="The most processes at once.")] = None,
    max_connections: Annotated[
        str | None, Option(metavar="N|none", help="The most WebSockets and requests at once.")
    ] = None,
) -> None:
    """Save an agent, or change it. With --server, a server that is not named is switched off, and keeps its keys."""
    name = check_name(name)
    agent = _fetch_or_new(name)
    bindings: Bindings = agent["servers"]
    if mode:
        agent["mode"] = mode
    if server:
        _enable_only(bindings, [check_name(each) for each in server])

    for number, text in enumerate(env or (), 1):
        server_name, assignment = _split_off_server("--env", text)
        variable, value = _parse_variable(assignment, number)
        bindings.setdefault(server_name, {}).setdefault("env", {})[variable] = value
    for text in headers or ():
        server_name, line = _split_off_server("--header", text)
        header, value = parse_header(line)
        bindings.setdefault(server_name, {}).setdefault("headers", {})[header] = value

    for server_name in map(check_name, all_tools or ()):
        binding = _require_binding("--all-tools", agent, server_name)
        binding["enabled_tools"] = None
        binding["disabled_tools"] = None
    _set_tools(agent, "--enable-tool", "enabled_tools", enable_tool or [])
    _set_tools(agent, "--disable-tool", "disabled_tools", disable_tool or [])

    given = {"calls_per_minute": calls_per_minute, "max_processes": max_processes, "max_connections": max_connections}
    for key, value_text in given.items():
        if value_text is not None:
            agent.setdefault("limits", {})[key] = _parse_limit(key, value_text)

    for server_name in map(check_name, unbind or ()):
        if server_name not in bindings:
            raise InvalidRequestError(
                f"--unbind: {name} has no server {server_name!r}.", "`boxd agent ls` lists those it has."
            )
        del bindings[server_name]

    saved = asyncio.run(Box().put_agent(name, agent))
    output.note(f"Saved {name}, which has: {_describe_servers(saved)}. `boxd tools --agent {name}` lists its tools.")


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the agents."""
    agents = asyncio.run(Box().agents())
    if as_json:
        output.as_json(agents)
        return

    logins = _describe_logins()
    rows = [
        (
            agent["name"],
            agent["mode"],
            _describe_servers(agent),
            _describe_keys(agent),
            ", ".join(logins[agent["name"]]),
            _describe_limits(agent),
        )
        for agent in agents
    ]
    output.table(("NAME", "MODE", "SERVERS", "OWN KEYS", "LOGGED IN TO", "LIMITS AND TOOLS"), rows)
    warn_of_damage()


@app.command()
def rm(name: AgentName) -> None:
    """Remove an agent, with its keys and its tokens, and stop its processes."""
    asyncio.run(Box().remove_agent(name))
    output.note(f"Removed {name}.")


def _fetch_or_new(name: str) -> dict[str, Any]:
    for agent in asyncio.run(Box().agents()):
        if agent["name"] == name:
            return agent
    return {"servers": {}}


def _enable_only(bindings: Bindings, server_names: list[str]) -> None:
    for server_name in server_names:
        bindings.setdefault(server_name, {})
    for server_name, binding in bindings.items():
        binding["enabled"] = server_name in server_names


def _set_tools(agent: dict[str, Any], option: str, key: str, texts: list[str]) -> None:
    """Replace a list of tools in the bindings of the servers that are named. The other bindings keep theirs."""
    tools: dict[str, list[str]] = {}
    for text in texts:
        server_name, tool = _split_off_server(option, text)
        if not tool:
            raise InvalidRequestError(f"{option}: it names no tool.", "Write SERVER:TOOL.")
        tools.setdefault(server_name, []).append(tool)
    for server_name, names in tools.items():
        _require_binding(option, agent, server_name)[key] = names


def _require_binding(option: str, agent: dict[str, Any], server_name: str) -> dict[str, Any]:
    """Return a server's binding. Choosing among its tools must not give an agent a server that it does not have."""
    bindings: Bindings = agent["servers"]
    if server_name not in bindings and agent.get("mode") != AgentModeOption.AUTO:
        raise InvalidRequestError(f"{option}: the agent has no server {server_name!r}.", "Name it with --server too.")
    return bindings.setdefault(server_name, {})


def _parse_limit(key: str, text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        option = "--" + key.replace("_", "-")
        raise InvalidRequestError(f"{option}: {text!r} is not a limit.", "Give a whole number above 0, or `none`.")
    return int(text)


def _split_off_server(option: str, text: str) -> tuple[str, str]:
    """Split SERVER:REST into the server's name and the rest."""
    server_name, colon, rest = text.partition(":")
    # In K=https://host the colon belongs to the value.
    if not colon or "=" in server_name:
        raise InvalidRequestError(f"{option}: it does not say which server it is for.", "Put SERVER: before it.")
    return check_name(server_name), rest


def _parse_variable(text: str, number: int) -> tuple[str, str]:
    """Split K=V into a name and a value. K alone has the value that it has in this process."""
    name, equals, value = text.partition("=")
    if equals:
        return name, value
    if name not in os.environ:
        raise InvalidRequestError(describe_unset_variable(name, number), "Write SERVER:K=V.")
    return name, os.environ[name]


def _describe_servers(agent: dict[str, Any]) -> str:
    if agent["mode"] == AgentModeOption.AUTO:
        return "every enabled server"
    if agent["mode"] == AgentModeOption.DISABLED or not agent["servers"]:
        return "no server"
    return ", ".join(name if binding["enabled"] else f"{name} (off)" for name, binding in agent["servers"].items())


def _describe_keys(agent: dict[str, Any]) -> str:
    keys = []
    for server_name, binding in agent["servers"].items():
        keys += [f"{server_name}:{key}" for key in (*binding["env"], *binding.get("headers", ()))]
    return " ".join(keys)


def _describe_logins() -> defaultdict[str, list[str]]:
    """The servers that each agent has logged in to."""
    servers = defaultdict(list)
    for login in asyncio.run(Box().logins()):
        if login["state"] == "signed_in":
            servers[login["agent"]].append(login["server"])
        elif login["state"] == "expired":
            servers[login["agent"]].append(f"{login['server']} (expired)")
    return servers


def _describe_limits(agent: dict[str, Any]) -> str:
    """The agent's own limits, and those on the tools of its servers."""
    limits = [f"{key}={value}" for key, value in agent.get("limits", {}).items()]
    for server_name, binding in agent["servers"].items():
        if binding.get("enabled_tools") is not None:
            limits.append(f"{server_name}:only({','.join(binding['enabled_tools'])})")
        if binding.get("disabled_tools"):
            limits.append(f"{server_name}:not({','.join(binding['disabled_tools'])})")
    return " ".join(limits)
