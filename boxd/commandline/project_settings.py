"""Finds the index settings that a command would follow in a directory which its server is not given.

Their text travels in the spec's `env`. The installer takes it for a file of the project's, and the server does not get
it. `boxd run` uses this, so it must not import pydantic.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from boxd.commandline.command import Command

# The variable that holds each file.
VARIABLE_OF = {".npmrc": "BOXD_PROJECT_NPMRC", "uv.toml": "BOXD_PROJECT_UV_TOML"}


def find_settings(command: Command, here: Path) -> Path | None:
    if command.directory or command.project or command.script or command.local_tool:  # It has a project of its own.
        return None
    if command.ecosystem == "node" and command.tool:
        return _npmrc_for([command.tool, *command.packages], here)
    if command.uv_run is not None:
        nearest = next(filter(os.path.isfile, (folder / "uv.toml" for folder in (here, *here.parents))), None)
        return nearest if nearest and "index" in text_of(nearest) else None
    return None


def text_of(path: Path | str) -> str:
    """Empty if it cannot be read. The installers skip such a file too."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            return Path(path).read_text("utf-8-sig", "replace")
    return ""


def _npmrc_for(packages: Iterable[str], here: Path) -> Path | None:
    """The nearest that names the default registry, or that of one of these packages' scopes."""
    scopes = [package.partition("/")[0] for package in packages if package.startswith("@")]
    keys = ["registry", *(f"{scope}:registry" for scope in scopes)]
    names_one = re.compile(rf"^[ \t]*({'|'.join(map(re.escape, keys))})[ \t]*=", re.MULTILINE)
    projects = [folder for folder in here.parents if os.path.exists(folder / "package.json")]
    for npmrc in (folder / ".npmrc" for folder in (here, *projects)):
        if os.path.realpath(npmrc) == os.path.realpath(Path.home() / ".npmrc"):  # The daemon reads that as the user's.
            return None
        if names_one.search(text_of(npmrc)):
            return npmrc
    return None
