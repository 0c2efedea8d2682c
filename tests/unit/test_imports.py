"""boxd imports only the public names of other libraries, and declares each library that it imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY = Path(__file__).parents[2]


def library_imports(source):
    """The dotted name of everything that the source imports from outside boxd and the standard library."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.partition(".")[0] not in {"boxd", *sys.stdlib_module_names}]


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


@pytest.fixture(scope="module")
def imported():
    return {name for path in (REPOSITORY / "boxd").rglob("*.py") for name in library_imports(path.read_text())}


@pytest.mark.parametrize(
    "source", ["import mcp._method", "from mcp.shared._compat import name", "def f():\n from uvicorn import _types"]
)
def test_a_private_import_is_recognised(source):
    (name,) = library_imports(source)
    assert is_private(name)


def test_nothing_private_is_imported(imported):
    assert "uvicorn" in imported
    assert [name for name in imported if is_private(name)] == []


def test_the_declared_dependencies_are_those_that_are_imported(imported):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for extra in project["optional-dependencies"].values() for line in extra]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    distributions = packages_distributions()
    # Several distributions may share one top-level package, as OpenTelemetry's do.
    providers = [set(map(canonicalize_name, distributions[name.partition(".")[0]])) for name in imported]

    assert [each for each in providers if not each & declared] == []
    assert declared - set().union(*providers) == set()
