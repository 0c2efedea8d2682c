"""Installs the Node part of a recipe with npm, and leaves a project of pnpm's or Yarn's to `node_manager_install`.

A package's install scripts are code that nobody has audited, so they must not see a registry's login. If there is a
login, the install therefore takes two sandboxes. The first has the login, and fetches the packages without running
their scripts. The second has none, and runs the scripts.
"""

import json
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from boxd.errors import InstallFailedError
from boxd.provision.install.context import SCRATCH, Access, InstallContext
from boxd.provision.install.cutoffs import as_date
from boxd.provision.install.manifests import get_table
from boxd.provision.install.node import CUTOFF_OPTION, NodeRecipe, choose_executable, earliest_cutoff, is_cutoff_option
from boxd.provision.install.node_manager_install import ManagerInstall
from boxd.provision.install.npm_questions import ask_npm
from boxd.provision.install.npm_settings import NpmSettings
from boxd.provision.install.release_dates import npm_release_cutoff
from boxd.provision.install.settings import InstallSettings

# Two files in the installer's HOME, which become the package.json and the .npmrc of the tools' directory.
_TOOLS_PACKAGE_FILE = "tools.json"
_TOOLS_NPMRC_FILE = "tools.npmrc"
# A line of an .npmrc like `//host/:_authToken=${NPM_TOKEN}`.
_LOGIN_FROM_A_VARIABLE = re.compile(r"""[^=]*_(?:authToken|auth|password)\s*=\s*["']?\$\{(?P<variable>\w+)\}""")
_SCRIPT_POLICY_LINE = re.compile(rb"(?m)^\s*(strict-)?allow-scripts\b(?!\s*=\s*false)")
# Every npm knows these restrictions. It ignores a setting that it does not know, so the others are checked for.
_KNOWN_TO_EVERY_NPM = ("ignore-scripts", "engine-strict")

# This runs where one tool was installed. It prints the `name` and the `bin` of that tool's package.json.
_DESCRIBE_TOOL = """
const [name] = Object.keys(require("./package.json").dependencies);
const tool = JSON.parse(require("fs").readFileSync(`node_modules/${name}/package.json`, "utf8"));
console.log(JSON.stringify({name: tool.name, bin: tool.bin}));
"""
# This runs after an install without scripts. It prints the fields of a _PendingScripts.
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


@dataclass(frozen=True)
class _PendingScripts:
    """The packages in one directory whose install scripts have yet to run, each as a relative path."""

    # The packages from git. npm builds one as it fetches it, so to run its scripts it must be fetched again.
    refetched: list[str]
    # The other packages, by whether the install may go on without them.
    required: list[str]
    optional: list[str]
    # Whether the directory's own package has install scripts.
    own: bool

    @property
    def is_empty(self) -> bool:
        """Whether there is no script to run."""
        return not (self.refetched or self.required or self.optional or self.own)


async def install_node(recipe: NodeRecipe, context: InstallContext, settings: InstallSettings) -> None:
    """Install the project's dependencies and the command's tools, and record the result in `context.layout`."""
    for note in settings.npm.notes:
        context.report(note)

    try:
        if recipe.manager:
            await ManagerInstall(recipe, context, settings).run()
        npms_share = replace(recipe, directory=None) if recipe.manager else recipe
        if npms_share.directory is not None or npms_share.tools:
            await _install_packages(npms_share, context, settings)
    except InstallFailedError as error:
        # A package may depend on one of a scope whose login is missing, which could be why the install failed.
        if settings.npm.unset:
            unset = settings.npm.unset[0]
            error.advice += f" {unset.message} {unset.hint}"
        raise

    context.layout.follows_manager = True
    if recipe.directory is not None:
        context.layout.project_bins.append(posixpath.normpath(f"{recipe.directory}/node_modules/.bin"))
    if recipe.tools:
        context.layout.environment_bins.append(f"{recipe.FOLDER}/node_modules/.bin")
    if recipe.script:
        context.layout.program = "node"
        context.layout.script = recipe.script


async def _install_packages(recipe: NodeRecipe, context: InstallContext, settings: InstallSettings) -> None:
    options = _npm_options(recipe, settings.npm)
    npm_install = ["npm", "install", *options]
    ignores_scripts = "ignore-scripts" in settings.npm.restrictions or "--ignore-scripts" in options
    defers_scripts = settings.has_npm_login and not ignores_scripts
    if defers_scripts:
        # A project's .npmrc could name a program of its own as git, which would then run with the login.
        npm_install += ["--ignore-scripts", "--git=git"]

    files = {_TOOLS_PACKAGE_FILE: json.dumps({"private": True, "overrides": recipe.overrides})}
    if recipe.npmrc:
        files[_TOOLS_NPMRC_FILE] = _without_unset_logins(context.manifests[recipe.npmrc], settings)

    async with context.sandbox(_access(recipe, context, settings, with_logins=True), files):
        await _check_that_npm_knows_restrictions(context, settings.npm)
        directories = await _fetch_packages(recipe, context, npm_install)
        if not defers_scripts:
            return
        pending = {directory: await _find_pending_scripts(context, directory) for directory in directories}

    if all(scripts.is_empty for scripts in pending.values()):
        return
    context.report("Running the install scripts, without the registry's login")
    async with context.sandbox(_access(recipe, context, settings, with_logins=False), files):
        for directory, scripts in pending.items():
            await _run_scripts(context, directory, scripts, options)


def _npm_options(recipe: NodeRecipe, settings: NpmSettings) -> list[str]:
    """Return the command's options, the earliest of all cutoffs, and the restrictions in the settings."""
    options = [option for option in recipe.options if not is_cutoff_option(option)]
    cutoff = earliest_cutoff(recipe, settings.cutoffs)
    if cutoff:
        options.append(f"{CUTOFF_OPTION}={as_date(cutoff)}")
    # These come last, so that they win over the command's.
    options += [f"--{key}={value}" for key, value in settings.restrictions.items()]
    return options


def _access(recipe: NodeRecipe, context: InstallContext, settings: InstallSettings, *, with_logins: bool) -> Access:
    """Return what npm's sandbox is given, with the defaults that npm had before version 12.

    npm 12 runs no install script and fetches nothing from git or a URL, to protect the machine that it runs on. Here
    the sandbox does that. The defaults go into the user's file, so that a project's own settings win over them.
    """
    restrictions = settings.npm.restrictions
    lines = [f"{key}=all\n" for key in ("allow-git", "allow-remote") if key not in restrictions]

    access = settings.for_npm(with_logins=with_logins)
    env = dict(access.env)
    if settings.npm.has_script_policy:
        env["npm_config_dangerously_allow_all_scripts"] = "false"
    elif not _has_script_policy(recipe, context):
        lines.append("dangerously-allow-all-scripts=true\n")
    return Access(env, {**access.files, ".npmrc": access.files[".npmrc"] + "".join(lines)})


def _has_script_policy(recipe: NodeRecipe, context: InstallContext) -> bool:
    """Tell whether the project says whose install scripts may run."""
    if recipe.directory is None:
        return False
    package = context.manifests.get(posixpath.normpath(f"{recipe.directory}/package.json"), b"{}")
    npmrc = context.manifests.get(posixpath.normpath(f"{recipe.directory}/.npmrc"), b"")
    return bool(get_table(json.loads(package), "allowScripts") or _SCRIPT_POLICY_LINE.search(npmrc))


def _without_unset_logins(npmrc: bytes, settings: InstallSettings) -> str:
    """Return a project's .npmrc without the logins that come from a variable which the installer lacks.

    A line like `_authToken=${NPM_TOKEN}` would otherwise replace the user's own login with that very text.
    """
    kept_lines = []
    for line in npmrc.decode("utf-8-sig", "replace").splitlines():
        login = _LOGIN_FROM_A_VARIABLE.match(line)
        if not login or login["variable"] in settings.env:
            kept_lines.append(line)
    return "\n".join(kept_lines)


async def _check_that_npm_knows_restrictions(context: InstallContext, settings: NpmSettings) -> None:
    """Raise if the sandbox's npm is too old for one of the user's restrictions, which it would silently ignore."""
    for key in settings.restrictions:
        if key in _KNOWN_TO_EVERY_NPM:
            continue
        value = await context.run("npm", "config", "get", key, quiet=True)
        if value != "undefined":
            continue

        variable = "npm_config_" + key.replace("-", "_")
        unrestricted = "all" if key.startswith("allow-") else "false"
        raise InstallFailedError(
            f"Your npm settings have {key}, and the npm of the sandbox ({context.image.name}) is too old to apply it.",
            f'Use a newer npm, or set {variable} = "{unrestricted}" in `env` under [install] in boxd.toml.',
        )


async def _fetch_packages(recipe: NodeRecipe, context: InstallContext, npm_install: Sequence[str]) -> list[str]:
    """Run `npm_install` for the project and for the tools, and return the directories in which it ran."""
    directories = []
    if recipe.directory is not None:
        project_directory = f"{context.project}/{recipe.directory}"
        await context.run(*npm_install, cwd=project_directory)
        directories.append(project_directory)

    if recipe.tools:
        tools_directory = f"{context.environment}/{recipe.FOLDER}"
        await _fetch_tools(recipe, context, npm_install, tools_directory)
        directories.append(tools_directory)
    return directories


async def _fetch_tools(recipe: NodeRecipe, context: InstallContext, npm_install: Sequence[str], directory: str) -> None:
    """Make an empty package in `directory`, and install the tools as its dependencies."""
    await context.run("mkdir", "-p", directory)
    await context.run("cp", f"{SCRATCH}/{_TOOLS_PACKAGE_FILE}", f"{directory}/package.json")
    if recipe.npmrc:
        # This is a link, so that no login of the project's is copied into the environment.
        await context.run("ln", "-s", f"{SCRATCH}/{_TOOLS_NPMRC_FILE}", f"{directory}/.npmrc")
    if recipe.question:
        await ask_npm(recipe.question, context, recipe.tools[0], npm_install[2:], directory)
        return

    cutoff = await npm_release_cutoff(context, directory, npm_install)
    await context.run(*npm_install, *cutoff, "--", *recipe.tools, cwd=directory)

    if recipe.guessed:
        output = await context.run("node", "-e", _DESCRIBE_TOOL, cwd=directory, quiet=True)
        package = get_table(json.loads(output))
        context.layout.program = choose_executable(package).name


async def _find_pending_scripts(context: InstallContext, directory: str) -> _PendingScripts:
    output = await context.run("node", "-e", _LIST_SCRIPTS, cwd=directory, quiet=True)
    return _PendingScripts(**json.loads(output))


async def _run_scripts(context: InstallContext, directory: str, scripts: _PendingScripts, options: list[str]) -> None:
    """Run the install scripts in one directory as `npm install` would.

    An optional package whose script fails is left out, and the scripts of the directory's own package run last.
    """
    npm_rebuild = ("npm", "rebuild", *options)
    for path in scripts.optional:
        if not await context.can_run(*npm_rebuild, path, cwd=directory):
            context.report(f"Leaving out the optional {path}, whose install script failed")
            await context.run("rm", "-rf", path, cwd=directory)
    if scripts.required:
        await context.run(*npm_rebuild, *scripts.required, cwd=directory)

    if scripts.refetched:
        await context.run("rm", "-rf", *scripts.refetched, cwd=directory)
        # This runs the scripts of the directory's own package too.
        await context.run("npm", "install", *options, cwd=directory)
    elif scripts.own:
        await context.run(*npm_rebuild, ".", cwd=directory)
