"""The recipe for a Node environment, and its steps."""

import json
import posixpath
from dataclasses import dataclass
from typing import Any

from boxd.errors import InstallFailedError
from boxd.install.manifests import Manifests, field, strings, upwards
from boxd.install.workshop import SCRATCH, Workshop
from boxd.policy.plan import Plan
from boxd.spec.command import Command, npm_name
from boxd.spec.server import NPM_CONSTRAINT

_DEPENDENCY_KINDS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")
_INSTALL_HOOKS = {"preinstall", "install", "postinstall"}
# These build the project's own code, which must come from the current source and never from an environment.
_BUILD_HOOKS = {"prepublish", "preprepare", "prepare", "postprepare"}
# Run where one package was installed: its name and its `bin`.
_DESCRIBE_TOOL = """
const [name] = Object.keys(require("./package.json").dependencies);
const tool = JSON.parse(require("fs").readFileSync(`node_modules/${name}/package.json`, "utf8"));
console.log(JSON.stringify({name: tool.name, bin: tool.bin}));
"""


@dataclass(frozen=True)
class NodeRecipe:
    # Where npm installs the project's dependencies, if it has any.
    directory: str | None
    # The packages of an npx command, which are installed apart from the project's.
    tools: tuple[str, ...]
    # Whether the executable's name must be read from the installed tool.
    guessed: bool
    # The executable, where the project's own manifest tells it.
    script: str | None
    overrides: dict[str, str]
    options: tuple[str, ...]

    def scratch_files(self) -> dict[str, str]:
        return {"tools.json": json.dumps({"private": True, "overrides": self.overrides})}

    async def install(self, shop: Workshop) -> None:
        if self.directory is not None:
            await shop.run("npm", "install", *self.options, cwd=f"{shop.project}/{self.directory}")
            shop.layout.project_bins.append(posixpath.normpath(f"{self.directory}/node_modules/.bin"))
        if self.script:
            shop.layout.program, shop.layout.script = "node", self.script
        if self.tools:
            tools = f"{shop.environment}/npx"
            await shop.run("mkdir", tools)
            await shop.run("cp", f"{SCRATCH}/tools.json", f"{tools}/package.json")
            await shop.run("npm", "install", *self.options, "--", *self.tools, cwd=tools)
            shop.layout.environment_bins.append("npx/node_modules/.bin")
            if self.guessed:
                described = await shop.run("node", "-e", _DESCRIBE_TOOL, cwd=tools, quiet=True)
                shop.layout.program, _ = _executable(field(json.loads(described)))


def node_recipe(plan: Plan, command: Command, manifests: Manifests, base: str) -> NodeRecipe | None:
    """None if there is nothing to install. `base` is the command's working directory in the project."""
    matches = filter(None, map(NPM_CONSTRAINT.fullmatch, plan.constraints))
    overrides = {match["name"]: match["range"] for match in matches}
    tools = [tool for tool in (command.tool, *command.packages) if tool]
    directory = _find_package(manifests, plan.project.anchor) if plan.project else None
    script = None
    if command.local_tool:
        folder = manifests.path(base, tools.pop(0), "The command")
        _, file = _executable(manifests.json(folder, "package.json"))
        script = manifests.path(folder, file, "package.json")
    elif command.tool and directory is not None:
        # As with npx itself, a program that the project depends on is the project's copy.
        if command.tool in _dependencies(manifests.json(directory, "package.json")):
            tools.pop(0)
        elif not command.script:
            directory = None
    if directory is not None and not _take_in(manifests, directory, overrides, set()):
        directory = None
    if directory is None and not tools and not script:
        return None
    if directory is not None:
        for name in ("package-lock.json", "npm-shrinkwrap.json", "yarn.lock", ".npmrc"):
            manifests.read(directory, name)
    pinned = [
        f"{npm_name(tool)}@{overrides.pop(npm_name(tool))}" if npm_name(tool) in overrides else tool for tool in tools
    ]
    options = (*command.installer_options, *([f"--before={plan.exclude_newer}"] if plan.exclude_newer else ()))
    return NodeRecipe(directory, tuple(pinned), command.guessed, script, overrides, options)


def _find_package(manifests: Manifests, anchor: str) -> str | None:
    """The root of the workspace that `anchor` is in, or else the nearest package with dependencies."""
    packages = {directory: manifests.peek(f"{directory}/package.json") or b"" for directory in upwards(anchor)}
    for mark in (b'"workspaces"', b'ependencies"', b"{"):
        if found := [directory for directory, content in packages.items() if mark in content]:
            return found[0]
    return None


def _dependencies(package: dict[str, Any]) -> dict[str, Any]:
    return {name: source for kind in _DEPENDENCY_KINDS for name, source in field(package, kind).items()}


def _take_in(manifests: Manifests, directory: str, overrides: dict[str, str], seen: set[str]) -> bool:
    """Read a package and the local ones it refers to. Tells whether there is anything to install."""
    package = manifests.json(directory, "package.json")
    if directory in seen or not package:
        return False
    seen.add(directory)
    patterns = strings(field(package, "workspaces").get("packages", package.get("workspaces")))
    local = [member for pattern in patterns for member in manifests.matches(directory, pattern)]
    for source in strings(list(_dependencies(package).values())):
        if source.startswith(("file:", "./", "../", "/")):
            local.append(manifests.path(directory, source.removeprefix("file:"), f"{directory}/package.json"))
    scripts = field(package, "scripts")
    if local or _INSTALL_HOOKS & scripts.keys():
        manifests.sees_project = True
    for path in local:
        if manifests.is_directory(path):
            _take_in(manifests, path, overrides, seen)
        else:
            manifests.note_archive(path)

    package["scripts"] = {name: line for name, line in scripts.items() if name not in _BUILD_HOOKS}
    if overrides:
        package["overrides"] = field(package, "overrides") | overrides
        for kind in _DEPENDENCY_KINDS:  # npm refuses an override that differs from a direct dependency.
            field(package, kind).update({name: overrides[name] for name in overrides if name in field(package, kind)})
    manifests.replace(directory, "package.json", json.dumps(package))
    return bool(local or _dependencies(package))


def _executable(package: dict[str, Any]) -> tuple[str, str]:
    """The name and the file of the executable that npx would choose."""
    name = str(package.get("name", "")).rpartition("/")[2]
    listed = {name: package["bin"]} if isinstance(package.get("bin"), str) else field(package, "bin")
    files = {key.rpartition("/")[2]: str(file) for key, file in listed.items()}
    if len(set(files.values())) == 1:
        return next(iter(files.items()))
    if name in files:
        return name, files[name]
    raise InstallFailedError(
        f"The package has no executable named {name!r}. It has: {', '.join(files) or 'none'}.",
        "Name the one to run: `npx -p PACKAGE EXECUTABLE`.",
    )
