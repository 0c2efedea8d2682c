"""Asks the package index what a published server depends on, without installing it."""

import asyncio
import contextlib
import re
from dataclasses import replace
from urllib.parse import unquote

from boxd.backends import Images
from boxd.errors import BoxdError
from boxd.model.hints import package_name
from boxd.model.raw import secret_references
from boxd.policy.plan import Plan
from boxd.provision.dry_runs import DryRunOutput, DryRuns
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.recipe import Recipe, RecipePart

_DRY_RUN = "--dry-run"
# uv names each package that it would install, or the one that it had to build and could not.
_UV_LINE = re.compile(r"(?:^\s*\+ |Failed to (?:download and )?build `)(?P<name>[\w.-]+)")
# An older npm only counts the packages of a dry run, but every npm can log each one that it asks the registry about.
_NPM_LOG_OPTION = "--loglevel=http"
_NPM_LINE = re.compile(r"http fetch GET (?:200|304) \S+/(?P<name>[\w@%.-]+) \d+ms")
MAX_DEPENDENCIES = 5000


class DependencyLookup:
    """Finds the names of all the packages that the install of a plan would bring."""

    def __init__(self, dry_runs: DryRuns, images: Images) -> None:
        self._dry_runs = dry_runs
        self._images = images

    async def find(self, plan: Plan, timeout_sec: float | None) -> set[str]:
        """Return the names that could be found out, as `package_name` gives them. A failure is not raised.

        With `timeout_sec` it takes no longer than that, and fetches no image. Otherwise it has the time of a start.
        """
        if plan.project or _names_a_secret(plan):
            return set()

        names: set[str] = set()

        def read_line(line: str) -> None:
            package = _UV_LINE.search(line) or _NPM_LINE.search(line)
            if package and len(names) < MAX_DEPENDENCIES:
                names.add(package_name(unquote(package["name"])))

        # A package that failed to build is named all the same, and may be the very one that needs something.
        with contextlib.suppress(BoxdError, TimeoutError):
            async with asyncio.timeout(timeout_sec):
                if timeout_sec and await self._images.find(plan) is None:
                    return set()
                seconds = min(plan.startup_timeout_sec, timeout_sec or plan.startup_timeout_sec)
                await self._dry_runs.run(plan, _as_dry_run, DryRunOutput(plan.name, read_line), seconds)
        return names


def _names_a_secret(plan: Plan) -> bool:
    """Tell whether the installer's settings need a stored secret, which only a start is given."""
    texts = [text for settings in plan.installer_env.values() for text in settings.variables.values()]
    texts += plan.command.installer_options if plan.command else ()
    return any(secret_references(text) for text in texts)


def _as_dry_run(recipe: Recipe) -> Recipe:
    parts = tuple(_part_as_dry_run(part) for part in recipe.parts if isinstance(part, RecipePart))
    return replace(recipe, parts=parts, digest=f"{recipe.digest}{_DRY_RUN}")


def _part_as_dry_run(part: RecipePart) -> RecipePart:
    if isinstance(part, PythonRecipe):
        return replace(part, options=(*part.options, _DRY_RUN))
    return replace(part, options=(*part.options, _DRY_RUN, _NPM_LOG_OPTION), guessed=False)
