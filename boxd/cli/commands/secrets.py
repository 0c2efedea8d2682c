"""The `boxd secret` commands."""

import getpass
import sys
from typing import Annotated, Any

from typer import Argument, Context, Typer

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.cli.parameters import AsJson
from boxd.client import route
from boxd.errors import InvalidRequestError
from boxd.model.base import MAX_TEXT_BYTES
from boxd.model.raw import secret_from_file

app = Typer(help="Manage the secrets that specs name as ${secret:NAME}.", no_args_is_help=True)

SecretName = Annotated[str, Argument(metavar="NAME", help="The secret's name.")]

# This leaves room for a byte order mark and a line break, and still shows that a value is too long.
_MAX_INPUT_BYTES = MAX_TEXT_BYTES + 8


# Typer's own error about an extra argument would repeat that argument, which is probably the secret.
@app.command("set", context_settings={"allow_extra_args": True})
def set_(context: Context, name: SecretName) -> None:
    """Store a secret, or replace it. It is asked for, or read from stdin without its last line break."""
    if context.args or "=" in name:
        raise InvalidRequestError(
            "A value on the command line would stay in your history, and show in the process list.",
            "Give the name alone, and type the value or send it to stdin.",
        )

    stopped = ask("POST", "/v1/secrets", {"name": name, "value": _read_value()})["stopped"]
    output.note(f"Stored {name}. Give it to a server with --env 'KEY=${{secret:{name}}}'.")
    if stopped:
        output.note(f"Processes stopped, since they had the old value: {stopped}.")


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the secrets, and the saved servers that use them."""
    secrets = ask("GET", "/v1/secrets")["secrets"]
    if as_json:
        output.as_json(secrets)
    else:
        output.table(("NAME", "SOURCE", "UPDATED", "SERVERS"), map(_secret_row, secrets))


@app.command()
def rm(name: SecretName) -> None:
    """Remove a secret, and stop the processes that have it."""
    servers_by_secret = {secret["name"]: secret["servers"] for secret in ask("GET", "/v1/secrets")["secrets"]}
    ask("DELETE", route("secrets", name))

    message = f"Removed {name}."
    if servers_by_secret.get(name):
        message += f" Until it is set again these cannot start: {', '.join(servers_by_secret[name])}."
    output.note(message)


def _read_value() -> str:
    content = getpass.getpass("Value: ").encode() if sys.stdin.isatty() else sys.stdin.buffer.read(_MAX_INPUT_BYTES)
    return secret_from_file(content, MAX_TEXT_BYTES)


def _secret_row(secret: dict[str, Any]) -> list[str]:
    return [secret["name"], secret["source"], output.format_date(secret["updated_at"]), " ".join(secret["servers"])]
