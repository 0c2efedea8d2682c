"""`boxd secret`."""

import getpass
import sys
import time
from typing import Annotated

import typer

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.cli.parameters import AsJson
from boxd.client._address import route
from boxd.errors import InvalidRequestError
from boxd.model.base import MAX_TEXT_BYTES
from boxd.model.raw import secret_from_file

app = typer.Typer(help="Manage the secrets that specs name as ${secret:NAME}.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The secret's name.")]


@app.command("set", context_settings={"allow_extra_args": True})
def set_(context: typer.Context, name: Name) -> None:
    """Store a secret, or replace it. It is asked for, or read from stdin without its last line break."""
    if context.args or "=" in name:
        raise InvalidRequestError(
            "A value on the command line would stay in your history, and show in the process list.",
            "Give the name alone, and type the value or send it to stdin.",
        )
    given = getpass.getpass("Value: ").encode() if sys.stdin.isatty() else sys.stdin.buffer.read(MAX_TEXT_BYTES + 8)
    stopped = ask("POST", "/v1/secrets", {"name": name, "value": secret_from_file(given, MAX_TEXT_BYTES)})["stopped"]
    output.note(f"Stored {name}. Give it to a server with --env 'KEY=${{secret:{name}}}'.")
    if stopped:
        output.note(f"Processes stopped, since they had the old value: {stopped}.")


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the secrets, and the saved servers that use them."""
    secrets = ask("GET", "/v1/secrets")["secrets"]
    if as_json:
        return output.as_json(secrets)
    rows = [
        (
            each["name"],
            each["source"],
            time.strftime("%F", time.localtime(each["updated_at"])),
            " ".join(each["servers"]),
        )
        for each in secrets
    ]
    return output.table(("NAME", "SOURCE", "UPDATED", "SERVERS"), rows)


@app.command()
def rm(name: Name) -> None:
    """Remove a secret, and stop the processes that have it."""
    users = [
        server for each in ask("GET", "/v1/secrets")["secrets"] if each["name"] == name for server in each["servers"]
    ]
    ask("DELETE", route("secrets", name))
    output.note(f"Removed {name}." + f" Until it is set again these cannot start: {', '.join(users)}." * bool(users))
