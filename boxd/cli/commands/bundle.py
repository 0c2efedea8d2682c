"""The `bundle` command, which gives the daemon an .mcpb file."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Argument

from boxd.cli import output
from boxd.client import Box


def bundle(file: Annotated[Path, Argument(metavar="FILE", help="An .mcpb file.", readable=False)]) -> None:
    """Store a bundle for a spec that names it, and print its digest. `boxd install` also makes the spec."""
    output.result(asyncio.run(Box().add_bundle(file)))
