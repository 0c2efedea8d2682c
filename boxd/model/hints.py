"""Looks up what well-known servers and libraries need, as listed in hints.toml and dependency_hints.toml."""

import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from boxd.model.base import Model
from boxd.model.software import NodeVersion, PackageNames, PythonVersion

# The version, the extras or the tag that follows a name. The `@` at the start of an npm scope is not one.
_AFTER_THE_NAME = re.compile(r"(?<=.)[@\[<>=~!:; ].*", re.DOTALL)


class DataFile(Model):
    """A file in which a server keeps data, and the environment variable that tells it where the file is."""

    variable: str
    file: str


class Software(Model):
    """The `box` options that give a server the software that it needs."""

    browser: bool = False
    packages: PackageNames = []
    python: PythonVersion | None = None
    node: NodeVersion | None = None
    build: str | None = None
    setup: str | None = None


class Hint(Software):
    """What one well-known server needs. The top of hints.toml explains each field."""

    names: list[str] = []
    writes: bool = False
    folder: Literal["read", "write"] | None = None
    hosts: list[str] = []
    port: int | None = None
    port_variables: list[str] = []
    git_identity: bool = False
    data: DataFile | None = None
    remote_browser_options: list[str] = []
    note: str | None = None


class DependencyHint(Software):
    """What a server needs if it depends on a certain library. The top of dependency_hints.toml explains each field."""

    pypi: list[str] = []
    npm: list[str] = []
    unless: list[str] = []
    optional: bool = False


def package_name(spelling: str) -> str:
    """Return a package's name without its version, and in one form of the several that PyPI takes for the same."""
    return re.sub("[-_.]+", "-", _AFTER_THE_NAME.sub("", spelling)).lower()


def hint_for(spellings: Iterable[str]) -> Hint:
    """Return the hint for the first of these names that is a well-known server, or an empty hint if none is."""
    for spelling in spellings:
        hint = _hints_by_name().get(package_name(spelling))
        if hint:
            return hint
    return Hint()


@functools.cache
def dependency_hints() -> list[DependencyHint]:
    """Return the hints for all well-known libraries."""
    return [DependencyHint.model_validate(table) for table in _read("dependency_hints.toml")["libraries"]]


@functools.cache
def _hints_by_name() -> dict[str, Hint]:
    hints = [Hint.model_validate(table) for table in _read("hints.toml")["servers"]]
    return {package_name(name): hint for hint in hints for name in hint.names}


def _read(file_name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(file_name).read_text("utf-8"))
