"""The recipe for a Python environment, and its steps with uv or with pip."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import tomlkit

from boxd.commandline.command import Command, Ecosystem
from boxd.errors import InstallFailedError
from boxd.model.server import NPM_CONSTRAINT
from boxd.policy.plan import Plan
from boxd.provision.install import index_order
from boxd.provision.install.context import SCRATCH, TOOLS, InstallContext
from boxd.provision.install.cutoffs import as_date, earliest
from boxd.provision.install.manifests import Manifests, strings, upwards
from boxd.provision.install.manifests import field as table
from boxd.provision.install.project_indexes import (
    HEADER_FILE,
    ProjectIndex,
    index_settings_in,
    indexes_for_uv,
    place_of,
    project_indexes,
)
from boxd.provision.install.python_settings import ALL, PythonSettings
from boxd.provision.install.requirements import Requirements, check_index_option, script_header
from boxd.provision.install.settings import Settings
from boxd.tasks import in_thread

_UV = f"{TOOLS}/uv"
_CUTOFF = "--exclude-newer="
_BUILD_SETTINGS = ("hatch.build", "setuptools", "flit", "pdm.build", "uv.build-backend", "maturin", "scikit-build")
_PIP_OPTIONS = {"--find-links": "--find-links", "--allow-insecure-host": "--trusted-host"}
# Run in the new environment: the executables of the package that was asked for by name or by address.
_LIST_EXECUTABLES = """
import importlib.metadata as metadata, json, os, re, sys
plain = lambda name: re.sub("[-_.]+", "-", name or "").lower()
found = list(metadata.distributions())
asked = [d for d in found if plain(d.metadata["Name"]) == plain(sys.argv[1])]
asked = asked or [d for d in found if d.read_text("direct_url.json")]
print(json.dumps(sorted({f.name for d in asked for f in d.files or () if f.parent.name == "bin"})))
"""


@dataclass(frozen=True)
class PythonRecipe:
    """What to install into a virtual environment."""

    ECOSYSTEM: ClassVar[Ecosystem] = "python"
    # Its directory in the environment.
    FOLDER: ClassVar[str] = "venv"

    # Relative to the project. The installer runs here.
    directory: str = "."
    python: str | None = None
    # The options of `uv sync`, where the project is one that uv manages.
    sync: tuple[str, ...] | None = None
    # Arguments that name the project's dependencies: for uv, and for pip, which reads fewer kinds of file.
    for_uv: tuple[str, ...] = ()
    for_pip: tuple[str, ...] = ()
    # What `uv sync` would not install.
    extra: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    # The versions in uv.lock, for pip.
    locked: tuple[str, ...] = ()
    # The executable to look for, where the command only guessed it from the package's name.
    guess: str | None = None
    env: dict[str, str] = field(default_factory=dict)

    async def install(self, shop: InstallContext, settings: Settings) -> None:
        venv = f"{shop.environment}/{self.FOLDER}"
        cwd = posixpath.normpath(f"{shop.project}/{self.directory}")
        project = self._indexes_of_the_project(shop.manifests)
        variables = settings.for_python().env
        for_pip = await in_thread(index_order.with_all_named, settings.python, self.options, project, variables)
        for_uv = await in_thread(index_order.in_order_for_uv, for_pip, project, variables)
        # Which of the two runs is not known yet. pip ranks no index, so the order for uv serves it as well.
        settings = replace(settings, python=for_uv)
        for note in settings.python.notes:
            shop.report(note)
        files = {
            "constraints.txt": "\n".join((*self.constraints, *settings.python.constraints)),
            "locked.txt": "\n".join(self.locked),
        }
        async with shop.sandbox(settings.for_python(), files):
            if await shop.can_run(_UV, "--version"):
                await self._with_uv(shop, for_uv, venv, cwd)
            else:
                shop.report("uv does not run in this image, so pip is used")
                await self._with_pip(shop, for_pip, venv, cwd)
            shop.layout.environment_bins.append(f"{self.FOLDER}/bin")
            if self.guess is not None:
                listed = await shop.run(f"{venv}/bin/python", "-I", "-c", _LIST_EXECUTABLES, self.guess, quiet=True)
                shop.layout.program = _choose(self.guess, strings(json.loads(listed)))

    def _indexes_of_the_project(self, manifests: Mapping[str, bytes]) -> list[ProjectIndex]:
        """The manifests also hold those of local dependencies, whose indexes no installer uses."""
        found = []
        for index in project_indexes(manifests):
            if index.form in ("source", "pip section") and self.sync is not None:  # `uv sync` reads neither.
                continue
            if index.is_unknown_to_pip:
                is_read = (posixpath.dirname(index.path) or ".") in upwards(self.directory)
            else:
                is_read = "-r" in self.extra
            if is_read:
                found.append(index)
        return found

    async def _with_uv(self, shop: InstallContext, settings: PythonSettings, venv: str, cwd: str) -> None:
        env = {**self.env, "VIRTUAL_ENV": venv, "UV_PROJECT_ENVIRONMENT": venv}
        # The image's own packages stay visible behind the environment's.
        await shop.run(_UV, "venv", "--system-site-packages", f"--python={await self._python(shop)}", venv, quiet=True)
        # Restrictions are given as options, since the project's own settings would win over a file of boxd's.
        common = [f"--python={venv}/bin/python", "--compile-bytecode", *self._passed_options]
        cutoff = self._cutoff(settings)
        if cutoff:
            common.append(f"--exclude-newer={cutoff}")
        if settings.no_index:
            common.append("--no-index")
        common += [f"--exclude-newer-package={entry}" for entry in settings.package_cutoffs]
        if self.sync is not None:
            await shop.run(
                _UV, "sync", "--editable", *common, *_formats_for_sync(settings), *self.sync, cwd=cwd, env=env
            )
        # After a sync this changes only what the constraints rule out.
        is_constrained = bool(self.constraints or settings.constraints)
        wanted = (*(self.for_uv if self.sync is None or is_constrained else ()), *self.extra)
        if wanted:
            limits = ["-c", f"{SCRATCH}/constraints.txt"] if is_constrained else []
            limits += _limits_for_pip(settings, wanted)
            await shop.run(_UV, "pip", "install", *common, *limits, *wanted, cwd=cwd, env=env)

    async def _with_pip(self, shop: InstallContext, settings: PythonSettings, venv: str, cwd: str) -> None:
        options = []
        for option, _, value in (word.partition("=") for word in self._passed_options):
            if option not in _PIP_OPTIONS:
                raise _needs_uv(option, shop.image.name)
            options.append(f"{_PIP_OPTIONS[option]}={value}")
        _check_that_pip_skips_no_index(shop, settings)
        if chosen := [word for word in self.sync or () if word not in ("--no-dev", "--frozen", "--locked")]:
            raise _needs_uv(chosen[0], shop.image.name)
        if any(index.must_win for index in settings.extras):
            raise InstallFailedError(
                f"An extra index needs uv, which does not run in the image {shop.image.name}. "
                "pip would take a public package of the same name if that is newer, or if the index is down.",
                "Make it the default index, with PIP_INDEX_URL, or use an image that is based on glibc.",
            )
        cutoff = self._cutoff(settings)
        if cutoff:
            options.append(f"--uploaded-prior-to={as_date(cutoff)}")
        if settings.no_index:
            options.append("--no-index")
        # A Python's own pip is used through the system's packages, which saves installing one.
        python = await self._python(shop)
        program = f"python{python}" if python[0].isdigit() else python
        await shop.run(program, "-m", "venv", "--system-site-packages", "--without-pip", venv)
        wanted = (*self.for_pip, *self.extra)
        if wanted:
            limits = ["-c", f"{SCRATCH}/constraints.txt", "-c", f"{SCRATCH}/locked.txt"]
            limits += _limits_for_pip(settings, wanted)
            pip = (f"{venv}/bin/python", "-m", "pip", "install")
            await shop.run(*pip, *options, *limits, *wanted, cwd=cwd, env=self.env)

    async def _python(self, shop: InstallContext) -> str:
        """The interpreter to ask for. One at a path of the host's is stood in for by the sandbox's of that release."""
        release = shop.plan.python_release
        if release is None:
            return self.python or "python3"
        is_that_release = f"import sys; sys.exit(not sys.version.startswith('{release}.'))"
        if self.python and self.python.startswith("/") and await shop.can_run(self.python, "-c", is_that_release):
            return self.python
        return release

    @property
    def _passed_options(self) -> list[str]:
        """The indexes and the cutoff are left out, since those are merged with the user's."""
        merged = (_CUTOFF, *(f"{option}=" for option in index_order.INDEX_OPTIONS))
        return [word for word in self.options if not word.startswith(merged)]

    def _cutoff(self, settings: PythonSettings) -> str | None:
        own = [word.removeprefix(_CUTOFF) for word in self.options if word.startswith(_CUTOFF)]
        return earliest([cutoff for cutoff in own[-1:] if cutoff != "false"] + settings.cutoffs)


def _check_that_pip_skips_no_index(shop: InstallContext, settings: PythonSettings) -> None:
    """pip does not read the indexes that a project names for uv, so each must be the one that pip uses anyway."""
    in_use = place_of(settings.default.url) if settings.default else None
    for index in project_indexes(shop.manifests):
        if index.is_unknown_to_pip and place_of(index.url) != in_use:
            raise InstallFailedError(
                f"The index in {index.path} needs uv, which does not run in the image {shop.image.name}. "
                "pip would take public packages of the same names.",
                "Make it the default index, with PIP_INDEX_URL, or use an image that is based on glibc.",
            )


def _formats_for_sync(settings: PythonSettings) -> list[str]:
    """The options of `uv sync` that forbid builds or wheels."""
    options = []
    for option, packages in ("--no-build", settings.only_binary), ("--no-binary", settings.no_binary):
        options += [option] if ALL in packages else [f"{option}-package={name}" for name in packages]
    return options


def _limits_for_pip(settings: PythonSettings, wanted: tuple[str, ...]) -> list[str]:
    """The options of `pip install` and `uv pip install` that forbid builds or wheels, and that require hashes."""
    # pip lets a later option override an earlier one, so the packages that are exceptions come last.
    formats = [f"--only-binary={name}" for name in settings.only_binary]
    formats += [f"--no-binary={name}" for name in settings.no_binary]
    options = sorted(formats, key=lambda option: not option.endswith(ALL))
    # Only a requirements file can hold hashes, so they cannot be asked of a package that the command names.
    is_from_files = set(wanted[::2]) == {"-r"} and not {"pyproject.toml", HEADER_FILE} & set(wanted)
    if settings.require_hashes and is_from_files:
        options.append("--require-hashes")
    return options


def python_recipe(plan: Plan, command: Command, manifests: Manifests, base: str) -> PythonRecipe | None:
    """None if there is nothing to install. `base` is the command's working directory in the project."""
    recipe = PythonRecipe(directory=base)
    script = plan.project.script if plan.project else None
    header = script_header(manifests, script) if script and command.argv[0] == "python3" else None
    if header is not None and script:
        recipe = _from_header(manifests, posixpath.dirname(script) or ".", header)
    elif plan.project and not command.tool and not command.skip_project:
        found = (_from_project(manifests, directory, command) for directory in upwards(plan.project.manifest_directory))
        recipe = next(filter(None, found), recipe)

    requirements = Requirements(manifests, recipe.directory)
    extra = list(recipe.extra)
    for package in filter(None, (command.tool, *command.packages)):
        if package.startswith("."):
            package = f"./{posixpath.relpath(f'/{base}', f'/{recipe.directory}')}/{package}"
        extra += requirements.requirement(package, "The command")
    for written in command.requirement_files:
        extra += ["-r", requirements.file(manifests.path(base, written, "The command"), "the command")]
    # Only uv can tell which interpreter a request like `>=3.12` means, so that takes an environment, if an empty one.
    needs_choosing = command.python is not None and plan.python_release is None
    if not (recipe.for_uv or extra or recipe.sync is not None or needs_choosing):
        return None
    if not command.tool:
        _take_index_settings(manifests, recipe.directory, plan.project_settings.get("uv.toml"))
    for option in command.installer_options:
        check_index_option(option, "The command")
    cutoff = (f"--exclude-newer={plan.exclude_newer}",) if plan.exclude_newer else ()
    return replace(
        recipe,
        python=command.python,
        extra=tuple(extra),
        options=(*(word for word in command.installer_options if not (cutoff and "--exclude-newer" in word)), *cutoff),
        constraints=tuple(text for text in plan.constraints if not NPM_CONSTRAINT.fullmatch(text)),
        guess=command.argv[0] if command.guessed else None,
    )


def _take_index_settings(manifests: Manifests, directory: str, carried: str | None) -> None:
    """uv follows the nearest settings, also where it installs nothing else of that project."""
    for folder in upwards(directory):
        uv_toml = manifests.peek(posixpath.join(folder, "uv.toml"))
        if uv_toml is not None:
            if b"index" in uv_toml:
                manifests.read(folder, "uv.toml")
            return
        path = posixpath.normpath(posixpath.join(folder, "pyproject.toml"))
        settings = index_settings_in(manifests.peek(path) or b"")
        if settings:
            # Only these are taken, so that an edit to the rest of the file installs nothing.
            if path not in manifests.files:
                manifests.replace(folder, "uv.toml", tomlkit.dumps(settings))
            return
    if carried:
        manifests.replace(directory, "uv.toml", carried)


def _from_header(manifests: Manifests, directory: str, metadata: dict[str, Any]) -> PythonRecipe:
    # The installer gets the header alone, so that an edit to the code below it installs nothing.
    dependencies = tuple(strings(metadata.get("dependencies")))
    if not dependencies:
        return PythonRecipe(directory)
    Requirements(manifests, directory).references(directory, metadata)
    lines = ["/// script", *tomlkit.dumps(metadata).splitlines(), "///"]
    manifests.replace(directory, HEADER_FILE, "".join(f"# {line}\n" for line in lines))
    # `uv pip install` skips a header's indexes, and would take public packages of the same names.
    has_indexes = any(indexes_for_uv(table(metadata, "tool", "uv"), HEADER_FILE))
    sync = ("--script", HEADER_FILE, "--active") if has_indexes else None
    return PythonRecipe(directory, sync=sync, for_uv=("-r", HEADER_FILE), for_pip=dependencies)


def _from_project(manifests: Manifests, directory: str, command: Command) -> PythonRecipe | None:
    requirements = Requirements(manifests, directory)
    pyproject = manifests.toml(directory, "pyproject.toml")
    project = table(pyproject, "project")
    for_uv: list[str] = []
    for_pip: list[str] = []
    extra: list[str] = []
    sync = None

    if _is_package(manifests, directory, pyproject):
        for_uv = requirements.requirement(".", "The project")
        for_pip = list(for_uv)
    elif project:
        requirements.pyproject(directory, pyproject)
        for_uv, for_pip = ["-r", "pyproject.toml"], strings(project.get("dependencies"))
    for_pip += [f"--editable={source}" for source in requirements.sources]

    root = _workspace_root(manifests, directory) if project else directory
    if root != directory:
        requirements.package(root)
    lock = manifests.toml(root, "uv.lock") if project else {}
    if project and (lock or root != directory or command.uv_run is not None):
        sync = ("--no-dev",) if command.uv_run is None else command.uv_run
        manifests.read(root, "uv.toml")
        if for_uv[0] == "-e" and "build-system" not in pyproject:
            extra = ["-e", "."]  # uv would sync its dependencies and leave its scripts out.
    lists_dependencies = bool(lock or project.get("dependencies"))
    if manifests.exists(directory, "requirements.txt") and not (sync is not None and lists_dependencies):
        extra += ["-r", requirements.file(manifests.path(directory, "requirements.txt", directory), "the project")]
    only_poetry_knows = table(pyproject, "tool", "poetry", "dependencies").keys() - {"python"}
    if only_poetry_knows and not extra and for_uv[:1] != ["-e"] and not project.get("dependencies"):
        raise InstallFailedError(
            "The project is not a package, and lists its dependencies in a form that only Poetry reads.",
            "Run `poetry export -o requirements.txt` in it, or list them under [project] in pyproject.toml.",
        )
    if not for_uv and not extra:
        return None
    locked, env = _locked_versions(lock), _version_without_git(pyproject)
    return PythonRecipe(directory, None, sync, tuple(for_uv), tuple(for_pip), tuple(extra), locked=locked, env=env)


def _is_package(manifests: Manifests, directory: str, pyproject: dict[str, Any]) -> bool:
    """Whether the project itself is installed, rather than only what it depends on."""
    project, tool = table(pyproject, "project"), table(pyproject, "tool")
    if isinstance(said := table(tool, "uv").get("package", table(tool, "poetry").get("package-mode")), bool):
        return said
    if project or "poetry" in tool:
        described = project or table(tool, "poetry")
        module = re.sub(r"[-.]", "_", str(described.get("name"))).lower()
        # Templates declare a build system even for a lone script, in which it would find nothing to package.
        has_code = any(manifests.exists(directory, name) for name in ("src", module, f"{module}.py", "setup.py"))
        settings = [table(tool, *path.split(".")) for path in _BUILD_SETTINGS]
        says_where = any(settings) or bool(described.get("packages"))
        needs_build = bool(described.get("scripts") or described.get("dynamic"))
        return needs_build or ("build-system" in pyproject and (has_code or says_where))
    setup_cfg = manifests.peek(posixpath.join(directory, "setup.cfg")) or b""
    return manifests.exists(directory, "setup.py") or bool(re.search(rb"\[(metadata|options)\]", setup_cfg))


def _workspace_root(manifests: Manifests, directory: str) -> str:
    for parent in upwards(directory):
        if b"[tool.uv.workspace]" in (manifests.peek(posixpath.join(parent, "pyproject.toml")) or b""):
            return parent
    return directory


def _locked_versions(lock: dict[str, Any]) -> tuple[str, ...]:
    packages = [entry for entry in lock.get("package", ()) if "registry" in table(entry, "source")]
    # A package that is locked at several versions depends on markers that only uv can weigh.
    versions = Counter(entry.get("name") for entry in packages)
    return tuple(
        f"{entry.get('name')}=={entry.get('version')}" for entry in packages if versions[entry.get("name")] == 1
    )


def _version_without_git(pyproject: dict[str, Any]) -> dict[str, str]:
    """A project is staged without .git, so a build that takes its version from there needs another."""
    if "version" not in strings(table(pyproject, "project").get("dynamic")):
        return {}
    names = ("SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION", "UV_DYNAMIC_VERSIONING_BYPASS")
    builders = " ".join(strings(table(pyproject, "build-system").get("requires")))
    return dict.fromkeys(names, "0.0.0") if re.search("scm|vcs|pdm|dynamic.versioning", builders) else {}


def _choose(guess: str, executables: list[str]) -> str:
    if guess in executables:
        return guess
    if len(executables) == 1:
        return executables[0]
    raise InstallFailedError(
        f"The package has no executable named {guess!r}. It has: {', '.join(executables) or 'none'}.",
        "Name the one to run: `uvx --from PACKAGE EXECUTABLE`.",
    )


def _needs_uv(option: str, image: str) -> InstallFailedError:
    return InstallFailedError(
        f"The option {option} needs uv, which does not run in the image {image}.",
        "Remove the option, or use an image that is based on glibc.",
    )
