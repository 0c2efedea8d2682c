"""The table of commands."""

from typing import Annotated

import typer

from boxd import __version__
from boxd.cli import daemon, servers, tokens, tools

app = typer.Typer(
    help="Run stdio MCP servers in sandboxes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"boxd {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


for command in (
    *(daemon.serve, daemon.allow, servers.add, servers.edit, servers.rm, servers.ls, servers.ps, servers.logs),
    *(tools.test, tools.tools, tools.call, servers.update, servers.restart, daemon.gc, daemon.shutdown),
):
    app.command()(command)
app.add_typer(tokens.app, name="token")
app.add_typer(daemon.image, name="image")
