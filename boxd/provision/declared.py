"""Names the libraries that a server's command and its project's manifests ask for. Nothing is resolved."""

import contextlib
import json
import posixpath
import re
import tomllib
from collections.abc import Iterator

from boxd.errors import BoxdError
from boxd.model.hints import package_name
from boxd.policy.plan import Plan
from boxd.provision.install.manifests import Manifests, as_strings, directory_and_parents, get_table
from boxd.provision.install.recipe import make_recipe
from boxd.provision.install.requirements import decode_manifest, script_header

_NAME_AND_EXTRAS = re.compile(r"\s*(?P<name>@?[\w./-]+)\s*(\[(?P<extras>[^\]]*)\])?")


def declared_dependencies(plan: Plan) -> set[str]:
    """Return the names, as `package_name` gives them. A manifest that cannot be read gives none. This blocks.

    A requirement like `psycopg[binary]` also gives `psycopg-binary`, which is how the package of an extra is named.
    """
    if plan.command is None:
        return set()
    names = set()
    for requirement in (plan.command.tool or "", *plan.command.packages, *_project_requirements(plan)):
        found = _NAME_AND_EXTRAS.match(requirement)
        if found:
            names.add(package_name(found["name"]))
            extras = re.findall(r"[\w.-]+", found["extras"] or "")
            names.update(package_name(f"{found['name']}-{extra}") for extra in extras)
    return names


def _project_requirements(plan: Plan) -> list[str]:
    if plan.project is None:
        return []
    try:
        header = script_header(Manifests(plan.project.source), plan.project.script) if plan.project.script else None
        if header is not None:
            return as_strings(header.get("dependencies"))
        files = make_recipe(plan).files
    except BoxdError:
        return []

    own_directories = directory_and_parents(plan.project.manifest_directory)
    requirements: list[str] = []
    for path, content in files.items():
        # The other members of a workspace are other programs.
        is_own = (posixpath.dirname(path) or ".") in own_directories
        if is_own or path.endswith(".txt"):
            with contextlib.suppress(ValueError, RecursionError):
                requirements += _requirements_in(posixpath.basename(path), content)
    return requirements


def _requirements_in(file_name: str, content: bytes) -> Iterator[str]:
    """Yield what one manifest needs to run. What it needs only for development is left out."""
    text = decode_manifest(content)
    if file_name == "package.json":
        package = json.loads(text)
        yield from get_table(package, "dependencies")
        yield from get_table(package, "optionalDependencies")
    elif file_name == "pyproject.toml":
        project = tomllib.loads(text)
        yield from as_strings(get_table(project, "project").get("dependencies"))
        for name, settings in get_table(project, "tool", "poetry", "dependencies").items():
            yield f"{name}[{','.join(as_strings(get_table(settings).get('extras')))}]"
    elif file_name.endswith((".txt", ".in")):
        yield from text.splitlines()
