"""Makes the Node part of a recipe, from a server's command and its project. `node_install` installs it."""

import json
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from boxd.commandline.command import Command, Ecosystem
from boxd.commandline.node_launchers import npm_name
from boxd.errors import InstallFailedError
from boxd.model.server import NPM_CONSTRAINT
from boxd.policy.plan import Plan
from boxd.provision.install.cutoffs import earliest
from boxd.provision.install.manifests import Manifests, directory_and_parents, get_table
from boxd.provision.install.node_managers import (
    LOCK_OF,
    NPM_LOCKS,
    USUAL_VERSION,
    PackageManager,
    add_manager_files,
    apply_manager_overrides,
    choose_manager,
)
from boxd.provision.install.node_packages import (
    DEPENDENCY_KINDS,
    dependencies,
    find_npm_root,
    find_root,
    local_dependencies,
    npm_members,
    pnpm_members,
)
from boxd.provision.install.npm_questions import NpmQuestion

# npm's option for the date after which a release is too new to install.
CUTOFF_OPTION = "--before"
# The same as an age in days.
_AGE_OPTION = "--min-release-age"

# The files that npm reads beside a package.json.
_LOCKS_AND_SETTINGS = (*NPM_LOCKS, "yarn.lock", ".npmrc")
_INSTALL_HOOKS = {"preinstall", "install", "postinstall"}
# These build the project's own code, which must come from the current source and never from an environment.
_BUILD_HOOKS = {"prepublish", "preprepare", "prepare", "postprepare"}
# A line of an .npmrc that sets the default registry or that of a scope.
_REGISTRY_LINE = re.compile(rb"(?m)^[^#;=]*registry\s*=")
# npm installs in the place of these. Yarn 1 has no `dlx`.
_WITH_DLX = {"pnpm": PackageManager("pnpm", USUAL_VERSION["pnpm"]), "yarn": PackageManager("yarn", "4")}
# Where the manifests hold the .npmrc of the directory in which `boxd run` was called.
_CALLERS_NPMRC = "boxd-settings/.npmrc"


@dataclass(frozen=True)
class NodeRecipe:
    """What to install for Node: the project's dependencies, the packages of an npx command, or both.

    The names and the values of the fields go into the recipe's digest, which is stored. Do not rename a field.
    """

    ECOSYSTEM: ClassVar[Ecosystem] = "node"
    # The directory in the environment where the tools are installed.
    FOLDER: ClassVar[str] = "npx"

    # Where the project's dependencies are installed, relative to the project. None if there are none.
    directory: str | None
    # The packages of an npx command, which are installed apart from the project's.
    tools: tuple[str, ...]
    # Whether the executable's name must be read from the installed tool.
    guessed: bool
    # The file to run, if the command names a package in the project.
    script: str | None
    # The range of versions that `box.constraints` allows, by the name of the package.
    overrides: dict[str, str]
    # The command's options for npm.
    options: tuple[str, ...]
    # The path of the project's .npmrc, if it names a registry and so applies to the tools too.
    npmrc: str | None = None
    # What installs the project's dependencies. None stands for npm.
    manager: PackageManager | None = None
    # For a dry run: what to find out about the only tool, which is then not installed.
    question: NpmQuestion | None = None


@dataclass(frozen=True)
class NpmExecutable:
    """One entry of `bin` in a package.json."""

    name: str
    # The file that it runs, relative to the package.
    file: str


def make_node_recipe(
    plan: Plan, command: Command, manifests: Manifests, cwd: str, *, only_npm: bool = False
) -> NodeRecipe | None:
    """Return what a command needs installed for Node, or None if it needs nothing.

    `cwd` is the command's working directory, relative to the project. The files that are read are added to `manifests`.
    With `only_npm`, npm installs even a project that is made for another manager.
    """
    overrides = _overrides(plan.constraints)
    tools = [tool for tool in (command.tool, *command.packages) if tool]
    find = find_npm_root if only_npm else find_root
    directory = find(manifests, plan.project.manifest_directory) if plan.project else None

    script = None
    if command.local_tool:
        script = _script_of_local_tool(manifests, cwd, tools.pop(0))
    elif command.tool and directory is not None:
        if command.tool in dependencies(manifests.read_json(directory, "package.json")):
            # As with npx itself, a program that the project depends on is the project's copy.
            tools.pop(0)
        elif not command.script:
            # The tool runs no file of the project, so it needs none of the project's dependencies.
            directory = None

    manager = None
    if plan.project and directory is not None:
        program = command.argv[0]
        if not only_npm:
            manager = choose_manager(manifests, directory, program, is_live=plan.project.live)
        has_dependencies = _add_project(manifests, directory, overrides, manager)
        starts_with_manager = manager is not None and manager.name == program
        if not has_dependencies and not starts_with_manager:
            directory = None
            manager = None
        # A command may start with another manager than the one that installs the project.
        if program in LOCK_OF and not command.tool and not starts_with_manager:
            tools.append(f"{program}@{USUAL_VERSION[program]}")
    if directory is None and not tools and not script:
        return None

    # npm refuses an override that differs from a direct dependency, so a tool's override becomes its version.
    for position, tool in enumerate(tools):
        name = npm_name(tool)
        if name in overrides:
            tools[position] = f"{name}@{overrides.pop(name)}"

    options = list(command.installer_options)
    if plan.exclude_newer:
        options.append(f"{CUTOFF_OPTION}={plan.exclude_newer}")

    return NodeRecipe(
        directory=directory,
        tools=tuple(tools),
        guessed=command.guessed,
        script=script,
        overrides=overrides,
        options=tuple(options),
        npmrc=_add_npmrc_for_tools(plan, manifests, cwd) if tools else None,
        manager=manager,
    )


def manager_among(parts: Sequence[object]) -> PackageManager | None:
    """Return the pnpm or the Yarn that installs a recipe with these parts, if one does."""
    return next((part.manager for part in parts if isinstance(part, NodeRecipe)), None)


def manager_for_settings(plan: Plan, parts: Sequence[object]) -> PackageManager | None:
    """Return the pnpm or the Yarn whose settings count for an install: the project's, or the one whose `dlx` is run."""
    named = plan.command.manager if plan.command else None
    return manager_among(parts) or _WITH_DLX.get(named or "")


def is_cutoff_option(option: str) -> bool:
    """Tell whether one of a recipe's options says which releases are too new."""
    return option.partition("=")[0] in (CUTOFF_OPTION, _AGE_OPTION)


def earliest_cutoff(recipe: NodeRecipe, other_cutoffs: Sequence[str]) -> str | None:
    """Return the strictest among a recipe's own cutoffs and the others, or None if there is none."""
    cutoffs = []
    for option in filter(is_cutoff_option, recipe.options):
        name, _, value = option.partition("=")
        cutoffs.append(f"{value} days" if name == _AGE_OPTION else value)
    return earliest([*cutoffs, *other_cutoffs])


def choose_executable(package: dict[str, Any]) -> NpmExecutable:
    """Return the executable that npx would choose from a parsed package.json: its only one, or the one of its name."""
    package_name = _without_scope(str(package.get("name", "")))
    if isinstance(package.get("bin"), str):
        files = {package_name: package["bin"]}
    else:
        files = {_without_scope(name): str(file) for name, file in get_table(package, "bin").items()}

    # Several names for one file count as one executable.
    if len(set(files.values())) == 1:
        first_name = next(iter(files))
        return NpmExecutable(first_name, files[first_name])
    if package_name in files:
        return NpmExecutable(package_name, files[package_name])
    raise InstallFailedError(
        f"The package has no executable named {package_name!r}. It has: {', '.join(files) or 'none'}.",
        "Name the one to run: `npx -p PACKAGE EXECUTABLE`.",
    )


def _without_scope(name: str) -> str:
    return name.rpartition("/")[2]


def _overrides(constraints: Sequence[str]) -> dict[str, str]:
    """Return the constraints that are written for npm, in the shape of `overrides` in a package.json."""
    overrides = {}
    for constraint in constraints:
        match = NPM_CONSTRAINT.fullmatch(constraint)
        if match:
            overrides[match["name"]] = match["range"]
    return overrides


def _script_of_local_tool(manifests: Manifests, cwd: str, written_path: str) -> str:
    """Return the path of the file that a command like `npx ./tool` runs."""
    directory = manifests.resolve_path(cwd, written_path, "The command")
    executable = choose_executable(manifests.read_json(directory, "package.json"))
    return manifests.resolve_path(directory, executable.file, "package.json")


def _add_npmrc_for_tools(plan: Plan, manifests: Manifests, cwd: str) -> str | None:
    """Add the .npmrc whose registry npx would use in `cwd`, and return its path. Return None if there is none."""
    for directory in directory_and_parents(cwd):
        path = posixpath.normpath(f"{directory}/.npmrc")
        if _REGISTRY_LINE.search(manifests.peek(path) or b""):
            manifests.read(".", path)
            return path

    if ".npmrc" in plan.project_settings:
        manifests.replace(".", _CALLERS_NPMRC, plan.project_settings[".npmrc"])
        return _CALLERS_NPMRC
    return None


def _add_project(
    manifests: Manifests, directory: str, overrides: dict[str, str], manager: PackageManager | None
) -> bool:
    """Add the manifests that an install reads in a directory, and tell whether it has anything to install."""
    visited: set[str] = set()
    has_dependencies = _add_package(manifests, directory, overrides, visited)
    if manager is None:
        if has_dependencies:
            for name in _LOCKS_AND_SETTINGS:
                manifests.read(directory, name)
        return has_dependencies

    if manager.name == "pnpm":
        for member in pnpm_members(manifests, directory):
            has_dependencies = True
            manifests.sees_project = True
            _add_package(manifests, member, overrides, visited)
    add_manager_files(manifests, directory, manager)
    if overrides:
        package = manifests.read_json(directory, "package.json")
        apply_manager_overrides(manifests, directory, manager, package, overrides)
        manifests.replace(directory, "package.json", json.dumps(package))
    return has_dependencies


def _add_package(manifests: Manifests, directory: str, overrides: dict[str, str], visited: set[str]) -> bool:
    """Add a package.json and the local packages that it refers to, and tell whether it has anything to install.

    `visited` holds the directories that were added already, since packages may refer to each other in a circle.
    """
    package = manifests.read_json(directory, "package.json")
    if directory in visited or not package:
        return False
    visited.add(directory)

    local_paths = npm_members(manifests, directory, package) + local_dependencies(manifests, directory, package)
    scripts = get_table(package, "scripts")
    if local_paths or not _INSTALL_HOOKS.isdisjoint(scripts):
        manifests.sees_project = True
    for path in local_paths:
        if manifests.is_directory(path):
            _add_package(manifests, path, overrides, visited)
        else:
            manifests.add_archive(path)

    package["scripts"] = {name: script for name, script in scripts.items() if name not in _BUILD_HOOKS}
    if overrides:
        _apply_overrides(package, overrides)
    manifests.replace(directory, "package.json", json.dumps(package))
    return bool(local_paths or dependencies(package))


def _apply_overrides(package: dict[str, Any], overrides: dict[str, str]) -> None:
    """Write the overrides into a parsed package.json."""
    package["overrides"] = get_table(package, "overrides") | overrides

    # npm refuses an override that differs from a direct dependency, so those get the same range.
    for kind in DEPENDENCY_KINDS:
        direct = get_table(package, kind)
        for name, version_range in overrides.items():
            if name in direct:
                direct[name] = version_range
