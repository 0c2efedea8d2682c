"""Installs a project's dependencies with pnpm or with Yarn, which npm first fetches from the user's registry.

As with npm, no script may see a registry's login. If there is a login, a first sandbox has it and only fills the
manager's cache, with scripts, hooks and plugins switched off. A second has none, and installs from that cache.
"""

import json
import math
import posixpath
import re
import shlex
from datetime import UTC, datetime

from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import InstallFailedError
from boxd.provision.install.context import SCRATCH, Access, InstallContext
from boxd.provision.install.cutoffs import as_date, earliest
from boxd.provision.install.node import CUTOFF_OPTION, NodeRecipe, earliest_cutoff
from boxd.provision.install.node_berry_settings import berry_settings
from boxd.provision.install.node_managers import BERRY_SETTINGS, BERRY_SETTINGS_WITHOUT_PLUGINS, LOCK_OF
from boxd.provision.install.npm_settings import DEFAULT_REGISTRY
from boxd.provision.install.settings import InstallSettings

_STARTER_FILE = "manager.sh"
_GUARD_FILE = "start-no-program.cjs"
_PLUG_AND_PLAY_FILES = (".pnp.cjs", ".pnp.js", ".pnp.loader.mjs")
# The first pnpm that can leave out the releases after a date. Yarn has such a setting too, but it does not hold for a
# scope that has settings of its own.
_PNPM_WITH_CUTOFFS = (10, 16)
# pnpm must neither fetch another version of itself, nor install before it runs a script.
_PNPM_ALWAYS = (
    "--config.manage-package-manager-versions=false",
    "--config.pm-on-fail=ignore",
    "--config.verify-deps-before-run=false",
    "--config.update-notifier=false",
)
# How a lock file shows a package that one of npm's restrictions is about.
_MARK_OF_RESTRICTED = {
    "allow-git": re.compile(rb"git(\+\w+)?://|git@|github:|codeload\.|#commit=|type: git"),
    "allow-remote": re.compile(rb"\w@https?://"),
    "allow-file": re.compile(rb"\w@file:"),
    "allow-directory": re.compile(rb"\w@(file|link|portal):"),
}
# Yarn runs the code of these packages while it fetches them, whatever it is told about scripts.
_BUILT_WHILE_FETCHED = re.compile(rb"""(?m)^\s+(resolved "?git|resolved .*\.git#|resolution: .*#commit=)|["@]exec:""")
# A pattern cannot tell every way to ask for such a package, so a Yarn that has a login loads this first.
_START_NO_PROGRAM = """
require("child_process").ChildProcess.prototype.spawn = ({file}) => {
    throw new Error(`boxd does not let Yarn start ${file} while it has a registry's login`);
};
"""
# A ${NAME} in a file of settings, with no fallback.
_REQUIRED_VARIABLE = re.compile(rb"\$\{(\w+)\}")
# This is given a registry and those that it stands in for. It points the addresses in a yarn.lock at the first.
_REDIRECT_LOCK = """
const fs = require("fs");
const [registry, ...replaced] = process.argv.slice(1).map(url => url.replace(/\\/*$/, "/"));
let lock = fs.readFileSync("yarn.lock", "utf8");
for (const url of replaced) lock = lock.split(`resolved "${url}`).join(`resolved "${registry}`);
fs.writeFileSync("yarn.lock", lock);
"""


def manager_bin(name: str) -> str:
    """Return the directory of an environment that has the command of this manager."""
    return f"{NodeRecipe.FOLDER}/{name}/bin"


class ManagerInstall:
    """One install with pnpm or with Yarn. Call `run` once."""

    def __init__(self, recipe: NodeRecipe, context: InstallContext, settings: InstallSettings) -> None:
        assert recipe.manager
        self._manager = recipe.manager
        self._recipe = recipe
        self._context = context
        self._settings = settings
        self._restrictions = settings.npm.restrictions

        self._bin = f"{context.environment}/{manager_bin(self._manager.name)}"
        self._folder = posixpath.dirname(self._bin)
        # The cache is in the environment, since nothing else lasts from one sandbox to the next.
        self._cache = f"{self._folder}/cache"
        self._directory = f"{context.project}/{recipe.directory}"
        self._lock_path = posixpath.normpath(f"{recipe.directory}/{LOCK_OF[self._manager.name]}")
        self._lock = context.manifests.get(self._lock_path)
        # Whether the lock file alone decides every version.
        self._is_locked = bool(self._lock) and not recipe.overrides
        self._cutoff = earliest_cutoff(recipe, settings.npm.cutoffs)
        self._ignores_scripts = "ignore-scripts" in self._restrictions or "--ignore-scripts" in recipe.options

    async def run(self) -> None:
        """Install the manager and the dependencies, and record the result in the context's layout."""
        context = self._context
        has_login = self._settings.has_npm_login
        self._check_restrictions()
        if has_login:
            self._check_that_nothing_is_built_while_fetched()

        files = {_STARTER_FILE: self._starter(), _GUARD_FILE: _START_NO_PROGRAM}
        async with context.sandbox(self._access(with_logins=True), files):
            await self._fetch_manager()
            await self._check_cutoff()
            await self._point_at_the_registry()
            if has_login:
                await self._fill_cache()
            else:
                await self._install()
        if has_login:
            context.report("Installing the fetched packages, without the registry's login")
            async with context.sandbox(self._access(with_logins=False), {}):
                await self._install()

        context.layout.environment_bins.append(manager_bin(self._manager.name))
        if self._manager.is_berry:
            # It runs a script only if these files are as it installed them.
            context.layout.replaced_files.append(self._lock_path)
            if self._recipe.overrides:
                packages = [path for path in context.manifests if posixpath.basename(path) == "package.json"]
                context.layout.replaced_files += packages

    def _check_restrictions(self) -> None:
        """Raise for a restriction of npm's that this manager does not have, unless the lock file shows it is met."""
        for key in self._restrictions:
            mark = _MARK_OF_RESTRICTED.get(key)
            may_be_broken = mark and (not self._is_locked or mark.search(self._lock or b""))
            if may_be_broken or (key == "strict-allow-scripts" and not self._ignores_scripts):
                variable = "npm_config_" + key.replace("-", "_")
                raise InstallFailedError(
                    f"Your npm settings have {key}, which {self._manager.name} cannot apply to this project.",
                    f'Set {variable} = "{"all" if mark else "false"}" in `env` under [install] in boxd.toml.',
                )

    def _check_that_nothing_is_built_while_fetched(self) -> None:
        if self._manager.name == "yarn" and any(map(_BUILT_WHILE_FETCHED.search, self._context.manifests.values())):
            raise InstallFailedError(
                "The project has a package from git or from `exec:`, whose code Yarn would run with your npm login.",
                "Take that package from a registry, or install the project with npm or pnpm.",
            )

    def _access(self, *, with_logins: bool) -> Access:
        access = self._settings.for_npm(with_logins=with_logins)
        env = self._stand_ins_for_variables() | dict(access.env)
        # Install scripts often call the manager that runs them.
        env["PATH"] = f"{self._bin}:{env.get('PATH', self._context.image.path)}"
        for option in self._recipe.options:
            if option.startswith("--registry="):
                env["npm_config_registry"] = option.partition("=")[2]
        server_registry = env.get("npm_config_registry")
        if server_registry:
            env["pnpm_config_registry"] = server_registry
            env["YARN_NPM_REGISTRY_SERVER" if self._manager.is_berry else "YARN_REGISTRY"] = server_registry

        files = dict(access.files)
        if self._manager.is_berry:
            settings = json.dumps(berry_settings(self._settings.npm, env, with_logins=with_logins))
            files[BERRY_SETTINGS] = settings
            files[BERRY_SETTINGS_WITHOUT_PLUGINS] = settings
        elif self._manager.name == "yarn" and with_logins and self._settings.has_npm_login:
            # Yarn 1 otherwise sends a login only for the packages of a scope.
            files[".npmrc"] += "always-auth=true\n"
        return Access(env, files)

    def _stand_ins_for_variables(self) -> dict[str, str]:
        """Return a value for each variable in the project's settings, like the one that holds a login.

        If one is unset, Yarn refuses to run, and pnpm ignores the whole file with its private registries.
        """
        names: set[str] = set()
        for path, content in self._context.manifests.items():
            if posixpath.basename(path) in (".npmrc", BERRY_SETTINGS):
                names.update(name.decode() for name in _REQUIRED_VARIABLE.findall(content))
        return dict.fromkeys(names - {"HOME", "PATH", "TMPDIR", *self._context.image.env}, "unset")

    def _starter(self) -> str:
        """Return the script that stands for the manager on the PATH, during the install and when the server runs."""
        words = [f"{self._folder}/node_modules/.bin/{self._manager.name}"]
        env = {}
        if self._manager.name == "pnpm":
            words += _PNPM_ALWAYS
        else:
            # A project may bring a Yarn of its own, which is not the one that was asked for.
            env["YARN_IGNORE_PATH"] = "1"
        if self._manager.is_berry:
            # With Plug'n'Play, a plain `node FILE` would find no package.
            env["YARN_NODE_LINKER"] = "node-modules"
            env["YARN_INSTALL_STATE_PATH"] = f"{self._folder}/install-state.gz"
            env["YARN_ENABLE_TELEMETRY"] = "0"
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
        return f'#!/bin/sh\n{exports}exec {shlex.join(words)} "$@"\n'

    async def _fetch_manager(self) -> None:
        """Install the manager apart from the project, whose settings could name a registry with another program."""
        context = self._context
        name = self._manager.name
        options = ["--ignore-scripts", "--engine-strict", f"--prefix={self._folder}"]
        # The cutoff of a spec is for the server's packages. The user's own holds for all that is installed.
        cutoff = earliest(self._settings.npm.cutoffs)
        if cutoff:
            options.append(f"{CUTOFF_OPTION}={as_date(cutoff)}")

        await context.run("mkdir", "-p", self._bin)
        try:
            await context.run("npm", "install", *options, "--", self._manager.package)
        except InstallFailedError as error:
            error.advice += f" The project asks for {name} {self._manager.version}, which npm could not install."
            error.fixes += (SetOption(BoxKey.NODE, purpose="If the log says that it needs another Node"),)
            raise
        await context.run("cp", f"{SCRATCH}/{_STARTER_FILE}", f"{self._bin}/{name}")
        await context.run("chmod", "755", f"{self._bin}/{name}")

    async def _check_cutoff(self) -> None:
        """Raise if the manager would have to choose versions, and cannot keep to the cutoff."""
        if not self._cutoff or self._is_locked:
            return
        name = self._manager.name
        version = await self._context.run(f"{self._bin}/{name}", "--version", quiet=True)
        numbers = tuple(int(number) for number in re.findall(r"\d+", version))
        if name != "pnpm" or numbers < _PNPM_WITH_CUTOFFS:
            raise InstallFailedError(
                f"{name} {version} cannot leave out the releases after a date, and would have to choose versions.",
                "Give the project a lock file and no constraints, or remove the cutoff.",
            )

    async def _point_at_the_registry(self) -> None:
        """Have Yarn 1 fetch locked packages from the user's registry, as npm does, and not from the public one."""
        if self._manager.name != "yarn" or self._manager.is_berry or not self._lock:
            return
        context = self._context
        registry = await context.run("npm", "config", "get", DEFAULT_REGISTRY, cwd=self._directory, quiet=True)

        # With no settings at all, each program tells its public registry.
        unconfigured = ("env", "-i", f"PATH={self._bin}:{context.image.path}", f"HOME={SCRATCH}/tmp")
        public = []
        for program in ("npm", "yarn"):
            question = (*unconfigured, program, "config", "get", DEFAULT_REGISTRY)
            public.append(await context.run(*question, cwd=self._folder, quiet=True))
        if registry not in public:
            await context.run("node", "-e", _REDIRECT_LOCK, registry, *public, cwd=self._directory)

    async def _fill_cache(self) -> None:
        """Fetch every package without running any code of a package's or of the project's."""
        env = {}
        if self._manager.name == "pnpm":
            # `fetch` needs only the lock file, so it does not miss the hooks that the lock file was made with.
            command = ["fetch"] if self._is_locked else ["install", "--no-frozen-lockfile"]
            args = [*command, *self._pnpm_options(), "--config.ignore-scripts=true", "--config.ignore-pnpmfile=true"]
        else:
            args = self._install_args(with_scripts=False)
            env["GIT_ALLOW_PROTOCOL"] = "none"
            users_options = self._settings.env.get("NODE_OPTIONS", "")
            env["NODE_OPTIONS"] = f"{users_options} --require={SCRATCH}/{_GUARD_FILE}"
            if self._manager.is_berry:
                env["YARN_RC_FILENAME"] = BERRY_SETTINGS_WITHOUT_PLUGINS
                env["YARN_ENABLE_SCRIPTS"] = "false"
        await self._run_manager(args, env)
        remove = ("-name", "node_modules", "-prune", "-exec", "rm", "-rf", "{}", "+")
        await self._context.run("find", ".", *remove, cwd=self._directory)
        await self._context.run("rm", "-f", f"{self._folder}/install-state.gz")

    async def _install(self) -> None:
        await self._run_manager(self._install_args(with_scripts=not self._ignores_scripts), {})
        await self._context.run("rm", "-rf", self._cache)
        if self._manager.is_berry and self._manager.major < 4:
            # It loads these files of Plug'n'Play wherever they exist, so empty ones must hide the project's own.
            paths = [posixpath.normpath(f"{self._recipe.directory}/{name}") for name in _PLUG_AND_PLAY_FILES]
            await self._context.run("touch", "--", *paths, cwd=self._context.project)
            self._context.layout.replaced_files += paths

    async def _run_manager(self, args: list[str], env: dict[str, str]) -> None:
        name = self._manager.name
        if self._manager.is_berry:
            env = self._berry_variables() | env
        try:
            await self._context.run(f"{self._bin}/{name}", *args, cwd=self._directory, env=env)
        except InstallFailedError as error:
            if self._lock:
                error.advice += f" If {LOCK_OF[name]} is out of date, run `{name} install` in the project."
            raise

    def _install_args(self, *, with_scripts: bool) -> list[str]:
        # Yarn brings a lock file up to date by itself, and would then get past a cutoff or a restriction.
        freezes_yarn = bool(self._cutoff or self._restrictions.keys() & _MARK_OF_RESTRICTED.keys())
        if self._manager.name == "pnpm":
            frozen = "--frozen-lockfile" if self._is_locked else "--no-frozen-lockfile"
            args = ["install", frozen, "--prefer-offline", *self._pnpm_options()]
            no_scripts = "--ignore-scripts"
        elif self._manager.is_berry:
            args = ["install", "--immutable"] if freezes_yarn else ["install"]
            no_scripts = "--skip-builds" if self._manager.major == 2 else "--mode=skip-build"
        else:
            args = ["install", "--non-interactive", "--no-progress", "--prefer-offline", "--production=false"]
            args.append(f"--cache-folder={self._cache}")
            if freezes_yarn:
                args.append("--frozen-lockfile")
            if "engine-strict" not in self._restrictions:
                args.append("--ignore-engines")
            no_scripts = "--ignore-scripts"
        return args if with_scripts else [*args, no_scripts]

    def _pnpm_options(self) -> list[str]:
        config = {
            "store-dir": f"{self._cache}/store",
            "cache-dir": f"{self._cache}/metadata",
            "enable-global-virtual-store": "false",
            "strict-dep-builds": "false",
        }
        if self._manager.is_flat:
            config["node-linker"] = "hoisted"
        if "engine-strict" in self._restrictions:
            config["engine-strict"] = "true"
        # A project that has not chosen is likely to be from before pnpm asked for that, when all scripts ran.
        if not (self._manager.has_script_policy or self._settings.npm.has_script_policy):
            config["dangerously-allow-all-builds"] = "true"
        if self._is_locked:
            config["trust-lockfile"] = "true"
        elif self._cutoff:
            config["minimum-release-age"] = str(_age_in_minutes(self._cutoff))
            config["minimum-release-age-strict"] = "true"
        return ["--reporter=append-only", *(f"--config.{key}={value}" for key, value in config.items())]

    def _berry_variables(self) -> dict[str, str]:
        return {
            "YARN_GLOBAL_FOLDER": self._cache,
            "YARN_CACHE_FOLDER": f"{self._cache}/packages",
            "YARN_ENABLE_IMMUTABLE_INSTALLS": "false",
            "YARN_ENABLE_INLINE_BUILDS": "true",
            "YARN_ENABLE_COLORS": "false",
        }


def _age_in_minutes(cutoff: str) -> int:
    """Return how long ago a cutoff is, which is the only form in which pnpm takes one."""
    try:
        date = datetime.fromisoformat(as_date(cutoff))
    except ValueError:
        raise InstallFailedError(f"The cutoff {cutoff!r} is not a date.", "Write it like 2026-07-01.") from None
    age = datetime.now(UTC) - (date if date.tzinfo else date.replace(tzinfo=UTC))
    return max(math.ceil(age.total_seconds() / 60), 0)
