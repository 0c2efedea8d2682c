"""Tells which published package a recipe installs, and which release of it an environment has."""

import json
import posixpath
import re
from dataclasses import dataclass

from boxd.commandline.command import Ecosystem
from boxd.policy.plan import Plan
from boxd.provision.environments import Environment, Environments
from boxd.provision.install.manifests import get_table
from boxd.provision.install.node import NodeRecipe
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.recipe import Recipe
from boxd.provision.install.settings import InstallSettings

# A package of an index, perhaps with a range of versions. A path, an address or an alias does not match.
_PUBLISHED: dict[Ecosystem, re.Pattern[str]] = {
    "python": re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)(\[[\w, .-]*\])?\s*(?P<range>[<>=!~][^@;]*)?"),
    "node": re.compile(r"(?P<name>(@[\w.-]+/)?\w[\w.-]*)(?P<range>@[^:/]*)?"),
}
# An installer's option, or a line of an .npmrc, with which a user chooses among versions.
_CHOOSES_VERSIONS = re.compile(
    r"(?m)^\s*(--)?(exclude-newer|before|min-release-age|resolution|constraint|override|build-constraint)"
)
_FIRST_NAME_OF_A_LINE = re.compile(r"(?m)^[ \t\ufeff]*(\w[\w.-]*)")
# The package's own install can write its version, and that goes into a command.
_VERSION = re.compile(r"\d[\w.!+-]{0,99}", re.ASCII)
_MAX_PACKAGE_JSON_BYTES = 1024 * 1024


@dataclass(frozen=True)
class PublishedPackage:
    """A package of an index that provides a server's program."""

    ecosystem: Ecosystem
    name: str

    async def release_in(self, environment: Environment, environments: Environments) -> str | None:
        """Return a constraint for exactly the release that is installed, or None if that cannot be told."""
        if self.ecosystem == "python":
            versions = await _python_versions(environment, environments)
            version = versions.get(_normalized(self.name))
            separator = "=="
        else:
            version = await self._npm_version(environment, environments)
            separator = "@"
        if not (version and _VERSION.fullmatch(version)):
            return None
        return f"{self.name}{separator}{version}"

    async def is_limited_by(
        self, settings: InstallSettings, environment: Environment, environments: Environments
    ) -> bool:
        """Tell whether the user's settings have a cutoff, or limit the version of a package in the environment."""
        if self.ecosystem == "node":
            return bool(settings.npm.cutoffs)
        if settings.python.cutoffs:
            return True

        # A user's constraints hold for all that they install, and so are mostly about other packages.
        limits = "\n".join((*settings.python.constraints, *settings.python.package_cutoffs))
        installed = await _python_versions(environment, environments)
        return any(_normalized(name) in installed for name in _FIRST_NAME_OF_A_LINE.findall(limits))

    async def _npm_version(self, environment: Environment, environments: Environments) -> str | None:
        path = f"{NodeRecipe.FOLDER}/node_modules/{self.name}/package.json"
        content = await environments.read_file(environment, path, _MAX_PACKAGE_JSON_BYTES)
        try:
            package = json.loads(content or b"")
        except (ValueError, RecursionError):
            return None
        return str(get_table(package).get("version"))


def find_freely_resolved_package(plan: Plan, recipe: Recipe) -> PublishedPackage | None:
    """Return the published package that a plan runs, if the installer alone chooses its dependencies.

    The result is None for a project, and for a spec that has anything to say about the versions of dependencies.
    """
    command = plan.command
    if not (command and command.tool and command.ecosystem and recipe.parts):
        return None
    if plan.constraints or plan.exclude_newer or any(map(_CHOOSES_VERSIONS.match, command.installer_options)):
        return None
    if command.file_options or command.editables or _involves_a_project(plan, recipe):
        return None

    published = _PUBLISHED[command.ecosystem]
    for package in command.packages:
        other = published.fullmatch(package)
        if other is None or other["range"]:
            return None
    tool = published.fullmatch(command.tool)
    return PublishedPackage(command.ecosystem, tool["name"]) if tool else None


def _involves_a_project(plan: Plan, recipe: Recipe) -> bool:
    """Tell whether the command runs a project's code, or the install takes more from a project than its registry."""
    if recipe.sees_project or (plan.project and plan.project.script):
        return True
    for path, content in recipe.files.items():
        if posixpath.basename(path) != ".npmrc" or _CHOOSES_VERSIONS.search(content.decode("utf-8-sig", "replace")):
            return True
    return False


async def _python_versions(environment: Environment, environments: Environments) -> dict[str, str]:
    """Return the version of each Python package in an environment, by its normalized name."""
    versions = {}
    lib = f"{PythonRecipe.FOLDER}/lib"
    for python in await environments.list_directory(environment, lib):
        for entry in await environments.list_directory(environment, f"{lib}/{python}/site-packages"):
            stem, suffix = posixpath.splitext(entry)
            if suffix == ".dist-info":
                name, _, version = stem.rpartition("-")
                versions[_normalized(name)] = version
    return versions


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
