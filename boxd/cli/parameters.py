"""The parameters that several of Typer's commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from boxd.cli.options import ServerOptions, flags

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Agent = Annotated[str | None, Option(metavar="NAME", help="As this agent, with its servers and keys.")]
Command = Annotated[list[str] | None, Argument(metavar="[-- COMMAND [ARGS]...]", help="What starts the server.")]


def with_server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads a command's `options: ServerOptions` into the flags that Typer reads from its signature."""
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    spread = []
    for name, kind, flag in flags():
        option = Option(*flag.names, metavar=flag.placeholder, help=flag.help, allow_dash=True)
        spread.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])
        )

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        command(options=ServerOptions(**{each.name: given.pop(each.name) for each in spread}), **given)

    wrapper.__signature__ = inspect.Signature(own + spread)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + spread}
    return wrapper
