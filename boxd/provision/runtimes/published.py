"""Reads which version of its runtime a published package asks for, from the environment that it is installed in."""

import json
import posixpath
import re
from email.parser import BytesHeaderParser
from typing import Any

from packaging.utils import canonicalize_name

from boxd.commandline.command import Command
from boxd.commandline.node_launchers import npm_name
from boxd.model.config import MEGABYTE
from boxd.provision.environments import Environment, Environments
from boxd.provision.install.manifests import get_table
from boxd.provision.install.node import NodeRecipe
from boxd.provision.install.python import PythonRecipe
from boxd.provision.runtimes.needs import RuntimeNeed
from boxd.provision.runtimes.versions import npm_range, python_range

_SOURCE = "the package"
_PYTHON_NAME = re.compile(r"[\w.-]+(?=$|[\s\[<>=!~@;])")
_NPM_NAME = re.compile(r"(@\w[\w.-]*/)?\w[\w.-]*")


async def published_need(environments: Environments, environment: Environment, command: Command) -> RuntimeNeed | None:
    """Return what the package of `uvx` or `npx` asks for. None if it asks for nothing, or in words that are not valid.

    npm only warns of `engines`, and uv ignores an upper bound, so an install that worked says little.
    """
    try:
        if command.ecosystem == "python":
            text = await _requires_python(environments, environment, command)
            return RuntimeNeed("python", python_range(text), _SOURCE, yields_to_the_option=True) if text else None
        text = await _engines_node(environments, environment, command)
        return RuntimeNeed("node", npm_range(text), _SOURCE, yields_to_the_option=True) if text else None
    except (ValueError, RecursionError):
        return None


async def _requires_python(environments: Environments, environment: Environment, command: Command) -> str | None:
    packages = f"{PythonRecipe.FOLDER}/lib/python{environment.layout.venv_release}/site-packages"
    entries = await environments.list_directory(environment, packages)
    name = _PYTHON_NAME.match(command.tool or "")

    for folder in (f"{packages}/{entry}" for entry in entries if entry.endswith(".dist-info")):
        if name and "://" not in (command.tool or ""):
            is_the_tool = canonicalize_name(posixpath.basename(folder).partition("-")[0]) == canonicalize_name(name[0])
        else:
            # An installer leaves this file for a package that was asked for by its address.
            is_the_tool = await environments.read_file(environment, f"{folder}/direct_url.json", 1) is not None
        if is_the_tool:
            metadata = await environments.read_file(environment, f"{folder}/METADATA", MEGABYTE)
            return str(BytesHeaderParser().parsebytes(metadata or b"").get("Requires-Python", ""))
    return None


async def _engines_node(environments: Environments, environment: Environment, command: Command) -> str | None:
    async def read_package(directory: str) -> dict[str, Any]:
        path = posixpath.normpath(f"{NodeRecipe.FOLDER}/{directory}/package.json")
        return get_table(json.loads(await environments.read_file(environment, path, MEGABYTE) or b"{}"))

    installed = list(get_table(await read_package("."), "dependencies"))
    # With `npx -p node@22`, the command brings a Node of its own choice.
    if not installed or "node" in installed:
        return None
    name = npm_name(command.tool or "")
    if name not in installed:
        # The package was asked for by its address.
        name = installed[0]
    if not _NPM_NAME.fullmatch(name):
        return None

    text = get_table(await read_package(f"node_modules/{name}"), "engines").get("node")
    return text if isinstance(text, str) else None
