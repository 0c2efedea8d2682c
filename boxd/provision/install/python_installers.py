"""The two installers of Python packages: uv, and pip for the images in which uv does not run.

Call their methods inside one of the install's sandboxes, and `make_venv` first.
"""

import posixpath
from collections.abc import Mapping, Sequence

from boxd.errors import InstallFailedError
from boxd.provision.install import index_order
from boxd.provision.install.context import SCRATCH, TOOLS, InstallContext
from boxd.provision.install.cutoffs import as_date, earliest
from boxd.provision.install.project_indexes import HEADER_FILE, comparable_url, project_indexes
from boxd.provision.install.python import CUTOFF_OPTION, PythonRecipe
from boxd.provision.install.python_options import RESTRICTION_OPTIONS
from boxd.provision.install.python_settings import ALL_PACKAGES, PythonSettings
from boxd.provision.install.release_dates import uv_release_cutoff

UV = f"{TOOLS}/uv"
# Two files of constraints in the installer's HOME: those of the spec and the user, and the versions in uv.lock.
CONSTRAINTS_FILE = "constraints.txt"
LOCKED_FILE = "locked.txt"

# pip's name for each of uv's options that it has.
_PIP_OPTIONS = {
    "--find-links": "--find-links",
    "--allow-insecure-host": "--trusted-host",
    "--constraints": "--constraint",
    "--config-setting": "--config-settings",
    "--no-build-isolation": "--no-build-isolation",
    "--pre": "--pre",
}
# The options of `uv sync` that ask for what pip does anyway.
_SYNC_OPTIONS_THAT_PIP_MEETS = ("--no-dev", "--no-default-groups", "--frozen", "--locked")
_DEFAULT_INDEX_ADVICE = "Make it the default index, with PIP_INDEX_URL, or use an image that is based on glibc."


class UvInstaller:
    """Installs a recipe with boxd's own uv."""

    def __init__(self, recipe: PythonRecipe, context: InstallContext, settings: PythonSettings) -> None:
        self._recipe = recipe
        self._context = context
        self._settings = settings
        self._venv = _venv_path(context)
        self._is_constrained = bool(recipe.constraints or settings.constraints)

    async def make_venv(self) -> None:
        """Make the empty virtual environment. The image's own packages stay visible behind it."""
        python = await _choose_python(self._recipe, self._context)
        await self._context.run(UV, "venv", "--system-site-packages", f"--python={python}", self._venv, quiet=True)

    async def install(self) -> None:
        """Install all of the recipe but its `lock_file`."""
        recipe = self._recipe
        options = _uv_options(recipe, self._settings, self._venv)
        options += await uv_release_cutoff(self._context, UV, self._venv, options)
        if recipe.sync is not None:
            await self._run(["sync", "--editable", *options, *_sync_format_options(self._settings), *recipe.sync], {})

        # A sync takes no constraints, so if there are any, its dependencies are installed once more. That changes only
        # what the constraints rule out.
        requirements = recipe.extra
        if recipe.sync is None or self._is_constrained:
            requirements = (*recipe.for_uv, *recipe.extra)
        if requirements:
            await self._pip_install(options, requirements, {})

        if self._context.plan.setup:
            # Many tools download their data with pip. A private index need not have it, so this may fail.
            formats = _format_and_hash_options(self._settings, ["pip"])
            await self._context.can_run(UV, "pip", "install", *options, *formats, "pip")

    async def install_exactly(self, requirements: Sequence[str], env: Mapping[str, str]) -> None:
        """Install some packages without their dependencies, with further variables."""
        options = _uv_options(self._recipe, self._settings, self._venv)
        await self._pip_install([*options, "--no-deps"], requirements, env)

    async def _pip_install(self, options: Sequence[str], requirements: Sequence[str], env: Mapping[str, str]) -> None:
        args = ["pip", "install", *options, *self._recipe.file_options]
        if self._is_constrained:
            args += ["-c", f"{SCRATCH}/{CONSTRAINTS_FILE}"]
        await self._run([*args, *_format_and_hash_options(self._settings, requirements), *requirements], env)

    async def _run(self, args: Sequence[str], env: Mapping[str, str]) -> None:
        env = {**self._recipe.env, "VIRTUAL_ENV": self._venv, "UV_PROJECT_ENVIRONMENT": self._venv, **env}
        await self._context.run(UV, *args, cwd=_working_directory(self._recipe, self._context), env=env)


class PipInstaller:
    """Installs a recipe with the image's pip. Making one raises if pip would not install what uv would."""

    def __init__(self, recipe: PythonRecipe, context: InstallContext, settings: PythonSettings) -> None:
        self._recipe = recipe
        self._context = context
        self._settings = settings
        self._options = _pip_options(recipe, settings, context.image.name)
        _check_that_pip_suffices(recipe, context, settings)

    async def make_venv(self) -> None:
        """Make the empty virtual environment. The image's own packages stay visible behind it."""
        # uv takes a bare release, like "3.12", but here it must be the name of a program.
        python = await _choose_python(self._recipe, self._context)
        if python[0].isdigit():
            python = f"python{python}"

        # That Python's own pip is visible among the system's packages, which saves installing one.
        venv = _venv_path(self._context)
        await self._context.run(python, "-m", "venv", "--system-site-packages", "--without-pip", venv)

    async def install(self) -> None:
        """Install all of the recipe but its `lock_file`."""
        requirements = (*self._recipe.for_pip, *self._recipe.extra)
        if requirements:
            await self._pip_install([], requirements, {})

    async def install_exactly(self, requirements: Sequence[str], env: Mapping[str, str]) -> None:
        """Install some packages without their dependencies, with further variables."""
        await self._pip_install(["--no-deps"], requirements, env)

    async def _pip_install(self, options: Sequence[str], requirements: Sequence[str], env: Mapping[str, str]) -> None:
        argv = [venv_python(self._context), "-m", "pip", "install", *self._options, *options]
        argv += ["-c", f"{SCRATCH}/{CONSTRAINTS_FILE}", "-c", f"{SCRATCH}/{LOCKED_FILE}"]
        argv += _format_and_hash_options(self._settings, requirements)
        cwd = _working_directory(self._recipe, self._context)
        await self._context.run(*argv, *requirements, cwd=cwd, env={**self._recipe.env, **env})


def venv_python(context: InstallContext) -> str:
    """Return the path of the virtual environment's interpreter."""
    return f"{_venv_path(context)}/bin/python"


def _uv_options(recipe: PythonRecipe, settings: PythonSettings, venv: str) -> list[str]:
    """Return the options that `uv sync` and `uv pip install` both get."""
    options = [f"--python={venv}/bin/python", "--compile-bytecode", *_unmerged_options(recipe)]

    # Restrictions are given as options, since the project's own settings would win over a file of boxd's.
    cutoff = _earliest_cutoff(recipe, settings)
    if cutoff:
        options.append(f"{CUTOFF_OPTION}={cutoff}")
    if settings.no_index:
        options.append("--no-index")
    options += [f"--exclude-newer-package={entry}" for entry in settings.package_cutoffs]
    return options


def _sync_format_options(settings: PythonSettings) -> list[str]:
    """Return the options of `uv sync` that forbid builds or wheels."""
    packages_by_option = {"--no-build": settings.only_binary, "--no-binary": settings.no_binary}
    options = []
    for option, packages in packages_by_option.items():
        if ALL_PACKAGES in packages:
            options.append(option)
        else:
            options += [f"{option}-package={name}" for name in packages]
    return options


def _pip_options(recipe: PythonRecipe, settings: PythonSettings, image_name: str) -> list[str]:
    """Return the command's options and the restrictions as pip spells them. Raise if there is one that only uv has."""
    options = []
    for option in (*_unmerged_options(recipe), *recipe.file_options):
        name, equals, value = option.partition("=")
        if name not in _PIP_OPTIONS:
            raise _option_needs_uv_error(name, image_name)
        options.append(_PIP_OPTIONS[name] + equals + value)

    cutoff = _earliest_cutoff(recipe, settings)
    if cutoff:
        options.append(f"--uploaded-prior-to={as_date(cutoff)}")
    if settings.no_index:
        options.append("--no-index")
    return options


def _check_that_pip_suffices(recipe: PythonRecipe, context: InstallContext, settings: PythonSettings) -> None:
    """Raise if pip would install other packages than uv would, or take them from another index."""
    image_name = context.image.name

    # pip does not read the indexes that a project names for uv, so each must be the one that pip uses anyway.
    default_url = comparable_url(settings.default.url) if settings.default else None
    for index in project_indexes(context.manifests):
        if index.is_unknown_to_pip and comparable_url(index.url) != default_url:
            raise InstallFailedError(
                f"The index in {index.path} needs uv, which does not run in the image {image_name}. "
                "pip would take public packages of the same names.",
                _DEFAULT_INDEX_ADVICE,
            )

    for option in recipe.sync or ():
        if option not in _SYNC_OPTIONS_THAT_PIP_MEETS:
            raise _option_needs_uv_error(option, image_name)

    if any(index.must_win for index in settings.extras):
        raise InstallFailedError(
            f"An extra index needs uv, which does not run in the image {image_name}. "
            "pip would take a public package of the same name if that is newer, or if the index is down.",
            _DEFAULT_INDEX_ADVICE,
        )


def _option_needs_uv_error(option: str, image_name: str) -> InstallFailedError:
    return InstallFailedError(
        f"The option {option} needs uv, which does not run in the image {image_name}.",
        "Remove the option, or use an image that is based on glibc.",
    )


def _format_and_hash_options(settings: PythonSettings, requirements: Sequence[str]) -> list[str]:
    """Return the options of `pip install` and `uv pip install` that forbid builds or wheels, or require hashes."""
    options = [f"--only-binary={name}" for name in settings.only_binary]
    options += [f"--no-binary={name}" for name in settings.no_binary]
    # pip lets a later option override an earlier one, so the packages that are exceptions come last.
    options.sort(key=lambda option: not option.endswith(ALL_PACKAGES))

    if settings.require_hashes and _can_have_hashes(requirements):
        options.append("--require-hashes")
    return options


def _can_have_hashes(requirements: Sequence[str]) -> bool:
    """Tell whether the arguments are all `-r FILE` for requirements files, since nothing else can hold hashes."""
    names_only_files = set(requirements[::2]) == {"-r"}
    return names_only_files and "pyproject.toml" not in requirements and HEADER_FILE not in requirements


def _unmerged_options(recipe: PythonRecipe) -> list[str]:
    """Return the command's options without its indexes and its restrictions, which are merged with the settings."""
    merged = (CUTOFF_OPTION, *index_order.INDEX_OPTIONS, *RESTRICTION_OPTIONS)
    return [option for option in recipe.options if option.partition("=")[0] not in merged]


def _earliest_cutoff(recipe: PythonRecipe, settings: PythonSettings) -> str | None:
    """Return the earliest of the recipe's cutoff and those in the settings, or None if there is none."""
    prefix = f"{CUTOFF_OPTION}="
    own_cutoffs = [option.removeprefix(prefix) for option in recipe.options if option.startswith(prefix)]

    # If the option is repeated the last one counts, and "false" stands for no cutoff.
    if own_cutoffs and own_cutoffs[-1] != "false":
        return earliest([own_cutoffs[-1], *settings.cutoffs])
    return earliest(settings.cutoffs)


async def _choose_python(recipe: PythonRecipe, context: InstallContext) -> str:
    """Return the interpreter to make the virtual environment from: a program, a release or a range of releases."""
    release = context.plan.python_release
    if release is None:
        return recipe.python or "python3"

    # A path in the command is one on the host. It is used only if the sandbox has the same release at that path.
    if recipe.python and recipe.python.startswith("/"):
        release_test = f"import sys; sys.exit(not sys.version.startswith('{release}.'))"
        if await context.can_run(recipe.python, "-c", release_test):
            return recipe.python
    return release


def _venv_path(context: InstallContext) -> str:
    return f"{context.environment}/{PythonRecipe.FOLDER}"


def _working_directory(recipe: PythonRecipe, context: InstallContext) -> str:
    return posixpath.normpath(f"{context.project}/{recipe.directory}")
