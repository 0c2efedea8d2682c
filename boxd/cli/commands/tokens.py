"""`boxd token`."""

import time
from typing import Annotated

import typer

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.cli.parameters import AsJson
from boxd.client._address import route

app = typer.Typer(help="Manage the tokens that TCP clients need.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="A label for the token.")]


@app.command()
def create(
    name: Name,
    admin: Annotated[bool, typer.Option("--admin", help="Let it define servers and read logs.")] = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="Let it read /metrics, and do nothing else.")] = False,
    langbot: Annotated[
        bool, typer.Option("--langbot", help="Let it be LangBot's control token, and nothing else.")
    ] = False,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Let it use this agent's servers only.")] = None,
) -> None:
    """Print a new token, which can use the saved servers. It cannot be shown again."""
    if metrics and langbot:
        raise typer.BadParameter("A token has one scope. Give --metrics or --langbot.")
    scope = "metrics" if metrics else "langbot" if langbot else None
    wanted = {"name": name, "admin": admin, "scope": scope, "agent": agent}
    output.result(ask("POST", "/v1/tokens", wanted)["token"])


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the tokens."""
    tokens = ask("GET", "/v1/tokens")["tokens"]
    if as_json:
        return output.as_json(tokens)
    rows = [
        (token["name"], token["scope"], token["agent"] or "-", time.strftime("%F", time.localtime(token["created_at"])))
        for token in tokens
    ]
    return output.table(("NAME", "SCOPE", "AGENT", "CREATED"), rows)


@app.command()
def rm(name: Name) -> None:
    """Revoke a token, and close its connections."""
    ask("DELETE", route("tokens", name))
    output.note(f"Revoked {name}.")
