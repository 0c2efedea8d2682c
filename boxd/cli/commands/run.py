"""`boxd run`. An editor waits for its imports at every start, so it does without Typer, pydantic and mcp."""

import argparse
import os
from dataclasses import replace
from typing import Any, NoReturn, get_args, get_origin

from boxd.cli import bridge, output
from boxd.cli.options import ServerOptions, flags
from boxd.client._transport import working_directory
from boxd.commandline.absolute_paths import make_paths_absolute
from boxd.errors import BoxdError, InvalidRequestError
from boxd.model.installer_variables import as_headers

SUMMARY = "Be an MCP server on stdin and stdout, sandboxed: `boxd run -- COMMAND [ARGS]`, or `boxd run NAME`."
# The variables that decide which daemon is used, as options, since many editors pass on none of the user's.
PLACES = {"--home": "BOXD_HOME", "--xdg-config-home": "XDG_CONFIG_HOME", "--xdg-state-home": "XDG_STATE_HOME"}
# An entry's `env` is this process's too. These stay for the daemon that it may start, whatever the server gets.
_OURS_TOO = ("HOME", "PATH", "LANG", "BOXD_", "XDG_")


def run(words: list[str]) -> NoReturn:
    end = words.index("--") if "--" in words else len(words)
    given = vars(_parser().parse_args(words[:end]))
    saved, name = given.pop("saved"), given.pop("name")
    for variable in PLACES.values():
        if place := given.pop(variable):
            os.environ[variable] = os.path.abspath(os.path.expanduser(place))
            os.environ.pop("BOXD_URL", None)
    try:
        if saved and (words[end:] or name or any(value is not None for value in given.values())):
            raise InvalidRequestError(
                f"{saved!r} is taken for a saved server's name, and a saved server runs with its own options.",
                "Change them with `boxd edit`. If it is a command, put `--` before it.",
            )
        server = saved or _spec(words[end + 1 :], ServerOptions(**given))
    except BoxdError as error:
        bridge.fail(error.as_json())
    # A daemon that runs already lacks the index settings that this command would have followed without boxd.
    bridge.serve(server, name, as_headers(os.environ))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = "Put `--` between boxd's options and the command. `boxd run --help` lists them."
        bridge.fail(InvalidRequestError(f"{message[:1].upper()}{message[1:]}.", hint).as_json(), status=2)


def _parser() -> argparse.ArgumentParser:
    usage = "boxd run [OPTIONS] -- COMMAND [ARGS]...\n       boxd run NAME"
    parser = _Parser("boxd run", usage, SUMMARY, allow_abbrev=False)
    parser.add_argument("saved", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--name", help="A name for its log and its kept HOME.")
    for option, variable in PLACES.items():
        parser.add_argument(option, metavar="DIR", dest=variable, help=f"Use the daemon of this {variable}.")
    for name, optional, flag in flags():
        kind = get_args(optional)[0]
        if kind is bool:
            on, off = flag.usage.split("/")
            parser.add_argument(on, action="store_const", const=True, dest=name, help=flag.help)
            parser.add_argument(off, action="store_const", const=False, dest=name)
        else:
            how: dict[str, Any] = {"action": "append"} if get_origin(kind) is list else {"type": kind}
            parser.add_argument(*flag.names, metavar=flag.placeholder, dest=name, help=flag.help, **how)
    return parser


def _spec(command: list[str], options: ServerOptions) -> dict[str, Any]:
    if str(options.spec) == "-":
        raise InvalidRequestError("--spec: stdin is the server's.", "Put the spec in a file.")
    # As with `docker run -e`, a variable that a client passes on only sometimes is no error.
    if unset := [word for word in options.env or () if "=" not in word and word not in os.environ]:
        names = ", ".join(word if word.isidentifier() and word.isupper() else "one of them" for word in unset)
        output.warning(f"--env: {names} is not set here, so the server does not get it.")  # A value may stand there.
        options = replace(options, env=[word for word in options.env or () if word not in unset])
    spec = options.changes(command)
    if command:
        make_paths_absolute(spec, working_directory())
    elif not spec.get("command") and not spec.get("url") and not spec["box"].get("image"):
        raise InvalidRequestError("There is nothing to run.", "Write `boxd run -- COMMAND [ARGS]`, or `boxd run NAME`.")
    for variable in spec["env"]:
        if not variable.startswith(_OURS_TOO) and not any(
            word.startswith(f"{variable}=") for word in options.env or ()
        ):
            os.environ.pop(variable, None)
    if not spec.get("url") and (zone := os.environ.get("TZ", "").removeprefix(":")) and not zone.startswith("/"):
        spec["env"].setdefault("TZ", zone)
    return spec
