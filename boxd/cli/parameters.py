"""Declares the arguments and options that several of the Typer commands share."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

from typer import Argument, Option

from boxd.cli.options import OptionField, ServerOptions, flags

ServerName = Annotated[str, Argument(metavar="NAME", help="The server's name.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
AsAgent = Annotated[str | None, Option(metavar="NAME", help="As this agent, with its servers and keys.")]
ServerCommand = Annotated[list[str] | None, Argument(metavar="[-- COMMAND [ARGS]...]", help="What starts the server.")]


def with_server_options(command: Callable[..., None], *, but: Collection[str] = ()) -> Callable[..., None]:
    """Give a command an option for each field of ServerOptions `but` some, and pass their values to it as `options`.

    Typer reads a command's options from its signature, so the wrapper gets a signature that lists them all.
    """
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    added = [_as_parameter(field) for field in flags() if field.name not in but]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        values = {parameter.name: given.pop(parameter.name) for parameter in added}
        command(options=ServerOptions(**dict.fromkeys(but), **values), **given)

    wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return wrapper


def _as_parameter(field: OptionField) -> inspect.Parameter:
    option = Option(*field.flag.names, metavar=field.flag.placeholder, help=field.flag.help, allow_dash=True)
    annotation = Annotated[field.annotation, option]  # type: ignore[name-defined]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
