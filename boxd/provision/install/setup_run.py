"""Runs the command of `box.setup` on all that an install has made, before that becomes an environment."""

import posixpath
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from boxd.backends import (
    ArtifactId,
    Artifacts,
    DirectoryEntry,
    Exit,
    FileSource,
    Image,
    Launch,
    Report,
    Session,
    SessionFiles,
    Tree,
    Workspace,
)
from boxd.backends.inline_files import InlineFiles
from boxd.diagnostics import BoxKey, Fix, SetOption
from boxd.errors import DiskFullError, InstallFailedError
from boxd.policy.plan import Plan
from boxd.provision.environments import ADDITIONS_DIRECTORY, ENVIRONMENT_DIRECTORY
from boxd.provision.install import setup_home
from boxd.provision.install.context import SCRATCH, Access, Layout
from boxd.provision.install.node import NodeRecipe
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.setup import SetupRecipe
from boxd.provision.launch import path_rewriter, program_directories
from boxd.provision.project_files import ProjectFiles
from boxd.provision.temporary_artifacts import TemporaryArtifacts

# A project's own files that may hold a login.
_HIDDEN = (".npmrc", ".yarnrc", ".yarnrc.yml", ".netrc", ".pypirc", "pip.conf", "uv.toml")
_COMMAND_NOT_FOUND = 127


@dataclass(frozen=True)
class SetupContext:
    """What a setup needs of the build that it is part of."""

    plan: Plan
    image: Image
    # The installers' variables and files, which name the indexes without their logins.
    access: Access
    artifacts: Artifacts
    # This opens an install's sandbox with the given files.
    open_session: Callable[[SessionFiles], AbstractAsyncContextManager[Session]]
    # The directory of the programs that boxd gives an installer.
    tools: Tree
    # Where the environment and the project are, both here and when the server runs.
    environment: str
    project: str
    max_project_mb: int
    layout: Layout
    report: Report


class SetupRun:
    """One run of a setup. Call `run` once."""

    def __init__(self, recipe: SetupRecipe, context: SetupContext) -> None:
        self._recipe = recipe
        self._context = context
        self._artifacts = context.artifacts
        self._temporary = TemporaryArtifacts(self._artifacts)

    async def run(self, draft: ArtifactId) -> None:
        """Run the command on the draft of an environment, and add what it made to that draft."""
        async with self._temporary:
            environment = await self._temporary.put(InlineFiles(directories=[setup_home.HOME_FOLDER]))
            installed = await self._artifacts.list_directories(draft, [ENVIRONMENT_DIRECTORY])
            await self._artifacts.move(draft, environment, _from_folder(ENVIRONMENT_DIRECTORY, installed))

            project = await self._temporary.put(self._project_files())
            own_entries = await self._walk(project, ".", enters=lambda path: True)
            own_paths = {entry.path for entry in own_entries}
            own_directories = {entry.path for entry in own_entries if entry.is_directory}
            additions = await self._find_additions(draft, own_directories)
            await self._artifacts.move(draft, project, additions)

            new_environment = self._temporary.new_id()
            new_project = self._temporary.new_id()
            async with self._context.open_session(await self._session_files(environment, project)) as session:
                await self._run_commands(session)
                await session.export(self._context.environment, new_environment)
                await session.export(self._context.project, new_project)

            await self._keep_environment(new_environment, draft)
            entries = await self._walk(new_project, ".", enters=own_directories.__contains__)
            made = {entry.path for entry in entries} - own_paths
            kept = made.union(additions.values())
            await self._artifacts.move(new_project, draft, {path: f"{ADDITIONS_DIRECTORY}/{path}" for path in kept})

    def _project_files(self) -> FileSource:
        plan = self._context.plan
        if plan.project is None:
            return InlineFiles()
        return ProjectFiles.for_an_installer(plan, self._context.max_project_mb, also_left_out=_HIDDEN)

    async def _find_additions(self, draft: ArtifactId, own_directories: Collection[str]) -> dict[str, str]:
        """Return what the install added to the project. Each path in the draft maps to the path in the project."""

        def is_own_directory(path: str) -> bool:
            return posixpath.relpath(path, ADDITIONS_DIRECTORY) in own_directories

        entries = await self._walk(draft, ADDITIONS_DIRECTORY, enters=is_own_directory)
        return _from_folder(ADDITIONS_DIRECTORY, [entry for entry in entries if not is_own_directory(entry.path)])

    async def _session_files(self, environment: ArtifactId, project: ArtifactId) -> SessionFiles:
        context = self._context
        contents = {path: text.encode() for path, text in context.access.files.items()}
        scratch = await self._temporary.put(InlineFiles(contents, directories=["tmp"]))
        workspaces = (
            Workspace(context.environment, environment),
            Workspace(context.project, project),
            Workspace(SCRATCH, scratch),
        )
        return SessionFiles(self._trees(), workspaces)

    def _trees(self) -> tuple[Tree, ...]:
        return self._context.tools, *self._context.image.trees

    async def _run_commands(self, session: Session) -> None:
        context = self._context
        home = f"{context.environment}/{setup_home.HOME_FOLDER}"
        rewrite_paths = path_rewriter(context.plan, context.project)
        argv = tuple(rewrite_paths(word) for word in self._recipe.setup)
        await session.place(self._trees())

        context.report("Running box.setup")
        launch = Launch(argv, self._variables(), self._working_directory(home), home=home)
        ending = await session.run(launch, context.report)
        if ending.status == 0:
            make_seed = ("sh", "-c", setup_home.MAKE_SEED)
            launch = Launch(make_seed, {"PATH": context.image.path}, context.environment, home=home)
            ending = await session.run(launch, context.report)

        if ending.status != 0:
            if await self._artifacts.is_nearly_full():
                raise DiskFullError("install")
            raise self._failure(ending)

    def _variables(self) -> dict[str, str]:
        """Return the variables of an install script, which name the indexes without their logins."""
        context = self._context
        env = {"LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1", "TMPDIR": f"{SCRATCH}/tmp", **context.image.env}
        env |= context.access.env
        # The settings are not in HOME, since the server gets all that is there.
        env["npm_config_userconfig"] = f"{SCRATCH}/.npmrc"
        env["npm_config_logs_dir"] = f"{SCRATCH}/tmp"
        env["UV_LINK_MODE"] = "copy"

        installed = program_directories(context.layout, context.environment, context.project)
        env["PATH"] = ":".join([*installed, context.image.path, context.tools.target])
        env["BOXD_ENVIRONMENT"] = context.environment
        if self._has_installed(PythonRecipe.FOLDER):
            env["VIRTUAL_ENV"] = f"{context.environment}/{PythonRecipe.FOLDER}"
        return env

    def _working_directory(self, home: str) -> str:
        if self._recipe.directory is not None:
            return posixpath.normpath(f"{self._context.project}/{self._recipe.directory}")
        # Anywhere else, `npx playwright install` would fetch another release than the one that the server uses.
        if self._has_installed(NodeRecipe.FOLDER):
            return f"{self._context.environment}/{NodeRecipe.FOLDER}"
        return home

    def _has_installed(self, folder: str) -> bool:
        return any(path.startswith(f"{folder}/") for path in self._context.layout.environment_bins)

    async def _keep_environment(self, environment: ArtifactId, draft: ArtifactId) -> None:
        in_home = await self._artifacts.list_directories(environment, [setup_home.HOME_FOLDER])
        self._context.layout.fills_home = bool(in_home)
        entries = await self._artifacts.list_directories(environment, ["."])
        paths = {entry.path: f"{ENVIRONMENT_DIRECTORY}/{entry.path}" for entry in entries}
        await self._artifacts.move(environment, draft, paths)

    def _failure(self, ending: Exit) -> InstallFailedError:
        def failed(advice: str, *fixes: Fix) -> InstallFailedError:
            return InstallFailedError(f"box.setup: it exited with status {ending.status}.", advice, fixes=fixes)

        plan = self._context.plan
        image = self._context.image
        if ending.limits_hit.memory or ending.limits_hit.pids:
            setting = "memory_mb" if ending.limits_hit.memory else "pids_limit"
            return failed(f"It ran into the limit of an install. Raise {setting} under [install] in boxd.toml.")
        if ending.status == _COMMAND_NOT_FOUND:
            return failed(
                f"The sandbox ({image.name}) lacks a program that it runs. The log names it.", *image.remedies
            )

        advice = "The log has what it printed. It gets neither the server's `env` nor its mounts"
        if plan.install_hosts is not None:
            return failed(f"{advice}, and the log names each host that its install_network refused it.")
        if not plan.install_network:
            give_network = SetOption(BoxKey.INSTALL_NETWORK, "indexes", purpose="To let it download")
            return failed(f"{advice}, and it had no network.", give_network)
        return failed(f"{advice}.")

    async def _walk(self, artifact: ArtifactId, top: str, enters: Callable[[str], bool]) -> list[DirectoryEntry]:
        """List an artifact from `top` down, going only into the directories whose paths `enters` accepts."""
        found = []
        directories = [top]
        while directories:
            entries = await self._artifacts.list_directories(artifact, directories)
            found += entries
            directories = [entry.path for entry in entries if entry.is_directory and enters(entry.path)]
        return found


def _from_folder(folder: str, entries: list[DirectoryEntry]) -> dict[str, str]:
    """Map the path of each entry to its path below `folder`."""
    return {entry.path: posixpath.relpath(entry.path, folder) for entry in entries}
