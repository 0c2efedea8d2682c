"""The `boxd run` command.

An editor waits for this module's imports at every start of a server, so it does without Typer, pydantic and mcp.
"""

import argparse
import asyncio
import os
from dataclasses import fields, replace
from typing import Any, NoReturn, get_args, get_origin

from boxd.cli import bridge, output
from boxd.cli.options import OptionField, ServerOptions, flags
from boxd.cli.run_words import RunGrammar
from boxd.client import Box, BoxError, working_directory
from boxd.commandline.absolute_paths import make_paths_absolute
from boxd.errors import BoxdError, InvalidRequestError
from boxd.model.installer_variables import as_headers

SUMMARY = "Be an MCP server on stdin and stdout, sandboxed: `boxd run -- COMMAND [ARGS]`, or `boxd run NAME`."
# The variables that decide which daemon is used. Each has an option, since many editors pass on no variables.
DAEMON_VARIABLES = {"--home": "BOXD_HOME", "--xdg-config-home": "XDG_CONFIG_HOME", "--xdg-state-home": "XDG_STATE_HOME"}
# A daemon that this process starts needs the variables that begin like this, even if the server gets them too.
_KEPT_FOR_DAEMON = ("HOME", "PATH", "LANG", "BOXD_", "XDG_")
_USAGE = "boxd run [OPTIONS] -- COMMAND [ARGS]...\n       boxd run NAME"


def run(words: list[str]) -> NoReturn:
    """Stand in for the server that the words after `boxd run` describe, and exit when it does."""
    parser = _make_parser()
    grammar = _make_grammar()
    try:
        # The options before the first word choose the daemon, which may be asked what that word is.
        leading = parser.parse_args(grammar.leading_options(words))
        _choose_daemon(leading)
        split = grammar.split(words, lambda name: _is_saved(name, leading.env or []))

        arguments = parser.parse_args(split.options)
        _choose_daemon(arguments)
        options = ServerOptions(**{field.name: getattr(arguments, field.name) for field in fields(ServerOptions)})
        if split.command and words[len(split.options)] != "--":
            _warn_of_late_options(grammar.options_among(split.command))
        server = split.saved or _make_spec(split.command, options)
    except BoxError as error:
        bridge.fail(vars(error))
    except BoxdError as error:
        bridge.fail(error.as_json())

    # A daemon that runs already lacks the index settings that this command would have followed without boxd.
    bridge.serve(server, arguments.name, as_headers(os.environ), options)


class _RunParser(argparse.ArgumentParser):
    """A parser that reports a mistake like any other error of `boxd run`, so that the editor shows it."""

    def error(self, message: str) -> NoReturn:
        sentence = f"{message[:1].upper()}{message[1:]}."
        hint = "Put `--` between boxd's options and the command. `boxd run --help` lists them."
        bridge.fail(InvalidRequestError(sentence, hint).as_json(), status=2)


def _make_parser() -> argparse.ArgumentParser:
    parser = _RunParser("boxd run", _USAGE, SUMMARY, allow_abbrev=False)
    parser.add_argument("--name", help="A name for its log and its kept HOME.")
    for option, variable in DAEMON_VARIABLES.items():
        parser.add_argument(option, metavar="DIR", dest=variable, help=f"Use the daemon of this {variable}.")
    for field in flags():
        _add_option(parser, field)
    return parser


def _add_option(parser: argparse.ArgumentParser, field: OptionField) -> None:
    flag = field.flag
    value_type = get_args(field.annotation)[0]  # Each is declared as `T | None`.
    if value_type is bool:
        on, off = flag.usage.split("/")
        parser.add_argument(on, action="store_const", const=True, dest=field.name, help=flag.help)
        parser.add_argument(off, action="store_const", const=False, dest=field.name)
    elif get_origin(value_type) is list:
        (item_type,) = get_args(value_type)
        parser.add_argument(
            *flag.names, action="append", type=item_type, metavar=flag.placeholder, dest=field.name, help=flag.help
        )
    else:
        parser.add_argument(*flag.names, type=value_type, metavar=flag.placeholder, dest=field.name, help=flag.help)


def _make_grammar() -> RunGrammar:
    takes_value = dict.fromkeys(["--name", *DAEMON_VARIABLES], True)
    for field in flags():
        for names in field.flag.names:
            takes_value |= dict.fromkeys(names.split("/"), field.flag.placeholder is not None)
    return RunGrammar(takes_value, frozenset(DAEMON_VARIABLES))


def _is_saved(name: str, env_options: list[str]) -> bool:
    """Ask the daemon whether a server is saved. A daemon that starts for this must not get the server's variables."""
    passed_on = {word for word in env_options if word in os.environ and not word.startswith(_KEPT_FOR_DAEMON)}
    hidden = {variable: os.environ.pop(variable) for variable in passed_on}
    try:
        return any(server["name"] == name for server in asyncio.run(Box().servers()))
    finally:
        os.environ.update(hidden)


def _warn_of_late_options(names: list[str]) -> None:
    if names:
        output.warning(
            f"What stands after the command goes to the command, so boxd does not apply {', '.join(names)}. "
            "Put boxd's options before the command."
        )


def _choose_daemon(arguments: argparse.Namespace) -> None:
    """Turn --home and its kin into the variables by which the client finds the daemon."""
    for variable in DAEMON_VARIABLES.values():
        directory = getattr(arguments, variable)
        if directory:
            os.environ[variable] = os.path.abspath(os.path.expanduser(directory))
            os.environ.pop("BOXD_URL", None)


def _make_spec(command: list[str], options: ServerOptions) -> dict[str, Any]:
    if str(options.spec) == "-":
        raise InvalidRequestError("--spec: stdin is the server's.", "Put the spec in a file.")

    options = _without_unset_variables(options)
    spec = options.to_spec(command)
    if command:
        make_paths_absolute(spec, working_directory())
    elif not (spec.get("command") or spec.get("url") or spec["box"].get("image")):
        raise InvalidRequestError("There is nothing to run.", "Write `boxd run -- COMMAND [ARGS]`, or `boxd run NAME`.")

    _forget_servers_variables(spec, options)
    if not spec.get("url"):
        _pass_on_time_zone(spec)
    return spec


def _without_unset_variables(options: ServerOptions) -> ServerOptions:
    """Drop each `--env NAME` that is not set here. A client may pass a variable on only sometimes."""
    given = options.env or []
    unset = [word for word in given if "=" not in word and word not in os.environ]
    if not unset:
        return options

    # A word that does not look like a name may be a key that was written there by mistake.
    names = ", ".join(word if word.isidentifier() and word.isupper() else "one of them" for word in unset)
    output.warning(f"--env: {names} is not set here, so the server does not get it.")
    return replace(options, env=[word for word in given if word not in unset])


def _forget_servers_variables(spec: dict[str, Any], options: ServerOptions) -> None:
    """Take the server's variables out of this process's own.

    An editor sets an entry's `env` for `boxd run`, from where it would reach a daemon that this process starts.
    """
    set_by_option = {word.partition("=")[0] for word in options.env or () if "=" in word}
    for variable in spec["env"]:
        if variable not in set_by_option and not variable.startswith(_KEPT_FOR_DAEMON):
            os.environ.pop(variable, None)


def _pass_on_time_zone(spec: dict[str, Any]) -> None:
    zone = os.environ.get("TZ", "").removeprefix(":")
    # A zone that is given as a path names a file of the host's, which the sandbox lacks.
    if zone and not zone.startswith("/"):
        spec["env"].setdefault("TZ", zone)
