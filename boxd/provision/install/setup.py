"""Makes the part of a recipe that stands for `box.setup`. `setup_run` runs it."""

import posixpath
import re
from dataclasses import dataclass
from typing import ClassVar

from boxd.policy.plan import Plan
from boxd.policy.project import relative_to
from boxd.provision.install.manifests import Manifests

# A word of a command or of a shell line that names a script, or a list of requirements.
_SCRIPT = re.compile(r"[\w./@+-]+\.(?:py|sh|[cm]?[jt]s|txt)(?![\w./-])")


@dataclass(frozen=True)
class SetupRecipe:
    """A command to run once the other parts of a recipe are installed. It is always the last part.

    The names and the values of the fields go into the recipe's digest, which is stored. Do not rename a field.
    """

    # It may run the programs of either ecosystem.
    ECOSYSTEM: ClassVar[None] = None

    setup: tuple[str, ...]
    # Where it runs, relative to the project. None if the server has no project.
    directory: str | None


def make_setup_recipe(plan: Plan, manifests: Manifests) -> SetupRecipe | None:
    """Return the plan's setup, or None if it has none.

    The project's scripts that the command names are added to `manifests`, so that it runs again after an edit to one.
    """
    if plan.setup is None:
        return None
    if plan.project is None:
        return SetupRecipe(plan.setup, directory=None)

    source = plan.project.source
    directory = relative_to(source, plan.cwd or source.written) or "."
    manifests.sees_project = True
    for written in _SCRIPT.findall(" ".join(plan.setup)):
        path = relative_to(source, posixpath.normpath(posixpath.join(source.written, directory, written)))
        if path is not None and not _is_in_a_mount(plan, path):
            manifests.read(".", path)
    return SetupRecipe(plan.setup, directory)


def _is_in_a_mount(plan: Plan, path: str) -> bool:
    """Tell whether a file of the project is the server's data, which no install gets."""
    assert plan.project
    project = plan.project.source
    for mount in plan.session.mounts:
        folder = relative_to(project, mount.source.resolved)
        if folder and folder != "." and f"{path}/".startswith(f"{folder}/"):
            return True
    return False
