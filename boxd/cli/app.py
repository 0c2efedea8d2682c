"""The table of commands."""

from typing import Annotated

import typer

from boxd import __version__
from boxd.cli.commands import (
    agents,
    audit,
    catalog,
    console,
    daemon,
    doctor,
    exporting,
    importing,
    run,
    secrets,
    servers,
    service,
    tokens,
    tools,
    wrapping,
)


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="Run stdio MCP servers in sandboxes.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("run", help=run.SUMMARY)(_run)
    for command in (
        *(wrapping.wrap, wrapping.unwrap, doctor.doctor, daemon.allow, console.console),
        *(servers.add, servers.edit, servers.rm, servers.ls, servers.ps, servers.logs),
        *(tools.test, catalog.tools, tools.call, servers.update, servers.restart, servers.enable, servers.disable),
        *(catalog.discover, catalog.trust, catalog.calls),
        *(importing.import_, exporting.export, audit.audit, daemon.serve, daemon.reload, daemon.gc, daemon.shutdown),
    ):
        app.command(command.__name__.rstrip("_"))(command)
    app.add_typer(agents.app, name="agent")
    app.add_typer(secrets.app, name="secret")
    app.add_typer(tokens.app, name="token")
    app.add_typer(service.app, name="service")
    app.add_typer(daemon.image, name="image")
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"boxd {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _run(words: list[str]) -> None:
    """For the list of commands. `boxd run` itself is started before Typer is loaded."""
    run.run(words)
