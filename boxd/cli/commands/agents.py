"""`boxd agent`."""

import asyncio
import os
from enum import StrEnum
from typing import Annotated, Any

import typer

from boxd.cli import output
from boxd.cli.options import header
from boxd.cli.parameters import AsJson
from boxd.client import Box
from boxd.errors import InvalidRequestError
from boxd.model.raw import check_name

app = typer.Typer(
    help="Manage the agents: selections of servers, each with processes of its own.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The agent's name.")]


class Mode(StrEnum):
    AUTO = "auto"
    MANUAL = "manual"
    DISABLED = "disabled"


@app.command("set")
def set_(
    name: Name,
    mode: Annotated[Mode | None, typer.Option(help="auto has every enabled server. A new agent is manual.")] = None,
    server: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Name each that it is to have.")] = None,
    env: Annotated[
        list[str] | None,
        typer.Option("--env", "-e", metavar="SERVER:K=V", help="Its own key. K alone passes on yours."),
    ] = None,
    headers: Annotated[
        list[str] | None, typer.Option("--header", metavar="SERVER:K:V", help="The same, for a remote server.")
    ] = None,
    unbind: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Remove a server, with its keys.")] = None,
) -> None:
    """Save an agent, or change it. With --server, a server that is not named is switched off, and keeps its keys."""
    name = check_name(name)
    agent: dict[str, Any] = next(
        (each for each in asyncio.run(Box().agents()) if each["name"] == name), {"servers": {}}
    )
    bindings: dict[str, Any] = agent["servers"]
    if named := list(map(check_name, server or ())):
        bindings = {each: bindings.get(each, {}) | {"enabled": each in named} for each in (*bindings, *named)}
    for key, option, given in ("env", "--env", env), ("headers", "--header", headers):
        for text in given or ():
            target, colon, rest = text.partition(":")
            if not colon or "=" in target:
                raise InvalidRequestError(
                    f"{option}: it does not say which server it is for.", "Put SERVER: before it."
                )
            variable, value = _variable(rest) if key == "env" else header(rest)
            bindings.setdefault(check_name(target), {}).setdefault(key, {})[variable] = value
    for each in map(check_name, unbind or ()):
        if bindings.pop(each, None) is None:
            raise InvalidRequestError(
                f"--unbind: {name} has no server {each!r}.", "`boxd agent ls` lists those it has."
            )
    saved = asyncio.run(Box().put_agent(name, agent | {"servers": bindings} | ({"mode": mode} if mode else {})))
    output.note(f"Saved {name}, which has: {_servers(saved)}. `boxd tools --agent {name}` lists its tools.")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise InvalidRequestError("--env: a variable without a value must be set in this shell.", "Write SERVER:K=V.")
    return name, value if equals else os.environ[name]


def _servers(agent: dict[str, Any]) -> str:
    if agent["mode"] != "manual":
        return "every enabled server" if agent["mode"] == "auto" else "no server"
    return ", ".join(name + " (off)" * (not each["enabled"]) for name, each in agent["servers"].items()) or "no server"


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the agents."""
    agents = asyncio.run(Box().agents())
    if as_json:
        return output.as_json(agents)
    rows = []
    for agent in agents:
        bindings = agent["servers"].items()
        keys = (f"{name}:{key}" for name, each in bindings for key in (*each["env"], *each.get("headers", ())))
        rows.append((agent["name"], agent["mode"], _servers(agent), " ".join(keys)))
    return output.table(("NAME", "MODE", "SERVERS", "OWN KEYS"), rows)


@app.command()
def rm(name: Name) -> None:
    """Remove an agent, with its keys and its tokens, and stop its processes."""
    asyncio.run(Box().remove_agent(name))
    output.note(f"Removed {name}.")
