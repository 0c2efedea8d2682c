"""`boxd run`. Keep pydantic, mcp and the web stack out of its imports: an editor waits for them at every start."""

import os
import sys
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from boxd.cli import bridge, output
from boxd.cli.here import anchor
from boxd.cli.options import Command, ServerOptions, with_server_options
from boxd.errors import BoxdError, InvalidRequestError

# An entry's `env` is this process's too. These stay for the daemon that it may start, whatever the server gets.
_OURS_TOO = ("HOME", "PATH", "TZ", "LANG", "BOXD_", "XDG_")


@with_server_options
def run(
    command: Command = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="A name for its log and its kept HOME.")] = None,
    home: Annotated[str | None, Option(metavar="DIR", help="Use the daemon of this BOXD_HOME.")] = None,
    *,
    options: ServerOptions,
) -> None:
    """Be an MCP server on stdin and stdout, sandboxed: `boxd run -- COMMAND [ARGS]`, or `boxd run NAME`."""
    if home:
        os.environ["BOXD_HOME"] = os.path.expanduser(home)
        os.environ.pop("BOXD_URL", None)
    try:
        server = _server(command or [], options, name)
    except BoxdError as error:
        bridge.fail(error.as_json())
    bridge.serve(server, name)


def _server(command: list[str], options: ServerOptions, name: str | None) -> str | dict[str, Any]:
    if len(command) == 1 and "--" not in sys.argv:
        if name or any(value not in (None, [], ()) for value in vars(options).values()):
            raise InvalidRequestError(
                f"{command[0]!r} is taken for a saved server's name, and a saved server runs with its own options.",
                "Change them with `boxd edit`. If it is a command, put `--` before it.",
            )
        return command[0]
    if str(options.spec) == "-":
        raise InvalidRequestError("--spec: stdin is the server's.", "Put the spec in a file.")
    # As with `docker run -e`, a variable that a client passes on only sometimes is no error.
    if unset := [word for word in options.env or () if "=" not in word and word not in os.environ]:
        names = ", ".join(word if word.isidentifier() and word.isupper() else "one of them" for word in unset)
        output.warning(f"--env: {names} is not set here, so the server does not get it.")  # A value may stand there.
        options = replace(options, env=[word for word in options.env or () if word not in unset])
    spec = options.changes(command)
    if command:
        anchor(spec, os.getcwd())
    elif not spec.get("command") and not spec["box"].get("image"):
        raise InvalidRequestError("There is nothing to run.", "Write `boxd run -- COMMAND [ARGS]`, or `boxd run NAME`.")
    for variable in spec["env"]:
        if not variable.startswith(_OURS_TOO) and not any(
            word.startswith(f"{variable}=") for word in options.env or ()
        ):
            os.environ.pop(variable, None)
    if (zone := os.environ.get("TZ", "").removeprefix(":")) and not zone.startswith("/"):
        spec["env"].setdefault("TZ", zone)
    return spec
