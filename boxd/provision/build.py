"""Builds one environment: it gives each part of a recipe its files, runs its steps, and keeps what they made."""

import contextlib
import os
import posixpath
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from uv import find_uv_bin

from boxd.backends import (
    ArtifactId,
    ArtifactKind,
    Artifacts,
    Backend,
    DirectoryEntry,
    DirectoryWriter,
    Egress,
    Image,
    Layer,
    Report,
    Session,
    SessionFiles,
    Tree,
    Workspace,
)
from boxd.backends.inline_files import InlineFiles
from boxd.model.config import Config
from boxd.policy.plan import Limits, Plan, SessionPlan
from boxd.provision.environments import (
    ADDITIONS_DIRECTORY,
    ENVIRONMENT_DIRECTORY,
    Environment,
    Environments,
    environment_path,
    new_environment_id,
    project_path,
)
from boxd.provision.install.context import SCRATCH, TOOLS, InstallContext, Layout
from boxd.provision.install.node_install import install_node
from boxd.provision.install.node_managers import BERRY_SETTINGS, BERRY_SETTINGS_WITHOUT_PLUGINS
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.python_install import install_python
from boxd.provision.install.recipe import Recipe, RecipePart
from boxd.provision.install.settings import InstallSettings
from boxd.provision.install.setup import SetupRecipe
from boxd.provision.install.setup_run import SetupContext, SetupRun
from boxd.provision.install_sessions import InstallSessions
from boxd.provision.project_build_settings import access_of_build
from boxd.provision.project_files import ProjectFiles
from boxd.provision.temporary_artifacts import TemporaryArtifacts

# What a Python build may leave in the project, and a server has no use for.
_NOT_KEPT = ("build", "__pycache__", "uv.lock", "package-lock.json")
# A project's own files that may hold a login, and that one ecosystem's installer has no use for.
_HIDDEN_FROM = {
    "python": (".npmrc", ".yarnrc", BERRY_SETTINGS, BERRY_SETTINGS_WITHOUT_PLUGINS),
    "node": (".netrc", ".pypirc", "pip.conf", "uv.toml"),
}
FILES_WITH_LOGINS = _HIDDEN_FROM["python"] + _HIDDEN_FROM["node"]
# The directory of an environment that has `Layout.replaced_files`.
_REPLACED_DIRECTORY = "replaced"
# All installs share this artifact, which lasts until the daemon stops.
_TOOLS = ArtifactId(ArtifactKind.TEMPORARY, "tools")


@dataclass(frozen=True)
class BuildRequest:
    """All that one environment is built from."""

    plan: Plan
    recipe: Recipe
    image: Image
    config: Config
    settings: InstallSettings
    # The way out of the install's sandboxes, if the install has a host list.
    egress: Egress | None
    report: Report
    sessions: InstallSessions


@dataclass
class _PartFiles:
    """The two directories that one part's installer can write. Each of its sandboxes replaces them with its own."""

    environment: ArtifactId
    project: ArtifactId


class EnvironmentBuild:
    """One build of an environment. Call `run` once."""

    def __init__(self, backend: Backend, environments: Environments, request: BuildRequest) -> None:
        self._artifacts = backend.storage.artifacts
        self._environments = environments
        self._request = request

        self._id = new_environment_id()
        self._environment_path = environment_path(self._id)
        self._project_path = project_path(request.plan.project, self._id)
        users_indexes = request.settings.users_indexes(request.recipe.ecosystems)
        self._layout = Layout(python_release=request.plan.python_release, users_indexes=sorted(users_indexes))
        self._temporary = TemporaryArtifacts(self._artifacts)

    async def run(self) -> Environment:
        """Install the recipe and publish the result. Nothing is left behind if this fails or is cancelled."""
        async with self._temporary:
            await put_tools(self._artifacts)
            directories = (ENVIRONMENT_DIRECTORY, ADDITIONS_DIRECTORY, _REPLACED_DIRECTORY)
            result = await self._temporary.put(InlineFiles(directories=directories))
            for part in self._request.recipe.parts:
                if isinstance(part, SetupRecipe):
                    await SetupRun(part, self._setup_context()).run(result)
                else:
                    await self._install_part(part, result)
            return await self._environments.publish(result, self._id, self._layout)

    def _setup_context(self) -> SetupContext:
        request = self._request
        return SetupContext(
            plan=request.plan,
            image=request.image,
            access=access_of_build(request.recipe, request.settings),
            artifacts=self._artifacts,
            open_session=lambda files: request.sessions.open(
                install_session_plan(request), request.image, files, request.egress
            ),
            tools=Tree(TOOLS, (Layer(_TOOLS),)),
            environment=self._environment_path,
            project=self._project_path,
            max_project_mb=request.config.limits.max_project_mb,
            layout=self._layout,
            report=request.report,
        )

    async def _install_part(self, part: RecipePart, result: ArtifactId) -> None:
        """Each part has files of its own, so that its code can plant nothing for the other's installer to run."""
        request = self._request
        files = _PartFiles(environment=await self._temporary.put(InlineFiles()), project=await self._put_project(part))
        given = {entry.path for entry in await self._walk(files.project, enters=lambda path: True)}

        context = InstallContext(
            open_session=partial(self._session, files),
            plan=request.plan,
            manifests=request.recipe.files,
            image=request.image,
            environment=self._environment_path,
            project=self._project_path,
            report=request.report,
            is_disk_full=self._artifacts.is_nearly_full,
            layout=self._layout,
        )
        if isinstance(part, PythonRecipe):
            await install_python(part, context, request.settings)
        else:
            await install_node(part, context, request.settings)

        await self._artifacts.move(files.environment, result, {part.FOLDER: f"{ENVIRONMENT_DIRECTORY}/{part.FOLDER}"})
        await self._keep_additions(part, files.project, given, result)
        await self._keep_replaced_files(files.project, result)

    async def _put_project(self, part: RecipePart) -> ArtifactId:
        """Make the project as one part's installer sees it: the manifests, and the rest only if it needs that."""
        plan = self._request.plan
        recipe = self._request.recipe
        hidden = _HIDDEN_FROM[part.ECOSYSTEM]
        contents = {path: text for path, text in recipe.files.items() if set(hidden).isdisjoint(path.split("/"))}
        directory = posixpath.normpath(part.directory or ".")
        manifests = await self._temporary.put(InlineFiles(contents, directories=[directory]))
        if not (recipe.sees_project and plan.project):
            return manifests

        max_mb = self._request.config.limits.max_project_mb
        project = await self._temporary.put(ProjectFiles.for_an_installer(plan, max_mb, also_left_out=hidden))

        # The project may have changed since it was read, and the installer must get the very bytes that were hashed.
        replaced = list(contents)
        if not await self._is_directory(project, directory):
            replaced.insert(0, directory)
        await self._artifacts.move(manifests, project, {path: path for path in replaced})
        return project

    @contextlib.asynccontextmanager
    async def _session(self, files: _PartFiles, home_files: Mapping[str, str]) -> AsyncIterator[Session]:
        """Open a sandbox on a part's files, with a new HOME. If the block succeeds, `files` has what it wrote."""
        request = self._request
        home_contents = {path: text.encode() for path, text in home_files.items()}
        home = await self._temporary.put(InlineFiles(home_contents, directories=["tmp"]))
        session_files = SessionFiles(
            trees=(Tree(TOOLS, (Layer(_TOOLS),)), *request.image.trees),
            workspaces=(
                Workspace(self._environment_path, files.environment),
                Workspace(self._project_path, files.project),
                Workspace(SCRATCH, home),
            ),
        )

        plan = install_session_plan(request)
        async with request.sessions.open(plan, request.image, session_files, request.egress) as session:
            await session.place(session_files.trees)
            yield session
            files.environment = self._temporary.new_id()
            files.project = self._temporary.new_id()
            await session.export(self._environment_path, files.environment)
            await session.export(self._project_path, files.project)

    async def _keep_additions(self, part: RecipePart, project: ArtifactId, given: set[str], result: ArtifactId) -> None:
        """Keep each new node_modules, and what a Python build made in place, such as a compiled extension."""
        keeps_generated_files = self._request.recipe.sees_project and isinstance(part, PythonRecipe)
        not_kept = (*_NOT_KEPT, *_HIDDEN_FROM[part.ECOSYSTEM])
        kept = []
        for entry in await self._walk(project, enters=given.__contains__):
            if entry.path in given:
                continue
            name = posixpath.basename(entry.path)
            is_node_modules = name == "node_modules" and entry.is_directory
            if is_node_modules or (keeps_generated_files and name not in not_kept):
                kept.append(entry.path)
            if is_node_modules and entry.path not in self._layout.node_modules:
                self._layout.node_modules.append(entry.path)
        await self._artifacts.move(project, result, {path: f"{ADDITIONS_DIRECTORY}/{path}" for path in kept})

    async def _keep_replaced_files(self, project: ArtifactId, result: ArtifactId) -> None:
        moves = {path: f"{_REPLACED_DIRECTORY}/{path}" for path in self._layout.replaced_files}
        await self._artifacts.move(project, result, moves)

    async def _walk(self, artifact: ArtifactId, enters: Callable[[str], bool]) -> list[DirectoryEntry]:
        """List an artifact from its top down, going only into the directories whose paths `enters` accepts."""
        found = []
        directories = ["."]
        while directories:
            entries = await self._artifacts.list_directories(artifact, directories)
            found += entries
            directories = [entry.path for entry in entries if entry.is_directory and enters(entry.path)]
        return found

    async def _is_directory(self, artifact: ArtifactId, path: str) -> bool:
        if path == ".":
            return True
        neighbours = await self._artifacts.list_directories(artifact, [str(PurePosixPath(path).parent)])
        return any(entry.path == path and entry.is_directory for entry in neighbours)


class _UvProgram:
    """A `FileSource` with the daemon's own `uv`, so that an image need not have one."""

    def write_to(self, directory: DirectoryWriter) -> None:
        with open(find_uv_bin(), "rb", 0) as program:
            status = os.fstat(program.fileno())
            version = (status.st_ino, status.st_size, status.st_mtime_ns)
            if not directory.keep("uv", version):
                directory.copy_file("uv", program, status.st_size, version)


async def put_tools(artifacts: Artifacts) -> Tree:
    """Store the programs that boxd gives every install, and return the tree that shows them."""
    await artifacts.put(_TOOLS, _UvProgram())
    return Tree(TOOLS, (Layer(_TOOLS),))


def replaced_files(environment: Environment) -> tuple[Layer, ...]:
    """Return the layer with the project's files that an install has replaced, if it has replaced any."""
    if not environment.layout.replaced_files:
        return ()
    return (Layer(environment.additions().artifact, _REPLACED_DIRECTORY),)


def install_session_plan(request: BuildRequest) -> SessionPlan:
    """Return what the sandboxes of an install are like."""
    install = request.config.install
    return SessionPlan(
        image=request.plan.session.image,
        network=request.plan.install_network,
        limits=Limits(install.cpus, install.memory_mb, install.pids_limit),
        private=True,
        hosts=request.plan.install_hosts,
        is_install=True,
    )
