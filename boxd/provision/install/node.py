"""The recipe for a Node environment, and its steps."""

import json
import posixpath
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from boxd.commandline.command import Command, Ecosystem, npm_name
from boxd.errors import InstallFailedError
from boxd.model.server import NPM_CONSTRAINT
from boxd.policy.plan import Plan
from boxd.provision.install.context import SCRATCH, InstallContext
from boxd.provision.install.cutoffs import as_date, earliest
from boxd.provision.install.manifests import Manifests, field, strings, upwards
from boxd.provision.install.npm_settings import NpmSettings
from boxd.provision.install.settings import Settings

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
# Run after an install without scripts. It prints the fields of a _Scripts.
# A package from git is built as it is fetched, so to run its scripts it must be fetched again.
_LIST_SCRIPTS = """
const fs = require("fs");
const read = path => fs.existsSync(path) ? JSON.parse(fs.readFileSync(path, "utf8")) : {};
const has = (path, hooks) => hooks.some(hook => read(`${path}/package.json`).scripts?.[hook]);
const isBuilt = path => has(path, ["preinstall", "install", "postinstall"]) || fs.existsSync(`${path}/binding.gyp`);
const left = {refetched: [], required: [], optional: [], own: isBuilt(".")};
for (const [path, entry] of Object.entries(read("node_modules/.package-lock.json").packages ?? {})) {
    if (entry.link || !path) continue;
    if (entry.resolved?.startsWith("git") && (isBuilt(path) || has(path, ["prepare", "prepack", "build"]))) {
        left.refetched.push(`./${path}`);
    } else if (isBuilt(path)) {
        (entry.optional ? left.optional : left.required).push(`./${path}`);
    }
}
console.log(JSON.stringify(left));
"""
_LOGIN_FROM_A_VARIABLE = re.compile(r"""[^=]*_(?:authToken|auth|password)\s*=\s*["']?\$\{(?P<variable>\w+)\}""")
_CUTOFF = "--before="
# Every npm knows these. It ignores a setting that it does not know, so the others are checked for.
_LONG_KNOWN = ("ignore-scripts", "engine-strict")


@dataclass(frozen=True)
class _Scripts:
    """The packages in one directory whose install scripts have yet to run, each as a relative path."""

    refetched: list[str]
    required: list[str]
    optional: list[str]
    # Whether the directory's own package has any.
    own: bool

    @property
    def are_due(self) -> bool:
        return bool(self.refetched or self.required or self.optional or self.own)


@dataclass(frozen=True)
class NodeRecipe:
    """What to install with npm."""

    ECOSYSTEM: ClassVar[Ecosystem] = "node"
    # Its directory in the environment.
    FOLDER: ClassVar[str] = "npx"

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
    # The project's .npmrc, if it names a registry and so applies to the tools too.
    npmrc: str | None = None

    async def install(self, shop: InstallContext, settings: Settings) -> None:
        for note in settings.npm.notes:
            shop.report(note)
        try:
            await self._install(shop, settings)
        except InstallFailedError as error:
            # A package may depend on one of a scope whose login is missing.
            for unset in settings.npm.unset[:1]:
                error.advice += f" {unset.message} {unset.hint}"
            raise
        if self.directory is not None:
            shop.layout.project_bins.append(posixpath.normpath(f"{self.directory}/node_modules/.bin"))
        if self.tools:
            shop.layout.environment_bins.append(f"{self.FOLDER}/node_modules/.bin")
        if self.script:
            shop.layout.program = "node"
            shop.layout.script = self.script

    async def _install(self, shop: InstallContext, settings: Settings) -> None:
        """With a login, packages are fetched without their scripts, which then run in a sandbox that has none."""
        options = self._options(settings.npm)
        defers_scripts = settings.has_npm_login and "ignore-scripts" not in settings.npm.restrictions
        # A project's .npmrc could name a program of its own as git.
        fetch = ("npm", "install", *options, *(("--ignore-scripts", "--git=git") if defers_scripts else ()))
        tools = f"{shop.environment}/{self.FOLDER}"
        files = {"tools.json": json.dumps({"private": True, "overrides": self.overrides})}
        if self.npmrc:
            files["tools.npmrc"] = _without_unset_logins(shop.manifests[self.npmrc], settings)
        installed_in = []
        left: dict[str, _Scripts] = {}
        async with shop.sandbox(settings.for_npm(with_logins=True), files):
            await _check_that_npm_knows(shop, settings.npm)
            if self.directory is not None:
                installed_in.append(f"{shop.project}/{self.directory}")
                await shop.run(*fetch, cwd=installed_in[-1])
            if self.tools:
                installed_in.append(tools)
                await self._install_tools(shop, fetch, tools)
            for directory in installed_in if defers_scripts else ():
                left[directory] = await _scripts_left(shop, directory)
        if any(scripts.are_due for scripts in left.values()):
            shop.report("Running the install scripts, without the registry's login")
            async with shop.sandbox(settings.for_npm(with_logins=False), files):
                for directory, scripts in left.items():
                    await _run_scripts(shop, directory, scripts, options)

    async def _install_tools(self, shop: InstallContext, fetch: tuple[str, ...], tools: str) -> None:
        await shop.run("mkdir", tools)
        await shop.run("cp", f"{SCRATCH}/tools.json", f"{tools}/package.json")
        if self.npmrc:
            # A link, so that no login of the project's is copied into the environment.
            await shop.run("ln", "-s", f"{SCRATCH}/tools.npmrc", f"{tools}/.npmrc")
        await shop.run(*fetch, "--", *self.tools, cwd=tools)
        if self.guessed:
            described = await shop.run("node", "-e", _DESCRIBE_TOOL, cwd=tools, quiet=True)
            shop.layout.program, _ = _executable(field(json.loads(described)))

    def _options(self, settings: NpmSettings) -> list[str]:
        options = [word for word in self.options if not word.startswith(_CUTOFF)]
        own = [word.removeprefix(_CUTOFF) for word in self.options if word.startswith(_CUTOFF)]
        cutoff = earliest(own + settings.cutoffs)
        if cutoff:
            options.append(_CUTOFF + as_date(cutoff))
        return options + [f"--{key}={value}" for key, value in settings.restrictions.items()]


def _without_unset_logins(npmrc: bytes, settings: Settings) -> str:
    """A project's line like `_authToken=${NPM_TOKEN}` would replace the user's own login with that very text."""
    kept = []
    for line in npmrc.decode("utf-8-sig", "replace").splitlines():
        login = _LOGIN_FROM_A_VARIABLE.match(line)
        if not login or login["variable"] in settings.env:
            kept.append(line)
    return "\n".join(kept)


async def _check_that_npm_knows(shop: InstallContext, settings: NpmSettings) -> None:
    for key in settings.restrictions:
        if key not in _LONG_KNOWN and await shop.run("npm", "config", "get", key, quiet=True) == "undefined":
            variable = "npm_config_" + key.replace("-", "_")
            lifted = "all" if key.startswith("allow-") else "false"
            raise InstallFailedError(
                f"Your npm settings have {key}, and the npm of the sandbox ({shop.image.name}) is too old to apply it.",
                f'Use a newer npm, or set {variable} = "{lifted}" in `env` under [install] in boxd.toml.',
            )


async def _scripts_left(shop: InstallContext, directory: str) -> _Scripts:
    return _Scripts(**json.loads(await shop.run("node", "-e", _LIST_SCRIPTS, cwd=directory, quiet=True)))


async def _run_scripts(shop: InstallContext, directory: str, scripts: _Scripts, options: list[str]) -> None:
    """As `npm install` would: an optional package whose script fails is left out, and the project's own run last."""
    rebuild = ("npm", "rebuild", *options)
    for path in scripts.optional:
        if not await shop.can_run(*rebuild, path, cwd=directory):
            shop.report(f"Leaving out the optional {path}, whose install script failed")
            await shop.run("rm", "-rf", path, cwd=directory)
    if scripts.required:
        await shop.run(*rebuild, *scripts.required, cwd=directory)
    if scripts.refetched:
        await shop.run("rm", "-rf", *scripts.refetched, cwd=directory)
        await shop.run("npm", "install", *options, cwd=directory)  # This runs the project's own scripts too.
    elif scripts.own:
        await shop.run(*rebuild, ".", cwd=directory)


def node_recipe(plan: Plan, command: Command, manifests: Manifests, base: str) -> NodeRecipe | None:
    """None if there is nothing to install. `base` is the command's working directory in the project."""
    matches = filter(None, map(NPM_CONSTRAINT.fullmatch, plan.constraints))
    overrides = {match["name"]: match["range"] for match in matches}
    tools = [tool for tool in (command.tool, *command.packages) if tool]
    directory = _find_package(manifests, plan.project.manifest_directory) if plan.project else None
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
    npmrc = _npmrc_with_a_registry(manifests, base) if tools else None
    if tools and not npmrc and ".npmrc" in plan.project_settings:
        npmrc = "boxd-settings/.npmrc"
        manifests.replace(".", npmrc, plan.project_settings[".npmrc"])
    return NodeRecipe(directory, tuple(pinned), command.guessed, script, overrides, options, npmrc)


def _npmrc_with_a_registry(manifests: Manifests, base: str) -> str | None:
    """npx follows the .npmrc of the project that it is run in."""
    for directory in upwards(base):
        path = posixpath.normpath(f"{directory}/.npmrc")
        if re.search(rb"(?m)^[^#;=]*registry\s*=", manifests.peek(path) or b""):
            manifests.read(".", path)
            return path
    return None


def _find_package(manifests: Manifests, manifest_directory: str) -> str | None:
    """The root of the workspace that `manifest_directory` is in, or else the nearest package with dependencies."""
    packages = {
        directory: manifests.peek(f"{directory}/package.json") or b"" for directory in upwards(manifest_directory)
    }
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
