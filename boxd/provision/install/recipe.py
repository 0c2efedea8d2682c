"""All that determines an environment, but for the image."""

import contextlib
import hashlib
import json
import re
from collections.abc import Collection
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
from boxd.provision.install.node import NodeRecipe, node_recipe
from boxd.provision.install.project_indexes import project_indexes
from boxd.provision.install.python import PythonRecipe, python_recipe
from boxd.provision.install.settings import Settings


@dataclass(frozen=True)
class Recipe:
    parts: tuple[PythonRecipe | NodeRecipe, ...]
    # The manifests, as the installer gets them.
    files: dict[str, bytes]
    # Whether the installer needs the whole project too.
    sees_project: bool
    digest: str

    @property
    def ecosystems(self) -> set[Ecosystem]:
        return {part.ECOSYSTEM for part in self.parts}


def make_recipe(plan: Plan) -> Recipe:
    """Read the project's manifests as they stand now. A recipe with no parts installs nothing."""
    project = plan.project.source if plan.project else None
    manifests = Manifests(project)
    base = (project and plan.cwd and relative_to(project, plan.cwd)) or "."
    parts: list[PythonRecipe | NodeRecipe] = []
    if command := plan.command:
        for ecosystem, read in ("python", python_recipe), ("node", node_recipe):
            if command.ecosystem in (ecosystem, None) and (part := read(plan, command, manifests, base)):
                parts.append(part)
    for text in plan.constraints if parts else ():
        kind = NodeRecipe if NPM_CONSTRAINT.fullmatch(text) else PythonRecipe
        if not any(isinstance(part, kind) for part in parts):
            raise InvalidSpecError(
                f"box.constraints: {text!r} is written for a package manager that this server does not use.",
                "Write 'name<2' for Python, and 'name@<2' for npm.",
                phase="install",
            )
    # What an installer saw of one project is never given to another.
    owner = (project.resolved, plan.project.live and project.written) if plan.project and project else None
    content = (sorted(manifests.files.items()), sorted(manifests.fingerprints.items())) if parts else None
    steering = [plan.installer_env[part.ECOSYSTEM] for part in parts if part.ECOSYSTEM in plan.installer_env]
    digest = _digest(parts, content, owner if manifests.sees_project else None, *steering, *_users_variables(plan))
    return Recipe(tuple(parts), manifests.files, manifests.sees_project, digest)


def check_settings(recipe: Recipe, settings: Settings) -> None:
    """Raise if a setting that this recipe depends on cannot be followed. Another index must never stand in."""
    for part in recipe.parts:
        if isinstance(part, PythonRecipe):
            if settings.python.problems:
                raise settings.python.problems[0]
            continue
        manifests = [content for path, content in recipe.files.items() if path.endswith(".json")]
        named = b" ".join((*manifests, *map(str.encode, part.tools)))
        for unset in settings.npm.unset:
            if unset.scope is None or f"{unset.scope}/".encode() in named:
                raise InstallFailedError(unset.message, unset.hint)


def check_that_no_index_was_skipped(recipe: Recipe, refused_hosts: Collection[str]) -> None:
    """pip goes on without an extra index that the gate refuses it, and takes public packages of the same names."""
    for index in project_indexes(recipe.files):
        with contextlib.suppress(ValueError):
            host = urlsplit(index.url).hostname
            if ("localhost" if host == str(LOCALHOST) else host) in refused_hosts:
                raise InstallFailedError(
                    f"The install could not reach the index that {index.path} names.",
                    "The log has the command that allows its host.",
                )


def unset_in_the_project(recipe: Recipe, settings: Settings) -> list[str]:
    """The variables that a project's .npmrc refers to and the installer lacks. A project gets none of the host's."""
    npmrc = b"\n".join(content for path, content in recipe.files.items() if path.endswith(".npmrc"))
    names = {name.decode() for name in re.findall(rb"\$\{(\w+)\}", npmrc)}
    return sorted(names - settings.env.keys() - {"HOME", "PATH"})


def request_digest(plan: Plan) -> str:
    """What the spec asks to have installed. No file in the project can change it."""
    command = plan.command and replace(plan.command, argv=plan.command.argv[:1], script_index=None, interpreter=None)
    project = plan.project and (
        plan.project.source.resolved,
        plan.project.live,
        plan.project.anchor,
        plan.project.script,
    )
    # The logins count too, so that what one tenant's login fetched is never served to another.
    steering = [own.variables for own in plan.installer_env.values()]
    if plan.project_settings:
        steering.append(plan.project_settings)
    return _digest(command, project, plan.constraints, plan.exclude_newer, *steering, *_users_variables(plan))


def _users_variables(plan: Plan) -> list[object]:
    return [dict(plan.users_variables)] if plan.users_variables else []


def _digest(*values: object) -> str:
    """Digests are stored, so they must outlast upgrades: a field counts only where it differs from its default."""

    def plain(value: Any) -> object:
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        return {each.name: inner for each in fields(value) if (inner := getattr(value, each.name)) != each.default}

    return hashlib.sha256(json.dumps(values, default=plain, sort_keys=True).encode()).hexdigest()[:32]
