"""Makes the Python part of a recipe, from a server's command and its project. `python_install` installs it."""

import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import tomlkit

from boxd.commandline.command import Command, Ecosystem
from boxd.commandline.launcher_options import LauncherOption
from boxd.errors import InstallFailedError
from boxd.model.server import NPM_CONSTRAINT
from boxd.policy.plan import Plan
from boxd.provision.install.manifests import Manifests, as_strings, directory_and_parents, get_table
from boxd.provision.install.project_indexes import HEADER_FILE, index_settings_in, indexes_for_uv
from boxd.provision.install.python_locks.finding import LockFormat, add_lock, find_lock, group_options
from boxd.provision.install.requirements import RequirementsReader, check_index_option, script_header

# uv's option for the date after which a release is too new to install.
CUTOFF_OPTION = "--exclude-newer"

# The tables under [tool] in which a build backend is told where the package's code is.
_BUILD_TABLES = ("hatch.build", "setuptools", "flit", "pdm.build", "uv.build-backend", "maturin", "scikit-build")
# A setup.cfg with neither of these sections only configures tools.
_PACKAGE_SECTION = re.compile(rb"\[(metadata|options)\]")
# The build requirements that take a package's version from git, and the variables that give them one instead.
_VERSION_FROM_GIT = re.compile("scm|vcs|pdm|dynamic.versioning")
_VERSION_VARIABLES = ("SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION", "UV_DYNAMIC_VERSIONING_BYPASS")
_POETRY_BUILD_SYSTEM = {"requires": ["poetry-core"], "build-backend": "poetry.core.masonry.api"}


@dataclass(frozen=True)
class PythonRecipe:
    """What to install into a virtual environment.

    The names and the values of the fields go into the recipe's digest, which is stored. Do not rename a field.
    """

    ECOSYSTEM: ClassVar[Ecosystem] = "python"
    # The virtual environment's directory in the environment.
    FOLDER: ClassVar[str] = "venv"

    # Where the installer runs, relative to the project.
    directory: str = "."
    # The Python that the command asks for: a release, a range of releases or a path.
    python: str | None = None
    # The options of `uv sync`. None if the project is not one that uv manages, in which case there is no sync.
    sync: tuple[str, ...] | None = None
    # The arguments that name the project's dependencies: for uv, and for pip, which reads fewer kinds of file.
    for_uv: tuple[str, ...] = ()
    for_pip: tuple[str, ...] = ()
    # The arguments that name what `uv sync` would not install, such as the command's own packages.
    extra: tuple[str, ...] = ()
    # The command's options for the installer, as uv spells them, each like "--index=URL".
    options: tuple[str, ...] = ()
    # Those of `box.constraints` that are written for Python.
    constraints: tuple[str, ...] = ()
    # The versions in uv.lock, as constraints for pip, which cannot read that file.
    locked: tuple[str, ...] = ()
    # The executable to look for, if the command only guessed it from the package's name.
    guess: str | None = None
    # The variables that the project's build needs.
    env: dict[str, str] = field(default_factory=dict)
    # The name of a lock file in `directory` that uv does not read. It takes the place of `sync` and of `for_uv`.
    lock_file: str | None = None
    # The groups and the extras to take from it, as the options of `uv sync`, and whether the project is a package too.
    lock_options: tuple[str, ...] = ()
    installs_project: bool = False
    # The options of `uv pip install` that name a file of constraints or of overrides.
    file_options: tuple[str, ...] = ()
    # For a dry run: whether to leave out the user's constraints, and whether to ask only the first extra index.
    ignores_constraints: bool = False
    only_first_extra: bool = False


def make_python_recipe(plan: Plan, command: Command, manifests: Manifests, cwd: str) -> PythonRecipe | None:
    """Return what a command needs installed for Python, or None if it needs nothing.

    `cwd` is the command's working directory, relative to the project. The files that are read are added to `manifests`.
    """
    recipe = _from_header_or_project(plan, command, manifests) or PythonRecipe(directory=cwd)
    extra = (*recipe.extra, *_command_requirements(command, manifests, cwd, recipe.directory))
    file_options = []
    for file_option in _add_option_files(plan, command, manifests, recipe.directory):
        if file_option.name == "--with-requirements":
            extra = (*extra, "-r", str(file_option.value))
        else:
            file_options.append(str(file_option))

    has_dependencies = bool(recipe.for_uv or extra or recipe.lock_file) or recipe.sync is not None
    # Only uv can tell which interpreter a request like `>=3.12` means, so that takes an environment, if an empty one.
    must_choose_python = command.python is not None and plan.python_release is None
    # A setup may install packages itself, and needs a place for them.
    has_python_setup = plan.setup is not None and command.ecosystem == "python"
    if not (has_dependencies or must_choose_python or has_python_setup):
        return None

    if not command.tool:
        _add_index_settings(manifests, recipe.directory, plan.project_settings.get("uv.toml"))
    for option in command.installer_options:
        check_index_option(option, "The command")

    return replace(
        recipe,
        python=command.python,
        extra=extra,
        file_options=tuple(file_options),
        options=_installer_options(command, plan.exclude_newer),
        constraints=tuple(text for text in plan.constraints if not NPM_CONSTRAINT.fullmatch(text)),
        guess=command.argv[0] if command.guessed else None,
    )


def _from_header_or_project(plan: Plan, command: Command, manifests: Manifests) -> PythonRecipe | None:
    """Return the recipe for the script's header, or else for the nearest directory that lists dependencies."""
    if plan.project is None:
        return None

    script = plan.project.script
    if script and command.argv[0] == "python3":
        header = script_header(manifests, script)
        if header is not None:
            return _from_header(manifests, posixpath.dirname(script) or ".", header)

    if command.tool or command.skip_project:
        return None
    for directory in directory_and_parents(plan.project.manifest_directory):
        recipe = _from_project(manifests, directory, command)
        if recipe is not None:
            return recipe
    return None


def _command_requirements(command: Command, manifests: Manifests, cwd: str, directory: str) -> list[str]:
    """Return the arguments for the packages and files that the command names, for an installer in `directory`."""
    reader = RequirementsReader(manifests, directory)
    arguments = []
    # After --with-editable, a bare name is a directory and not a package on an index.
    editables = [path if path.startswith((".", "/", "file:")) else f"./{path}" for path in command.editables]
    for package in (command.tool, *command.packages, *editables):
        if not package:
            continue
        # The command's paths start at its own working directory, which need not be the installer's.
        if package.startswith("."):
            path_to_cwd = posixpath.relpath(f"/{cwd}", f"/{directory}")
            package = f"./{path_to_cwd}/{package}"
        arguments += reader.add_requirement(package, "The command")

    for written in command.requirement_files:
        path = manifests.resolve_path(cwd, written, "The command")
        arguments += ["-r", reader.add_file(path, "the command")]
    return arguments


def _add_option_files(plan: Plan, command: Command, manifests: Manifests, directory: str) -> list[LauncherOption]:
    """Give the installer the files that the command's options name, and return those options with the new paths.

    The policy has read them, since they need not be in a project.
    """
    reader = RequirementsReader(manifests, directory)
    options = []
    for number, option in enumerate(command.file_options):
        # This one has become one of the installer's settings.
        if option.name == "--config-file":
            continue
        name = f"boxd-{option.name.removeprefix('--')}-{number}.txt"
        manifests.replace(".", name, plan.installer_env["python"].files[str(option.value)])
        options.append(LauncherOption(option.name, reader.add_file(name, "the command")))
    return options


def _installer_options(command: Command, exclude_newer: str | None) -> tuple[str, ...]:
    """Return the command's options for the installer. A cutoff in the plan replaces any that the command has."""
    if not exclude_newer:
        return command.installer_options
    others = [option for option in command.installer_options if CUTOFF_OPTION not in option]
    return *others, f"{CUTOFF_OPTION}={exclude_newer}"


def _add_index_settings(manifests: Manifests, directory: str, callers_uv_toml: str | None) -> None:
    """Add the nearest settings that name an index, which uv follows even if it installs nothing of that project.

    `callers_uv_toml` is the text of the uv.toml where `boxd run` was called. It applies if the project has none.
    """
    for folder in directory_and_parents(directory):
        uv_toml = manifests.peek(posixpath.join(folder, "uv.toml"))
        if uv_toml is not None:
            if b"index" in uv_toml:
                manifests.read(folder, "uv.toml")
            return

        pyproject_path = posixpath.normpath(posixpath.join(folder, "pyproject.toml"))
        settings = index_settings_in(manifests.peek(pyproject_path) or b"")
        if settings:
            # Only these settings are taken, so that an edit to the rest of the file causes no install.
            if pyproject_path not in manifests.files:
                manifests.replace(folder, "uv.toml", tomlkit.dumps(settings))
            return

    if callers_uv_toml:
        manifests.replace(directory, "uv.toml", callers_uv_toml)


def _from_header(manifests: Manifests, directory: str, header: dict[str, Any]) -> PythonRecipe:
    """Return the recipe for the parsed `# /// script` header of a script in `directory`."""
    dependencies = tuple(as_strings(header.get("dependencies")))
    if not dependencies:
        return PythonRecipe(directory)
    RequirementsReader(manifests, directory).add_references(directory, header)

    # The installer gets the header alone, so that an edit to the code below it causes no install.
    lines = ["/// script", *tomlkit.dumps(header).splitlines(), "///"]
    manifests.replace(directory, HEADER_FILE, "".join(f"# {line}\n" for line in lines))

    # `uv pip install` skips a header's indexes, and would take public packages of the same names.
    has_indexes = any(indexes_for_uv(get_table(header, "tool", "uv"), HEADER_FILE))
    sync = ("--script", HEADER_FILE, "--active") if has_indexes else None
    return PythonRecipe(directory, sync=sync, for_uv=("-r", HEADER_FILE), for_pip=dependencies)


def _from_project(manifests: Manifests, directory: str, command: Command) -> PythonRecipe | None:
    """Return the recipe for the manifests in one directory, or None if they name nothing to install."""
    reader = RequirementsReader(manifests, directory)
    pyproject = manifests.read_toml(directory, "pyproject.toml")
    project = get_table(pyproject, "project")

    is_uvs = manifests.exists(_workspace_root(manifests, directory), "uv.lock")
    lock_format = find_lock(manifests, directory, command, is_uvs=is_uvs)
    if lock_format:
        return _from_lock_file(manifests, directory, command, lock_format)

    for_uv: list[str] = []
    for_pip: list[str] = []
    if _is_package(manifests, directory, pyproject):
        for_uv = reader.add_requirement(".", "The project")
        for_pip = list(for_uv)
    elif project:
        reader.add_pyproject(directory, pyproject)
        for_uv = ["-r", "pyproject.toml"]
        for_pip = as_strings(project.get("dependencies"))
    # pip does not read [tool.uv.sources], so it is given those local packages one by one.
    for_pip += [f"--editable={source}" for source in reader.sources]
    installs_itself = for_uv[:1] == ["-e"]

    sync = _find_uv_sync(manifests, reader, directory, command) if project else None
    extra: list[str] = []
    if sync and installs_itself and "build-system" not in pyproject:
        # uv would sync the project's dependencies and leave its scripts out.
        extra += ["-e", "."]

    sync_has_dependencies = sync is not None and bool(sync.lock or project.get("dependencies"))
    if manifests.exists(directory, "requirements.txt") and not sync_has_dependencies:
        path = manifests.resolve_path(directory, "requirements.txt", directory)
        extra += ["-r", reader.add_file(path, "the project")]

    if not (extra or installs_itself or project.get("dependencies")):
        _refuse_poetry_dependencies(pyproject)
        _refuse_pipfile(manifests, directory)
    if not for_uv and not extra:
        return None

    return PythonRecipe(
        directory,
        sync=sync.options if sync else None,
        for_uv=tuple(for_uv),
        for_pip=tuple(for_pip),
        extra=tuple(extra),
        locked=_locked_versions(sync.lock) if sync else (),
        env=_version_variables(pyproject),
    )


def _from_lock_file(manifests: Manifests, directory: str, command: Command, lock_format: LockFormat) -> PythonRecipe:
    """Return the recipe for a lock file that uv does not read."""
    add_lock(manifests, directory, lock_format)
    pyproject = manifests.read_toml(directory, "pyproject.toml")
    # Poetry builds a project itself, so one of its projects need not say how that is done.
    lacks_build_system = lock_format.manager == "poetry" and "build-system" not in pyproject
    if lacks_build_system:
        pyproject["build-system"] = _POETRY_BUILD_SYSTEM

    is_an_application = get_table(pyproject, "tool", "pdm").get("distribution") is False
    installs_project = not is_an_application and _is_package(manifests, directory, pyproject)
    if installs_project:
        RequirementsReader(manifests, directory).add_package(directory)
        if lacks_build_system:
            manifests.replace(directory, "pyproject.toml", tomlkit.dumps(pyproject))

    return PythonRecipe(
        directory,
        lock_file=lock_format.name,
        lock_options=group_options(command),
        installs_project=installs_project,
        env=_version_variables(pyproject),
    )


@dataclass(frozen=True)
class _UvSync:
    """How `uv sync` installs a project that uv manages."""

    options: tuple[str, ...]
    # The parsed uv.lock. It is empty if the project has none.
    lock: dict[str, Any]


def _find_uv_sync(manifests: Manifests, reader: RequirementsReader, directory: str, command: Command) -> _UvSync | None:
    """Return how to sync a project, and add the files that the sync reads. Return None if uv does not manage it.

    uv manages a project that has a lock file, is a member of a workspace, or is started by `uv run`.
    """
    root = _workspace_root(manifests, directory)
    is_member = root != directory
    if is_member:
        reader.add_package(root)

    lock = manifests.read_toml(root, "uv.lock")
    if not lock and not is_member and command.uv_run is None:
        return None

    manifests.read(root, "uv.toml")
    options = ("--no-dev",) if command.uv_run is None else command.uv_run
    return _UvSync(options, lock)


def _workspace_root(manifests: Manifests, directory: str) -> str:
    """Return the root of the uv workspace that a directory is in, or the directory itself if it is in none."""
    for folder in directory_and_parents(directory):
        pyproject = manifests.peek(posixpath.join(folder, "pyproject.toml")) or b""
        if b"[tool.uv.workspace]" in pyproject:
            return folder
    return directory


def _refuse_poetry_dependencies(pyproject: dict[str, Any]) -> None:
    """Raise if a project lists dependencies in Poetry's own table. Call this only if nothing else would install any."""
    dependencies = get_table(pyproject, "tool", "poetry", "dependencies").keys() - {"python"}
    if dependencies:
        raise InstallFailedError(
            "The project is not a package, and lists its dependencies in a form that only Poetry reads.",
            "Run `poetry lock` in it, or list them under [project] in pyproject.toml.",
        )


def _refuse_pipfile(manifests: Manifests, directory: str) -> None:
    """Raise if a Pipfile lists dependencies. Call this only if nothing else would install any."""
    if get_table(manifests.read_toml(directory, "Pipfile"), "packages"):
        raise InstallFailedError(
            "The project lists its dependencies in a Pipfile, and has no Pipfile.lock.", "Run `pipenv lock` in it."
        )


def _is_package(manifests: Manifests, directory: str, pyproject: dict[str, Any]) -> bool:
    """Tell whether the project itself is to be installed, rather than only what it depends on."""
    tool = get_table(pyproject, "tool")
    poetry = get_table(tool, "poetry")
    declared = get_table(tool, "uv").get("package", poetry.get("package-mode"))
    if isinstance(declared, bool):
        return declared

    project = get_table(pyproject, "project")
    if not project and "poetry" not in tool:
        setup_cfg = manifests.peek(posixpath.join(directory, "setup.cfg")) or b""
        return manifests.exists(directory, "setup.py") or bool(_PACKAGE_SECTION.search(setup_cfg))

    # Only a build makes a project's scripts, or fills in its dynamic fields.
    metadata = project or poetry
    if metadata.get("scripts") or metadata.get("dynamic"):
        return True
    if "build-system" not in pyproject:
        return False

    # Templates declare a build system even for a lone script, in which it would find nothing to package.
    module = re.sub(r"[-.]", "_", str(metadata.get("name"))).lower()
    has_code = any(manifests.exists(directory, name) for name in ("src", module, f"{module}.py", "setup.py"))
    has_build_table = any(get_table(tool, *name.split(".")) for name in _BUILD_TABLES)
    return has_code or has_build_table or bool(metadata.get("packages"))


def _locked_versions(lock: dict[str, Any]) -> tuple[str, ...]:
    """Return a constraint like "six==1.17.0" for each package that a parsed uv.lock takes from an index."""
    packages = [entry for entry in lock.get("package", ()) if "registry" in get_table(entry, "source")]
    version_counts = Counter(package.get("name") for package in packages)

    constraints = []
    for package in packages:
        name = package.get("name")
        # If a package is locked at several versions, the choice depends on markers that only uv can evaluate.
        if version_counts[name] == 1:
            constraints.append(f"{name}=={package.get('version')}")
    return tuple(constraints)


def _version_variables(pyproject: dict[str, Any]) -> dict[str, str]:
    """Return the variables that give a version to a build that would ask git, since a project's copy has no .git."""
    dynamic_fields = as_strings(get_table(pyproject, "project").get("dynamic"))
    build_requirements = " ".join(as_strings(get_table(pyproject, "build-system").get("requires")))
    if "version" in dynamic_fields and _VERSION_FROM_GIT.search(build_requirements):
        return dict.fromkeys(_VERSION_VARIABLES, "0.0.0")
    return {}
