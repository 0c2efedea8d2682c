"""Finds the package index settings that apply in the user's directory, when the server is not given that directory.

The text of the settings file travels in the spec's `env`. The installer treats it as a file of the project, and the
server does not get it. `boxd run` uses this module, so it must not import pydantic.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from boxd.commandline.command import Command

# The variable of `env` that carries the text of each kind of file.
VARIABLE_OF = {".npmrc": "BOXD_PROJECT_NPMRC", "uv.toml": "BOXD_PROJECT_UV_TOML"}


def find_settings(command: Command, here: Path) -> Path | None:
    """Return the `.npmrc` or the `uv.toml` whose index the command would use if it ran in `here`."""
    has_own_project = command.directory or command.project or command.script or command.local_tool
    if has_own_project:
        return None
    if command.ecosystem == "node" and command.tool:
        return _find_npmrc([command.tool, *command.packages], here)
    if command.uv_run is not None:
        return _find_uv_toml(here)
    return None


def read_settings_file(path: Path | str) -> str:
    """Return the text of a settings file. It is empty if the file cannot be read, since the installers skip those."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            return Path(path).read_text(encoding="utf-8-sig", errors="replace")
    return ""


def _find_uv_toml(here: Path) -> Path | None:
    """Return the nearest `uv.toml`, if that one mentions an index."""
    for folder in (here, *here.parents):
        path = folder / "uv.toml"
        if os.path.isfile(path):
            return path if "index" in read_settings_file(path) else None
    return None


def _find_npmrc(packages: Iterable[str], here: Path) -> Path | None:
    """Return the nearest `.npmrc` that sets the default registry, or the registry of one of these packages' scopes."""
    scopes = [package.partition("/")[0] for package in packages if package.startswith("@")]
    keys = ["registry", *(f"{scope}:registry" for scope in scopes)]
    any_key = "|".join(re.escape(key) for key in keys)
    registry_setting = re.compile(rf"^[ \t]*({any_key})[ \t]*=", re.MULTILINE)

    enclosing_projects = [folder for folder in here.parents if os.path.exists(folder / "package.json")]
    for folder in (here, *enclosing_projects):
        npmrc = folder / ".npmrc"
        # The daemon reads the one in the home directory itself, as the user's own settings.
        if os.path.realpath(npmrc) == os.path.realpath(Path.home() / ".npmrc"):
            return None
        if registry_setting.search(read_settings_file(npmrc)):
            return npmrc
    return None
