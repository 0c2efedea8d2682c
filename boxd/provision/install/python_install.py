"""Installs the Python part of a recipe into a virtual environment: with uv, or with pip where uv does not run."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace

from boxd.errors import InstallFailedError
from boxd.provision.install import index_order
from boxd.provision.install.context import SCRATCH, TOOLS, InstallContext
from boxd.provision.install.cutoffs import as_date, earliest
from boxd.provision.install.manifests import as_strings, directory_and_parents
from boxd.provision.install.project_indexes import HEADER_FILE, ProjectIndex, comparable_url, project_indexes
from boxd.provision.install.python import CUTOFF_OPTION, PythonRecipe
from boxd.provision.install.python_npm_use import guard_against_npm_install
from boxd.provision.install.python_settings import ALL_PACKAGES, PythonSettings
from boxd.provision.install.release_dates import uv_release_cutoff
from boxd.provision.install.settings import InstallSettings
from boxd.tasks import in_thread

_UV = f"{TOOLS}/uv"
# Two files of constraints in the installer's HOME: those of the spec and the user, and the versions in uv.lock.
_CONSTRAINTS_FILE = "constraints.txt"
_LOCKED_FILE = "locked.txt"

# pip's name for each of uv's options that it has.
_PIP_OPTIONS = {"--find-links": "--find-links", "--allow-insecure-host": "--trusted-host"}
# The options of `uv sync` that ask for what pip does anyway.
_SYNC_OPTIONS_THAT_PIP_MEETS = ("--no-dev", "--frozen", "--locked")
_DEFAULT_INDEX_ADVICE = "Make it the default index, with PIP_INDEX_URL, or use an image that is based on glibc."

# This runs in the new environment. It prints the executables of the package that was asked for by name or by address.
_LIST_EXECUTABLES = """
import importlib.metadata as metadata, json, os, re, sys
plain = lambda name: re.sub("[-_.]+", "-", name or "").lower()
found = list(metadata.distributions())
asked = [d for d in found if plain(d.metadata["Name"]) == plain(sys.argv[1])]
asked = asked or [d for d in found if d.read_text("direct_url.json")]
print(json.dumps(sorted({f.name for d in asked for f in d.files or () if f.parent.name == "bin"})))
"""


async def install_python(recipe: PythonRecipe, context: InstallContext, settings: InstallSettings) -> None:
    """Make the virtual environment, install the recipe into it, and record the result in `context.layout`."""
    indexes = _indexes_that_apply(recipe, context.manifests)
    variables = settings.for_python().env
    pip_settings = await in_thread(
        index_order.add_command_and_project_indexes, settings.python, recipe.options, indexes, variables
    )
    uv_settings = await in_thread(index_order.order_for_uv, pip_settings, indexes, variables)
    for note in uv_settings.notes:
        context.report(note)

    # Which installer runs is known only once the sandbox is open. pip ranks no index, so uv's order serves it as well.
    access = replace(settings, python=uv_settings).for_python()
    files = {
        _CONSTRAINTS_FILE: "\n".join((*recipe.constraints, *uv_settings.constraints)),
        _LOCKED_FILE: "\n".join(recipe.locked),
    }
    async with context.sandbox(access, files):
        if await context.can_run(_UV, "--version"):
            await _install_with_uv(recipe, context, uv_settings)
            if context.plan.setup:
                await _add_pip(context)
        else:
            context.report("uv does not run in this image, so pip is used")
            await _install_with_pip(recipe, context, pip_settings)

        context.layout.environment_bins.append(f"{recipe.FOLDER}/bin")
        await guard_against_npm_install(context, f"{_venv_path(context)}/bin/python")
        if recipe.guess is not None:
            context.layout.program = await _find_executable(context, recipe.guess)


def _indexes_that_apply(recipe: PythonRecipe, manifests: Mapping[str, bytes]) -> list[ProjectIndex]:
    """Return the project's indexes that this install follows.

    The manifests include those of local dependencies, whose indexes no installer uses.
    """
    indexes = []
    for index in project_indexes(manifests):
        # `uv sync` reads neither the sources of Poetry and PDM nor uv's own [pip] section.
        if recipe.sync is not None and index.form in ("source", "pip section"):
            continue

        if index.is_unknown_to_pip:
            # A file of settings applies in its own directory and in those below it.
            directory = posixpath.dirname(index.path) or "."
            applies = directory in directory_and_parents(recipe.directory)
        else:
            # The index is in a requirements file, which is read only if the installer is given one.
            applies = "-r" in recipe.extra
        if applies:
            indexes.append(index)
    return indexes


async def _install_with_uv(recipe: PythonRecipe, context: InstallContext, settings: PythonSettings) -> None:
    venv = _venv_path(context)
    cwd = _working_directory(recipe, context)
    env = {**recipe.env, "VIRTUAL_ENV": venv, "UV_PROJECT_ENVIRONMENT": venv}

    # The image's own packages stay visible behind the environment's.
    python = await _choose_python(recipe, context)
    await context.run(_UV, "venv", "--system-site-packages", f"--python={python}", venv, quiet=True)

    options = _uv_options(recipe, settings, venv)
    options += await uv_release_cutoff(context, _UV, venv, options)
    if recipe.sync is not None:
        formats = _sync_format_options(settings)
        await context.run(_UV, "sync", "--editable", *options, *formats, *recipe.sync, cwd=cwd, env=env)

    # A sync takes no constraints, so if there are any, its dependencies are installed once more. That changes only
    # what the constraints rule out.
    is_constrained = bool(recipe.constraints or settings.constraints)
    requirements = recipe.extra
    if recipe.sync is None or is_constrained:
        requirements = (*recipe.for_uv, *recipe.extra)
    if not requirements:
        return

    if is_constrained:
        options += ["-c", f"{SCRATCH}/{_CONSTRAINTS_FILE}"]
    options += _format_and_hash_options(settings, requirements)
    await context.run(_UV, "pip", "install", *options, *requirements, cwd=cwd, env=env)


async def _add_pip(context: InstallContext) -> None:
    """Install pip for a setup, since many tools download their data with it. An index need not have it, though."""
    await context.can_run(_UV, "pip", "install", f"--python={_venv_path(context)}/bin/python", "pip")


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


async def _install_with_pip(recipe: PythonRecipe, context: InstallContext, settings: PythonSettings) -> None:
    options = _translate_options_for_pip(recipe, context.image.name)
    _check_that_pip_suffices(recipe, context, settings)
    cutoff = _earliest_cutoff(recipe, settings)
    if cutoff:
        options.append(f"--uploaded-prior-to={as_date(cutoff)}")
    if settings.no_index:
        options.append("--no-index")

    # uv takes a bare release, like "3.12", but here it must be the name of a program.
    python = await _choose_python(recipe, context)
    if python[0].isdigit():
        python = f"python{python}"

    # That Python's own pip is visible among the system's packages, which saves installing one.
    venv = _venv_path(context)
    await context.run(python, "-m", "venv", "--system-site-packages", "--without-pip", venv)

    requirements = (*recipe.for_pip, *recipe.extra)
    if not requirements:
        return
    options += ["-c", f"{SCRATCH}/{_CONSTRAINTS_FILE}", "-c", f"{SCRATCH}/{_LOCKED_FILE}"]
    options += _format_and_hash_options(settings, requirements)
    pip_install = (f"{venv}/bin/python", "-m", "pip", "install")
    await context.run(*pip_install, *options, *requirements, cwd=_working_directory(recipe, context), env=recipe.env)


def _translate_options_for_pip(recipe: PythonRecipe, image_name: str) -> list[str]:
    """Return the command's options as pip spells them. Raise if there is one that only uv has."""
    options = []
    for option in _unmerged_options(recipe):
        name, _, value = option.partition("=")
        if name not in _PIP_OPTIONS:
            raise _option_needs_uv_error(name, image_name)
        options.append(f"{_PIP_OPTIONS[name]}={value}")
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
    """Return the command's options without its indexes and its cutoff, which are merged with the user's settings."""
    merged_prefixes = tuple(f"{name}=" for name in (CUTOFF_OPTION, *index_order.INDEX_OPTIONS))
    return [option for option in recipe.options if not option.startswith(merged_prefixes)]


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


async def _find_executable(context: InstallContext, guess: str) -> str:
    """Return the installed package's executable: the one that was guessed, or else its only one."""
    python = f"{_venv_path(context)}/bin/python"
    output = await context.run(python, "-I", "-c", _LIST_EXECUTABLES, guess, quiet=True)
    executables = as_strings(json.loads(output))

    if guess in executables:
        return guess
    if len(executables) == 1:
        return executables[0]
    raise InstallFailedError(
        f"The package has no executable named {guess!r}. It has: {', '.join(executables) or 'none'}.",
        "Name the one to run: `uvx --from PACKAGE EXECUTABLE`.",
    )


def _venv_path(context: InstallContext) -> str:
    return f"{context.environment}/{PythonRecipe.FOLDER}"


def _working_directory(recipe: PythonRecipe, context: InstallContext) -> str:
    return posixpath.normpath(f"{context.project}/{recipe.directory}")
