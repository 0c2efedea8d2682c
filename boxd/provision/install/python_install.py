"""Installs the Python part of a recipe into a virtual environment. `python_installers` has the commands for that."""

import json
import posixpath
from collections.abc import Mapping
from dataclasses import replace

from boxd.errors import InstallFailedError
from boxd.policy.plan import Plan
from boxd.provision.install import index_order
from boxd.provision.install.context import SCRATCH, InstallContext
from boxd.provision.install.manifests import as_strings, directory_and_parents
from boxd.provision.install.project_indexes import ProjectIndex, project_indexes
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.python_installers import (
    CONSTRAINTS_FILE,
    LOCKED_FILE,
    UV,
    PipInstaller,
    UvInstaller,
    venv_python,
)
from boxd.provision.install.python_locks.steps import (
    DESCRIBE_PYTHON,
    LockedStep,
    plan_locked_install,
    unused_lock_files,
)
from boxd.provision.install.python_npm_use import guard_against_npm_install
from boxd.provision.install.python_options import add_command_restrictions
from boxd.provision.install.python_settings import Index
from boxd.provision.install.settings import InstallSettings
from boxd.tasks import in_thread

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
    restricted = add_command_restrictions(settings.python, recipe.options)
    pip_settings = await in_thread(
        index_order.add_command_and_project_indexes, restricted, recipe.options, indexes, variables
    )
    # Poetry's lock file says where each package comes from, so no installer has to know which a source serves.
    if recipe.lock_file != "poetry.lock" or recipe.extra:
        index_order.check_partial_sources(pip_settings, indexes)
    uv_settings = await in_thread(index_order.order_for_uv, pip_settings, indexes, variables)
    if recipe.ignores_constraints:
        uv_settings = replace(uv_settings, constraints=[])
    if recipe.only_first_extra and uv_settings.extras:
        uv_settings = replace(uv_settings, default=uv_settings.extras[0], extras=[])
    for note in (*uv_settings.notes, *await in_thread(_notes_on_unused_locks, recipe, context.plan)):
        context.report(note)

    # Which installer runs is known only once the sandbox is open. pip ranks no index, so uv's order serves it as well.
    access = replace(settings, python=uv_settings).for_python()
    files = {
        CONSTRAINTS_FILE: "\n".join((*recipe.constraints, *uv_settings.constraints)),
        LOCKED_FILE: "\n".join(recipe.locked),
    }
    async with context.sandbox(access, files):
        installer: UvInstaller | PipInstaller
        if await context.can_run(UV, "--version"):
            installer = UvInstaller(recipe, context, uv_settings)
        else:
            context.report("uv does not run in this image, so pip is used")
            installer = PipInstaller(recipe, context, pip_settings)
        await installer.make_venv()

        if recipe.lock_file is None:
            await installer.install()
            await _finish(recipe, context)
            return
        python = await context.run(venv_python(context), "-I", "-c", DESCRIBE_PYTHON, quiet=True)

    # A sandbox gets its files as it opens, so the lists of locked packages take a second one.
    assert context.plan.project
    context.report(f"Following {recipe.lock_file}")
    locked = await in_thread(plan_locked_install, recipe, context.plan.project, context.manifests, json.loads(python))
    step_by_file = {f"locked-{number}.txt": step for number, step in enumerate(locked.steps)}
    files |= {name: step.requirements for name, step in step_by_file.items()}
    async with context.sandbox(access, files):
        for name, step in step_by_file.items():
            env = {}
            if step.index:
                index = await in_thread(
                    index_order.index_for_locked, step.index, step.index_name, uv_settings, indexes, variables
                )
                env = _variables_for_one_index(index, step) if index else {}
            await installer.install_exactly(["-r", f"{SCRATCH}/{name}"], env)
        if locked.local:
            await installer.install_exactly(locked.local, {})
        await installer.install()
        await _finish(recipe, context)


async def _finish(recipe: PythonRecipe, context: InstallContext) -> None:
    """Record how to start the server, once the packages are installed."""
    context.layout.environment_bins.append(f"{recipe.FOLDER}/bin")
    await guard_against_npm_install(context, venv_python(context))
    if recipe.guess is not None:
        context.layout.program = await _find_executable(context, recipe.guess)


def _notes_on_unused_locks(recipe: PythonRecipe, plan: Plan) -> list[str]:
    if plan.project is None or not (recipe.for_uv or recipe.lock_file or "-r" in recipe.extra):
        return []
    return [
        f"{name} is not followed, since a script's header, requirements.txt or another lock file comes first"
        for name in unused_lock_files(recipe, plan.project)
    ]


def _variables_for_one_index(index: Index, step: LockedStep) -> dict[str, str]:
    """Return the variables that have an installer take a step's packages from the index that the lock file names."""
    if step.has_hashes:
        # No other package can stand in for these. So the default index stays, for what a build of one may need.
        return {"UV_INDEX": index.for_uv, "PIP_EXTRA_INDEX_URL": index.url}
    return {
        # If this index lacks a package, uv would go on to those in its files of settings.
        "UV_NO_CONFIG": "1",
        "UV_INDEX": index.for_uv,
        "UV_DEFAULT_INDEX": index.url,
        "PIP_INDEX_URL": index.url,
        "PIP_EXTRA_INDEX_URL": "",
    }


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


async def _find_executable(context: InstallContext, guess: str) -> str:
    """Return the installed package's executable: the one that was guessed, or else its only one."""
    output = await context.run(venv_python(context), "-I", "-c", _LIST_EXECUTABLES, guess, quiet=True)
    executables = as_strings(json.loads(output))

    if guess in executables:
        return guess
    if len(executables) == 1:
        return executables[0]
    if not executables:
        raise InstallFailedError(
            "The package has no executable.", "Name the module to run: `uvx --from PACKAGE python -m MODULE`."
        )
    raise InstallFailedError(
        f"The package has no executable named {guess!r}. It has: {', '.join(executables)}.",
        "Name the one to run: `uvx --from PACKAGE EXECUTABLE`.",
    )
