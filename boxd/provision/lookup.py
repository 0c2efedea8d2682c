"""Asks the package index what a published server depends on, without installing it.

The question is an install's dry run. So it is asked in the install's sandbox, behind its gate and with its settings,
and a private index is followed just as an install would follow it.
"""

import asyncio
import contextlib
import re
from dataclasses import replace
from urllib.parse import unquote

from boxd.backends import Image, Images
from boxd.diagnostics import Event, ProgressEvent
from boxd.errors import BoxdError
from boxd.model.hints import package_name
from boxd.model.raw import secret_references
from boxd.policy.plan import Plan
from boxd.provision.deadline import StartupDeadline
from boxd.provision.environments import Environments
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.recipe import Recipe, RecipePart, make_recipe
from boxd.provision.installer import Installer
from boxd.provision.provisioner import Provisioner
from boxd.provision.request import ProvisionRequest
from boxd.provision.threads import in_turn
from boxd.telemetry.progress import ProgressReporter

_DRY_RUN = "--dry-run"
# uv names each package that it would install, or the one that it had to build and could not.
_UV_LINE = re.compile(r"(?:^\s*\+ |Failed to (?:download and )?build `)(?P<name>[\w.-]+)")
# An older npm only counts the packages of a dry run, but every npm can log each one that it asks the registry about.
_NPM_LOG_OPTION = "--loglevel=http"
_NPM_LINE = re.compile(r"http fetch GET (?:200|304) \S+/(?P<name>[\w@%.-]+) \d+ms")
_NEWER_PYTHON = re.compile(r"Python ?>= ?(?P<release>3\.\d{1,2})")
MAX_DEPENDENCIES = 5000


class _Findings:
    """What the output of a dry run has told so far."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        # The release of Python that a package asks for, if uv has said that its own is too old.
        self.wanted_python: str | None = None

    def read(self, event: Event) -> None:
        line = event.message if isinstance(event, ProgressEvent) else ""
        package = _UV_LINE.search(line) or _NPM_LINE.search(line)
        if package and len(self.names) < MAX_DEPENDENCIES:
            self.names.add(package_name(unquote(package["name"])))
        python = _NEWER_PYTHON.search(line)
        if python:
            self.wanted_python = python["release"]


class DependencyLookup:
    """Finds the names of all the packages that the install of a plan would bring."""

    def __init__(
        self, provisioner: Provisioner, images: Images, installer: Installer, environments: Environments
    ) -> None:
        self._provisioner = provisioner
        self._images = images
        self._installer = installer
        self._environments = environments

    async def find(self, plan: Plan, timeout_sec: float | None) -> set[str]:
        """Return the names that could be found out, as `package_name` gives them. A failure is not raised.

        With `timeout_sec` it takes no longer than that, and fetches no image. Otherwise it has the time of a start.
        """
        if plan.project or _names_a_secret(plan):
            return set()

        findings = _Findings()
        progress = ProgressReporter(plan.name, None, findings.read)
        # A package that failed to build is named all the same, and may be the very one that needs something.
        with contextlib.suppress(BoxdError, TimeoutError):
            async with asyncio.timeout(timeout_sec):
                if timeout_sec and await self._images.find(plan) is None:
                    return set()
                image = await self._provisioner.image(plan, progress)
                deadline = StartupDeadline(progress)
                deadline.start(min(plan.startup_timeout_sec, timeout_sec or plan.startup_timeout_sec))
                # As with an update that is on trial, no server can find the environment, which is empty.
                request = ProvisionRequest(
                    plan=plan, is_saved=False, home=None, progress=progress, deadline=deadline, renews_dependencies=True
                )
                await self._resolve(request, image, findings)
        return findings.names

    async def _resolve(self, request: ProvisionRequest, image: Image, findings: _Findings) -> None:
        recipe = await in_turn(make_recipe, request.plan)
        # uv can resolve for a Python that the sandbox does not have, so no runtime is fetched for a lookup.
        release = request.plan.python_release
        request = replace(request, plan=replace(request.plan, python_release=None))
        try:
            await self._run(request, _as_dry_run(recipe, release), image)
        except BoxdError:
            if findings.wanted_python is None:
                raise
            await self._run(request, _as_dry_run(recipe, findings.wanted_python), image)

    async def _run(self, request: ProvisionRequest, recipe: Recipe, image: Image) -> None:
        with self._provisioner.hold_files():
            environment = await self._installer.install(request, recipe, image)
            if environment:
                await self._environments.remove(environment.id)


def _names_a_secret(plan: Plan) -> bool:
    """Tell whether the installer's settings need a stored secret, which only a start is given."""
    texts = [text for settings in plan.installer_env.values() for text in settings.variables.values()]
    texts += plan.command.installer_options if plan.command else ()
    return any(secret_references(text) for text in texts)


def _as_dry_run(recipe: Recipe, python: str | None) -> Recipe:
    parts = tuple(_part_as_dry_run(part, python) for part in recipe.parts if isinstance(part, RecipePart))
    return replace(recipe, parts=parts, digest=f"{recipe.digest}{_DRY_RUN}{python}")


def _part_as_dry_run(part: RecipePart, python: str | None) -> RecipePart:
    """Nothing is installed, so there is no executable to look for either."""
    if isinstance(part, PythonRecipe):
        version = [f"--python-version={python}"] if python else []
        return replace(part, options=(*part.options, _DRY_RUN, *version), python=None, guess=None)
    return replace(part, options=(*part.options, _DRY_RUN, _NPM_LOG_OPTION), guessed=False)
