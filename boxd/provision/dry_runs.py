"""Runs an installer only to learn something from what it prints.

That happens in an install's sandbox, behind its gate and with its settings. So a private index is followed just as an
install would follow it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from boxd.backends import Image
from boxd.diagnostics import Event, ProgressEvent
from boxd.errors import BoxdError
from boxd.policy.plan import Plan
from boxd.provision.deadline import StartupDeadline
from boxd.provision.environments import Environments
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.recipe import Recipe, make_recipe
from boxd.provision.installer import Installer
from boxd.provision.provisioner import Provisioner
from boxd.provision.request import ProvisionRequest
from boxd.provision.threads import in_turn
from boxd.telemetry.progress import ProgressReporter

_NEWER_PYTHON = re.compile(r"Python ?>= ?(?P<release>3\.\d{1,2})")


class DryRunOutput:
    """Passes each line of a dry run on to `read_line`."""

    def __init__(self, name: str, read_line: Callable[[str], None]) -> None:
        self.progress = ProgressReporter(name, None, self._read)
        # The release of Python that a package asks for, if uv has said that its own is too old.
        self.wanted_python: str | None = None
        self._read_line = read_line

    def _read(self, event: Event) -> None:
        if not isinstance(event, ProgressEvent):
            return
        self._read_line(event.message)
        python = _NEWER_PYTHON.search(event.message)
        if python:
            self.wanted_python = python["release"]


@dataclass(frozen=True)
class DryRuns:
    """Runs changed recipes, and keeps nothing of them."""

    provisioner: Provisioner
    installer: Installer
    environments: Environments

    async def run(self, plan: Plan, change: Callable[[Recipe], Recipe], output: DryRunOutput, seconds: float) -> None:
        """Run the plan's recipe as `change` makes it, which must give it a digest of its own. Raises if that fails."""
        progress = output.progress
        image = await self.provisioner.image(plan, progress)
        recipe = change(await in_turn(make_recipe, plan))
        deadline = StartupDeadline(progress)
        deadline.start(seconds)
        # uv can resolve for a Python that the sandbox does not have, so no runtime is fetched. As with an update that
        # is on trial, no server can find the environment, which is empty.
        request = ProvisionRequest(
            plan=replace(plan, python_release=None),
            is_saved=False,
            home=None,
            progress=progress,
            deadline=deadline,
            renews_dependencies=True,
        )
        async with deadline.enforced():
            try:
                await self._install(request, _for_python(recipe, plan.python_release), image)
            except BoxdError:
                if output.wanted_python is None:
                    raise
                await self._install(request, _for_python(recipe, output.wanted_python), image)

    async def _install(self, request: ProvisionRequest, recipe: Recipe, image: Image) -> None:
        with self.provisioner.hold_files():
            environment = await self.installer.install(request, recipe, image)
            if environment:
                await self.environments.remove(environment.id)


def _for_python(recipe: Recipe, release: str | None) -> Recipe:
    """Nothing is installed, so there is no executable to look for either."""
    version = [f"--python-version={release}"] if release else []
    parts = tuple(
        replace(part, options=(*part.options, *version), python=None, guess=None)
        if isinstance(part, PythonRecipe)
        else part
        for part in recipe.parts
    )
    return replace(recipe, parts=parts, digest=f"{recipe.digest}-{release}")
