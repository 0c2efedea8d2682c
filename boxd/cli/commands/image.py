"""The `boxd image` commands."""

import asyncio
from typing import Annotated

from typer import Option, Typer

from boxd.cli import output
from boxd.cli.connection import find_daemon
from boxd.client import follow

app = Typer(help="Manage boxd's default image.", no_args_is_help=True)


@app.command()
def build(
    base: Annotated[str | None, Option(metavar="IMAGE", help="A Debian-like image to build on.")] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Install the newest system packages.")] = False,
) -> None:
    """Build the default image now. Otherwise it is built on first use."""
    body = {"base": base, "no_cache": no_cache}
    asyncio.run(follow(find_daemon(), "/v1/image/build", output.Progress(), body))
