"""The `boxd token` commands."""

import re
import time
from typing import Annotated, Any

from typer import Argument, BadParameter, Option, Typer

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.cli.parameters import AsJson
from boxd.client import route

app = Typer(help="Manage the tokens that TCP clients need.", no_args_is_help=True)

TokenName = Annotated[str, Argument(metavar="NAME", help="A label for the token.")]

_DURATION = re.compile(r"(?P<number>[0-9]+(\.[0-9]+)?)(?P<unit>[smhd]?)")
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 24 * 3600}


@app.command()
def create(
    name: TokenName,
    admin: Annotated[bool, Option("--admin", help="Let it define servers and read logs.")] = False,
    metrics: Annotated[bool, Option("--metrics", help="Let it read /metrics, and do nothing else.")] = False,
    langbot: Annotated[bool, Option("--langbot", help="Let it be LangBot's control token, and nothing else.")] = False,
    agent: Annotated[str | None, Option(metavar="NAME", help="Let it use this agent's servers only.")] = None,
    expires_in: Annotated[
        str | None, Option(metavar="TIME", help="End it after so many seconds, or after a time like 15m, 12h or 30d.")
    ] = None,
) -> None:
    """Print a new token, which can use the saved servers. It cannot be shown again."""
    if metrics and langbot:
        raise BadParameter("A token has one scope. Give --metrics or --langbot.")

    scope = None
    if metrics:
        scope = "metrics"
    elif langbot:
        scope = "langbot"
    body: dict[str, object] = {"name": name, "admin": admin, "scope": scope, "agent": agent}
    if expires_in is not None:
        body["expires_in_sec"] = _seconds_in(expires_in)
    created = ask("POST", "/v1/tokens", body)
    output.result(created["token"])


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the tokens."""
    tokens = ask("GET", "/v1/tokens")["tokens"]
    if as_json:
        output.as_json(tokens)
    else:
        output.table(("NAME", "SCOPE", "AGENT", "CREATED", "EXPIRES"), map(_token_row, tokens))


@app.command()
def rm(name: TokenName) -> None:
    """Revoke a token, and close its connections."""
    ask("DELETE", route("tokens", name))
    output.note(f"Revoked {name}.")


def _seconds_in(duration: str) -> float:
    found = _DURATION.fullmatch(duration)
    if not found or not float(found["number"]):
        raise BadParameter("--expires-in takes a time above zero, like 900, 15m, 12h or 30d.")
    return float(found["number"]) * _SECONDS_IN[found["unit"]]


def _token_row(token: dict[str, Any]) -> list[str]:
    created = output.format_date(token["created_at"])
    return [token["name"], token["scope"], token["agent"] or "-", created, _expiry_text(token.get("expires_at"))]


def _expiry_text(expires_at: float | None) -> str:
    if expires_at is None:
        return "never"
    return "expired" if expires_at <= time.time() else output.format_time(expires_at)
