"""Finds out where a published package would come from, and the hash of its file. None of its code runs."""

import contextlib
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from boxd.errors import BoxdError, InstallFailedError
from boxd.policy.plan import Plan
from boxd.provision.dry_runs import DryRunOutput, DryRuns
from boxd.provision.install import default_indexes, index_order
from boxd.provision.install.node import NodeRecipe
from boxd.provision.install.npm_questions import NpmQuestion
from boxd.provision.install.npm_settings import DEFAULT_REGISTRY
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.python_settings import PythonSettings
from boxd.provision.install.recipe import Recipe
from boxd.provision.releases import PublishedPackage
from boxd.provision.threads import in_turn

_HASH_LINE = re.compile(r"\s*sha256:(?P<answer>(?!0{64})[0-9a-f]{64})\s*")
_DEFAULT_REGISTRY_LINE = re.compile(r"default:(?P<answer>\S+)")
_REQUIREMENTS_FILE = "hashed-requirement.txt"


class PackageLookup:
    """Answers questions about the package that a plan runs, under the settings that its install would get."""

    def __init__(self, dry_runs: DryRuns) -> None:
        self._dry_runs = dry_runs
        self._sandboxes_npm_default: str | None = None

    async def first_index(self, plan: Plan, package: PublishedPackage) -> str | None:
        """Return the index whose package of that name would win over any other's, if the settings name such a one."""
        settings = await self._dry_runs.installer.users_settings(plan)
        options = plan.command.installer_options if plan.command else ()
        if package.ecosystem == "python":
            return _first_python_index(await in_turn(_in_uvs_order, settings.python, options), options)

        in_the_command = dict(option.removeprefix("--").partition("=")[::2] for option in options)
        registries = settings.npm.registries | in_the_command
        scope = package.name.partition("/")[0]
        return registries.get(f"{scope}:registry") or registries.get(DEFAULT_REGISTRY)

    async def first_extra_index(self, plan: Plan) -> str | None:
        """Return the Python index that is asked first, if uv would go on to another for a package that it lacks."""
        settings = await self._dry_runs.installer.users_settings(plan)
        options = plan.command.installer_options if plan.command else ()
        extras = (await in_turn(_in_uvs_order, settings.python, options)).extras
        return extras[0].url if extras else None

    async def public_index(self, plan: Plan, package: PublishedPackage) -> str | None:
        """Return the index that the package's installer uses when none is set, or None if it does not say."""
        if package.ecosystem == "python":
            return next(iter(await in_turn(default_indexes.python_index)), None)

        on_the_host = await in_turn(default_indexes.npm_registry)
        if on_the_host:
            return on_the_host[0]
        if self._sandboxes_npm_default is None:
            change = partial(_asking_npm, "default_registry", package.name)
            with contextlib.suppress(BoxdError):
                self._sandboxes_npm_default = await self._ask(plan, change, _DEFAULT_REGISTRY_LINE, ())
        return self._sandboxes_npm_default

    async def file_hash(
        self, plan: Plan, package: PublishedPackage, version: str, secrets: Collection[str], *, only_first_extra: bool
    ) -> str:
        """Download the file that an install would take, and return its SHA-256. `secrets` are masked in an error."""
        if package.ecosystem == "python":
            change = partial(_asking_uv_for_the_hash, f"{package.name}=={version}", only_first_extra)
        else:
            change = partial(_asking_npm, "file_hash", f"{package.name}@{version}")
        return await self._ask(plan, change, _HASH_LINE, secrets)

    async def _ask(
        self, plan: Plan, change: Callable[[Recipe], Recipe], answer_line: re.Pattern[str], secrets: Collection[str]
    ) -> str:
        answers = []

        def read_line(line: str) -> None:
            found = answer_line.fullmatch(line)
            if found:
                answers.append(found["answer"])

        output = DryRunOutput(plan.name, read_line)
        output.progress.set_keys((), secrets)
        failure: BoxdError = InstallFailedError("The installer gave no answer.")
        try:
            await self._dry_runs.run(plan, change, output, plan.startup_timeout_sec)
        except BoxdError as error:
            # uv gives its answer as it fails.
            failure = error
        if not answers:
            raise output.progress.report_failure(failure)
        return answers[-1]


def _in_uvs_order(configured: PythonSettings, options: tuple[str, ...]) -> PythonSettings:
    settings = index_order.add_command_and_project_indexes(configured, options, (), {})
    return index_order.order_for_uv(settings, (), {})


def _first_python_index(settings: PythonSettings, options: tuple[str, ...]) -> str | None:
    if not settings.extras:
        return settings.default.url if settings.default else None

    # With any other strategy, uv may prefer a later index even if the first has the package.
    strategies = [option.partition("=")[2] for option in options if option.startswith("--index-strategy=")]
    strategy = strategies[-1] if strategies else settings.variables.get("UV_INDEX_STRATEGY", "first-index")
    return settings.extras[0].url if strategy == "first-index" else None


def _asking_uv_for_the_hash(requirement: str, only_first_extra: bool, recipe: Recipe) -> Recipe:
    """Require a hash that no file has. uv then downloads one, and names its real hash before it would build it.

    Given the expected hash, uv would choose whichever of the release's files has that, and not the one it installs.
    """
    parts = tuple(
        PythonRecipe(
            extra=("-r", _REQUIREMENTS_FILE),
            options=(*part.options, "--no-deps", "--require-hashes"),
            # With --require-hashes, uv refuses a constraint that is a range.
            ignores_constraints=True,
            only_first_extra=only_first_extra,
        )
        for part in recipe.parts
        if isinstance(part, PythonRecipe)
    )
    files = recipe.files | {_REQUIREMENTS_FILE: f"{requirement} --hash=sha256:{'0' * 64}\n".encode()}
    return Recipe(parts, files, sees_project=False, digest=f"{recipe.digest}-{requirement}-{only_first_extra}")


def _asking_npm(question: NpmQuestion, package: str, recipe: Recipe) -> Recipe:
    parts = tuple(
        replace(part, directory=None, manager=None, tools=(package,), question=question)
        for part in recipe.parts
        if isinstance(part, NodeRecipe)
    )
    return Recipe(parts, recipe.files, sees_project=False, digest=f"{recipe.digest}-{question}-{package}")
