"""The `boxd token` commands."""

from typing import Annotated, Any

from typer import Argument, BadParameter, Option, Typer

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.cli.parameters import AsJson
from boxd.client import route

app = Typer(help="Manage the tokens that TCP clients need.", no_args_is_help=True)

TokenName = Annotated[str, Argument(metavar="NAME", help="A label for the token.")]


@app.command()
def create(
    name: TokenName,
    admin: Annotated[bool, Option("--admin", help="Let it define servers and read logs.")] = False,
    metrics: Annotated[bool, Option("--metrics", help="Let it read /metrics, and do nothing else.")] = False,
    langbot: Annotated[bool, Option("--langbot", help="Let it be LangBot's control token, and nothing else.")] = False,
    agent: Annotated[str | None, Option(metavar="NAME", help="Let it use this agent's servers only.")] = None,
) -> None:
    """Print a new token, which can use the saved servers. It cannot be shown again."""
    if metrics and langbot:
        raise BadParameter("A token has one scope. Give --metrics or --langbot.")

    scope = None
    if metrics:
        scope = "metrics"
    elif langbot:
        scope = "langbot"
    created = ask("POST", "/v1/tokens", {"name": name, "admin": admin, "scope": scope, "agent": agent})
    output.result(created["token"])


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the tokens."""
    tokens = ask("GET", "/v1/tokens")["tokens"]
    if as_json:
        output.as_json(tokens)
    else:
        output.table(("NAME", "SCOPE", "AGENT", "CREATED"), map(_token_row, tokens))


@app.command()
def rm(name: TokenName) -> None:
    """Revoke a token, and close its connections."""
    ask("DELETE", route("tokens", name))
    output.note(f"Revoked {name}.")


def _token_row(token: dict[str, Any]) -> list[str]:
    return [token["name"], token["scope"], token["agent"] or "-", output.format_date(token["created_at"])]
