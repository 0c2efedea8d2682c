"""Makes the recipe of a plan, and the two digests by which an installed environment is found again.

The *request digest* covers what the spec asks for. The *recipe digest* also covers what the project's manifests say.
Both are stored, so the values that go into them, their order and the names of their fields must never change. If they
did, an upgrade of boxd would move every server to new versions of its dependencies.
"""

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any
from urllib.parse import urlsplit

from boxd.commandline.command import Ecosystem
from boxd.errors import InstallFailedError, InvalidSpecError
from boxd.model.hosts import LOCALHOST
from boxd.model.server import NPM_CONSTRAINT
from boxd.policy.plan import Plan
from boxd.policy.project import relative_to
from boxd.provision.install.manifests import Manifests
from boxd.provision.install.node import NodeRecipe, make_node_recipe
from boxd.provision.install.project_indexes import project_indexes
from boxd.provision.install.python import PythonRecipe, make_python_recipe
from boxd.provision.install.settings import InstallSettings
from boxd.provision.install.setup import SetupRecipe, make_setup_recipe

RecipePart = PythonRecipe | NodeRecipe

_DIGEST_CHARS = 32
# A ${NAME} in an .npmrc. The form ${NAME?} is not matched, since that variable may be unset.
_REQUIRED_VARIABLE = re.compile(rb"\$\{(\w+)\}")
# Every sandbox has these variables.
_ALWAYS_SET = {"HOME", "PATH"}


@dataclass(frozen=True)
class Recipe:
    """Everything that determines an environment, except for the image."""

    # What to install for each ecosystem, and then the setup. A recipe with no parts installs nothing.
    parts: tuple[RecipePart | SetupRecipe, ...]
    # The manifests as the installer gets them, by their paths in the project.
    files: dict[str, bytes]
    # Whether the installer needs the whole project too.
    sees_project: bool
    # Plans whose recipes have the same digest can share an environment.
    digest: str

    @property
    def ecosystems(self) -> set[Ecosystem]:
        """The ecosystems that have something to install. A setup may install for either."""
        if any(isinstance(part, SetupRecipe) for part in self.parts):
            return {"python", "node"}
        return {part.ECOSYSTEM for part in self.parts if part.ECOSYSTEM}


def make_recipe(plan: Plan, *, only_npm: bool = False) -> Recipe:
    """Make the recipe from the project's manifests as they are now. This reads files, so call it in a thread.

    With `only_npm`, npm installs even a project that is made for pnpm or Yarn.
    """
    manifests = Manifests(plan.project.source if plan.project else None)
    parts = _read_parts(plan, manifests, only_npm=only_npm)
    if parts:
        _check_constraints(plan, parts)

    setup = make_setup_recipe(plan, manifests)
    all_parts = (*parts, setup) if setup else tuple(parts)
    digest = _recipe_digest(plan, all_parts, manifests)
    return Recipe(all_parts, manifests.files, manifests.sees_project, digest)


def _read_parts(plan: Plan, manifests: Manifests, *, only_npm: bool) -> list[RecipePart]:
    command = plan.command
    if not command or (plan.project and plan.project.has_its_dependencies):
        return []

    # The command's working directory, relative to the project.
    cwd = "."
    if plan.project and plan.cwd:
        cwd = relative_to(plan.project.source, plan.cwd) or "."

    # A command of no known ecosystem, such as a shell script, may need both.
    parts: list[RecipePart | None] = []
    if command.ecosystem in ("python", None):
        parts.append(make_python_recipe(plan, command, manifests, cwd))
    if command.ecosystem in ("node", None):
        parts.append(make_node_recipe(plan, command, manifests, cwd, only_npm=only_npm))
    return [part for part in parts if part is not None]


def _check_constraints(plan: Plan, parts: Sequence[RecipePart]) -> None:
    """Refuse a constraint that no installer would apply."""
    ecosystems = {part.ECOSYSTEM for part in parts}
    for constraint in plan.constraints:
        ecosystem = "node" if NPM_CONSTRAINT.fullmatch(constraint) else "python"
        if ecosystem not in ecosystems:
            raise InvalidSpecError(
                f"box.constraints: {constraint!r} is written for a package manager that this server does not use.",
                "Write 'name<2' for Python, and 'name@<2' for npm.",
                phase="install",
            )


def check_settings(recipe: Recipe, settings: InstallSettings) -> None:
    """Raise if a setting that this recipe depends on cannot be followed, since another index must never stand in."""
    for part in recipe.parts:
        if isinstance(part, NodeRecipe):
            _check_npm_variables(recipe, part, settings)
        elif isinstance(part, PythonRecipe) and settings.python.problems:
            raise settings.python.problems[0]


def _check_npm_variables(recipe: Recipe, part: NodeRecipe, settings: InstallSettings) -> None:
    """Raise if a variable is missing for the default registry, or for that of a scope that the recipe mentions."""
    manifests = [content for path, content in recipe.files.items() if path.endswith(".json")]
    tools = [tool.encode() for tool in part.tools]
    mentioned = b" ".join(manifests + tools)

    for unset in settings.npm.unset:
        if unset.scope is None or f"{unset.scope}/".encode() in mentioned:
            raise InstallFailedError(unset.message, unset.hint)


def check_that_no_index_was_skipped(recipe: Recipe, refused_hosts: Collection[str]) -> None:
    """Fail an install that has finished, if the gate refused it an index that the project names.

    pip goes on without an extra index that it cannot reach, and takes public packages of the same names.
    """
    for index in project_indexes(recipe.files):
        try:
            host = urlsplit(index.url).hostname
        except ValueError:
            continue

        # The gate reports the loopback address by its name.
        if host == str(LOCALHOST):
            host = "localhost"
        if host in refused_hosts:
            raise InstallFailedError(
                f"The install could not reach the index that {index.path} names.",
                "The log has the command that allows its host.",
            )


def unset_npmrc_variables(recipe: Recipe, settings: InstallSettings) -> list[str]:
    """Return the variables that a project's .npmrc refers to and that the installer lacks.

    A project gets none of the host's variables, so only the operator can set them.
    """
    needed: set[str] = set()
    for path, content in recipe.files.items():
        if path.endswith(".npmrc"):
            needed.update(name.decode() for name in _REQUIRED_VARIABLE.findall(content))
    return sorted(needed - settings.env.keys() - _ALWAYS_SET)


def request_digest(plan: Plan) -> str:
    """Return a digest of what the spec asks to have installed. No file in the project can change it."""
    command = None
    if plan.command:
        # The server's own arguments have no effect on what is installed.
        command = replace(plan.command, argv=plan.command.argv[:1], script_index=None, interpreter=None)
        command = replace(command, env_files=(), manager=None)

    project = None
    if plan.project:
        project = [
            plan.project.source.resolved,
            plan.project.live,
            plan.project.manifest_directory,
            plan.project.script,
        ]

    values: list[object] = [command, project, plan.constraints, plan.exclude_newer]
    # The logins count too, so that what one tenant's login fetched is never served to another.
    for installer_env in plan.installer_env.values():
        values.append(installer_env.variables)
    if plan.project_settings:
        values.append(plan.project_settings)
    if plan.setup:
        values.append({"setup": plan.setup})
    if plan.users_variables:
        values.append(dict(plan.users_variables))
    return _digest(values)


def _recipe_digest(plan: Plan, parts: Sequence[RecipePart | SetupRecipe], manifests: Manifests) -> str:
    content = None
    if parts:
        content = [sorted(manifests.files.items()), sorted(manifests.fingerprints.items())]

    # What an installer saw of one project is never given to another.
    owner = None
    if plan.project and manifests.sees_project:
        # A live project is installed at the path that the spec wrote, and the environment records that path.
        live_path = plan.project.source.written if plan.project.live else False
        owner = [plan.project.source.resolved, live_path]

    values: list[object] = [parts, content, owner]
    for part in parts:
        if part.ECOSYSTEM and part.ECOSYSTEM in plan.installer_env:
            values.append(plan.installer_env[part.ECOSYSTEM])
    if plan.users_variables:
        values.append(dict(plan.users_variables))
    return _digest(values)


def _digest(values: Sequence[object]) -> str:
    text = json.dumps(values, default=_to_json, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARS]


def _to_json(value: Any) -> object:
    """Convert bytes or a dataclass, which JSON cannot hold, for a digest.

    A field counts only where it differs from its default, so that a field can be added without changing any digest.
    """
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()

    changed = {}
    for field in fields(value):
        field_value = getattr(value, field.name)
        if field_value != field.default:
            changed[field.name] = field_value
    return changed
