"""Lists the commands, and makes the Typer application from them."""

from typing import Annotated

import typer

from boxd import __version__
from boxd.cli.commands import (
    agents,
    apply,
    audit,
    backup,
    bundle,
    catalog,
    console,
    daemon,
    doctor,
    editors,
    files,
    image,
    install,
    logins,
    run,
    search,
    secrets,
    servers,
    service,
    shell,
    status,
    tokens,
    tools,
)

# `boxd --help` shows them in this order, after `run`. Each function's docstring is its help text.
_COMMANDS = (
    editors.wrap,
    editors.unwrap,
    doctor.doctor,
    daemon.allow,
    console.console,
    search.search,
    search.info,
    install.install,
    servers.add,
    servers.edit,
    servers.rm,
    logins.login,
    logins.logout,
    status.ls,
    status.ps,
    status.logs,
    tools.test,
    tools.tools,
    tools.call,
    shell.shell,
    files.files,
    install.update,
    servers.restart,
    servers.enable,
    servers.disable,
    catalog.discover,
    catalog.trust,
    catalog.calls,
    editors.import_,
    editors.export,
    apply.apply,
    bundle.bundle,
    backup.backup,
    backup.restore,
    audit.audit,
    daemon.serve,
    daemon.reload,
    daemon.gc,
    daemon.shutdown,
)


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="Run stdio MCP servers in sandboxes.",
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("run", help=run.SUMMARY)(_run)
    for command in _COMMANDS:
        app.command(command.__name__.rstrip("_"))(command)

    app.add_typer(agents.app, name="agent")
    app.add_typer(secrets.app, name="secret")
    app.add_typer(tokens.app, name="token")
    app.add_typer(service.app, name="service")
    app.add_typer(image.app, name="image")
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"boxd {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Typer reads the options that stand before a command from this signature."""


def _run(words: list[str]) -> None:
    """Give `run` a place in the list of commands. `main` starts it before Typer is loaded."""
    run.run(words)
