"""Builds a project after its install, on a copy, and keeps the result for as long as the source stays the same.

A result is stored like an environment. Its id is made from all that went into it, so no record is needed to find it
again: the environment's id, a digest of the steps, and a digest of the state of the source.
"""

import contextlib
import hashlib
import posixpath
import shlex
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import BinaryIO

from boxd.backends import Backend, Image, Layer
from boxd.diagnostics import BoxKey, SetOption, Step
from boxd.errors import InvalidSpecError
from boxd.model.config import Config
from boxd.policy.paths import is_within
from boxd.policy.plan import Plan
from boxd.provision.build import BuildRequest, replaced_files
from boxd.provision.environments import Environment, Environments
from boxd.provision.install.node_build import find_node_build
from boxd.provision.install.node_manager_install import manager_bin
from boxd.provision.install.node_managers import LOCK_OF
from boxd.provision.install.recipe import make_recipe
from boxd.provision.installer import Installer
from boxd.provision.project_build_run import BuildStep, ProjectBuild, ProjectBuildRun, source_of_build
from boxd.provision.request import ProvisionRequest
from boxd.provision.threads import in_turn

# How many results of the same steps are kept. A start that is under way may be about to use an older one.
_KEPT_RESULTS = 3
_DIGEST_CHARS = 20


def project_layers(
    staged: Sequence[Layer], environment: Environment | None, built: Environment | None
) -> tuple[Layer, ...]:
    """Return the layers of a staged project, with what the install has replaced and the build has made over its copy.

    The copy still has the files that a build does not see, such as .env.
    """
    if not staged:
        return ()
    *links_to_mounts, copy = staged
    if built:
        return *links_to_mounts, built.additions(), copy
    return *links_to_mounts, *(replaced_files(environment) if environment else ()), copy


class ProjectBuilds:
    """Finds or makes the build that a start needs. A build goes on when its client leaves, as an install does."""

    def __init__(
        self, backend: Backend, environments: Environments, installer: Installer, config: Callable[[], Config]
    ) -> None:
        self._backend = backend
        self._environments = environments
        self._installer = installer
        self._config = config
        # The ids of the results that were last used, by the part that the results of the same steps have in common.
        self._recent: dict[str, deque[str]] = defaultdict(partial(deque, maxlen=_KEPT_RESULTS))

    async def ensure(
        self, request: ProvisionRequest, image: Image, environment: Environment | None
    ) -> Environment | None:
        """Return the result whose additions are the built project, or None if the project needs no build."""
        plan = request.plan
        if plan.build is None and (plan.project is None or plan.command is None or plan.command.ecosystem == "python"):
            return None
        build = await in_turn(_choose_build, plan, environment)
        if build is None:
            return None

        assert plan.project
        steps_digest = _digest(ascii((plan.project.source.resolved, image.id, build)))
        family = f"{environment.id if environment else 'bare'}-build-{steps_digest}"
        source_digest = await in_turn(_source_digest, plan, self._config().limits.max_project_mb)
        result_id = f"{family}-{source_digest}"
        if result_id not in self._recent[family]:
            self._recent[family].append(result_id)

        result = await self._environments.find(result_id)
        if result is None:
            request.progress.report_step(Step.INSTALLING, "Building the project")
            recipe = await in_turn(make_recipe, plan)
            # The network would let a server that has none send out what it has put into its own source.
            is_offline = _server_can_write_source(plan) and not request.renews_dependencies
            work = partial(self._build, build, environment, result_id, is_offline=is_offline)
            result = await self._installer.run_step(result_id, request, recipe, image, work)
            await self._remove_older_results(family)
        return result

    async def _build(
        self,
        build: ProjectBuild,
        environment: Environment | None,
        result_id: str,
        request: BuildRequest,
        *,
        is_offline: bool,
    ) -> Environment:
        # Another start's build may have ended since this start looked.
        result = await self._environments.find(result_id)
        if result:
            return result
        run = ProjectBuildRun(self._backend, self._environments, request, environment, is_offline=is_offline)
        return await run.run(build, result_id)

    async def _remove_older_results(self, family: str) -> None:
        for result_id in await self._environments.ids():
            if result_id.startswith(family) and result_id not in self._recent[family]:
                await self._environments.remove(result_id)


def _choose_build(plan: Plan, environment: Environment | None) -> ProjectBuild | None:
    """Return `box.build`, or else the project's own scripts if its entry point needs them. This blocks."""
    if plan.project is None:
        raise InvalidSpecError(
            "box.build: the server has no project to build.",
            "For a command that a package needs once, use box.setup.",
            fixes=[SetOption(BoxKey.HOST_PATH, purpose="To name the project")],
            phase="install",
        )
    found = find_node_build(plan)
    installed = environment.layout.environment_bins if environment else []
    manager = next((name for name in LOCK_OF if manager_bin(name) in installed), "npm")
    steps = [BuildStep((manager, "run", script.name), script.directory) for script in found.scripts]
    if plan.build:
        steps = [BuildStep(plan.build, ".")]
    if not steps:
        return None

    if plan.project.live:
        # Here a start script can compile for itself, and an imported package may do without a file that it names.
        if not plan.build and (found.rewritten or not found.missing_files):
            return None
        directory = posixpath.normpath(f"{plan.project.source.written}/{steps[-1].directory}")
        afterwards = ", and remove box.build" if plan.build else ""
        raise InvalidSpecError(
            "box.host_path_mode: the project needs a build. With rw it runs from your own files, and boxd writes none.",
            f"Run `{shlex.join(steps[-1].argv)}` in {directory} yourself{afterwards}.",
            fixes=[SetOption(BoxKey.HOST_PATH_MODE, "ro", purpose="To have a copy built instead")],
            phase="install",
        )
    return ProjectBuild(tuple(steps), found.rewritten, tuple(found.missing_files), is_the_projects_own=not plan.build)


def _server_can_write_source(plan: Plan) -> bool:
    """Tell whether a writable mount holds the project. A build does not see the mounts that lie inside the project."""
    assert plan.project
    top = plan.project.source.resolved
    return any(mount.writable and is_within(top, mount.source.resolved) for mount in plan.session.mounts)


def _source_digest(plan: Plan, max_mb: int) -> str:
    """Return a digest that changes with any file that a build would see, without reading them. This blocks."""
    listing = _Listing()
    source_of_build(plan, max_mb).write_to(listing)
    return _digest("\n".join(sorted(listing.lines)))


class _Listing:
    """A `DirectoryWriter` that only notes the path and the version of each entry."""

    def __init__(self, path: str = ".", lines: list[str] | None = None) -> None:
        self.lines = [] if lines is None else lines
        self._path = path

    def keep(self, name: str, version: Hashable) -> bool:
        self.lines.append(ascii((self._path, name, version)))
        return True

    def copy_file(self, name: str, file: BinaryIO, size: int, version: Hashable | None) -> None:
        self.keep(name, version)

    def add_file(self, name: str, content: bytes) -> None:
        self.keep(name, content)

    def add_link(self, name: str, target: str, version: Hashable | None) -> None:
        self.keep(name, target)

    @contextlib.contextmanager
    def add_directory(self, name: str) -> Iterator["_Listing"]:
        self.keep(name, None)
        yield _Listing(f"{self._path}/{name}", self.lines)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARS]
