"""Runs the build of a project in an install's sandbox, which has no key, no login and no mount."""

import posixpath
import shlex
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

from boxd.backends import TREES, Backend, Exit, Launch, Session, SessionFiles, Tree, Workspace
from boxd.backends.inline_files import InlineFiles
from boxd.diagnostics import BoxKey, Fix, SetOption, UpdateServer
from boxd.errors import DiskFullError, InstallFailedError
from boxd.policy.plan import Plan
from boxd.provision.build import FILES_WITH_LOGINS, BuildRequest, install_session_plan, put_tools, replaced_files
from boxd.provision.environments import ADDITIONS_DIRECTORY, Environment, Environments, project_path
from boxd.provision.install.context import SCRATCH, TOOLS, Layout
from boxd.provision.install.python import PythonRecipe
from boxd.provision.launch import path_rewriter, program_directories
from boxd.provision.project_build_settings import access_of_build, yarn_settings_of_build
from boxd.provision.project_files import ProjectFiles
from boxd.provision.temporary_artifacts import TemporaryArtifacts
from boxd.telemetry.logs import given_name

# Where the sandbox sees what the install added to the project. A build gets a copy, since many write into node_modules.
_INSTALLED = f"{TREES}/installed"
_COPIED_AT = f"{SCRATCH}/copied-at"
_COMMAND_NOT_FOUND = 127


@dataclass(frozen=True)
class BuildStep:
    """One command of a build."""

    argv: tuple[str, ...]
    # Where it runs, relative to the project.
    directory: str


@dataclass(frozen=True)
class ProjectBuild:
    """How a project is built. All paths are relative to the project."""

    steps: tuple[BuildStep, ...]
    # The files that the copy has in place of the project's.
    rewritten: Mapping[str, bytes]
    # The files that the server's command runs, and that the steps must therefore make.
    expected_files: tuple[str, ...]
    # Whether boxd has chosen the steps, and not `box.build`.
    is_the_projects_own: bool


def source_of_build(plan: Plan, max_mb: int) -> ProjectFiles:
    """Return the files of a plan's project that a build sees."""
    return ProjectFiles.for_an_installer(plan, max_mb, also_left_out=FILES_WITH_LOGINS)


class ProjectBuildRun:
    """One run of a build, with the dependencies in `environment`. Call `run` once."""

    def __init__(
        self,
        backend: Backend,
        environments: Environments,
        request: BuildRequest,
        environment: Environment | None,
        *,
        is_offline: bool,
    ) -> None:
        self._artifacts = backend.storage.artifacts
        self._environments = environments
        self._request = request
        self._environment = environment
        self._is_offline = is_offline
        self._project = project_path(request.plan.project, environment.id if environment else None)
        self._access = access_of_build(request.recipe, request.settings)
        self._temporary = TemporaryArtifacts(self._artifacts)

    async def run(self, build: ProjectBuild, result_id: str) -> Environment:
        """Build, and publish the whole copy as an environment's additions. Nothing is left behind if this fails."""
        async with self._temporary:
            built = self._temporary.new_id()
            files = await self._session_files(build)
            async with self._open(files) as session:
                await session.place(files.trees)
                await self._run_steps(session, build)
                await session.export(self._project, built)

            result = await self._temporary.put(InlineFiles(directories=[ADDITIONS_DIRECTORY]))
            paths = [entry.path for entry in await self._artifacts.list_directories(built, ["."])]
            await self._artifacts.move(built, result, {path: f"{ADDITIONS_DIRECTORY}/{path}" for path in paths})
            return await self._environments.publish(result, result_id, Layout())

    async def _session_files(self, build: ProjectBuild) -> SessionFiles:
        request = self._request
        project = await self._temporary.put(source_of_build(request.plan, request.config.limits.max_project_mb))
        contents = {**yarn_settings_of_build(request.recipe), **build.rewritten}
        rewritten = await self._temporary.put(InlineFiles(contents))
        await self._artifacts.move(rewritten, project, {path: path for path in contents})

        home_files = {path: text.encode() for path, text in self._access.files.items()}
        home = await self._temporary.put(InlineFiles(home_files, directories=["tmp"]))

        trees = [await put_tools(self._artifacts), *request.image.trees]
        if self._environment:
            installed = (*replaced_files(self._environment), self._environment.additions())
            trees += [self._environment.tree, Tree(_INSTALLED, installed)]
        return SessionFiles(tuple(trees), (Workspace(self._project, project), Workspace(SCRATCH, home)))

    def _open(self, files: SessionFiles) -> AbstractAsyncContextManager[Session]:
        request = self._request
        plan = install_session_plan(request)
        if self._is_offline:
            return request.sessions.open(replace(plan, network=False, hosts=None), request.image, files, None)
        return request.sessions.open(plan, request.image, files, request.egress)

    async def _run_steps(self, session: Session, build: ProjectBuild) -> None:
        if self._environment:
            await self._run(session, BuildStep(("cp", "-RPf", f"{_INSTALLED}/.", "."), "."), build)
            await self._run(session, BuildStep(("touch", _COPIED_AT), "."), build)
        # TypeScript writes nothing if a record of an earlier build says that all is up to date.
        records = ("-name", "node_modules", "-prune", "-o", "-name", "*.tsbuildinfo", "-exec", "rm", "-f", "{}", "+")
        await self._try(session, BuildStep(("find", ".", *records), "."))

        rewrite_paths = path_rewriter(self._request.plan, self._project)
        for step in build.steps:
            self._request.report(f"Running `{_shown(step)}` in {self._original(step.directory)}")
            await self._run(session, replace(step, argv=tuple(map(rewrite_paths, step.argv))), build)
        await self._check_files(session, build)

        # The server gets the installed packages from the environment, so only what the build changed there is kept.
        for folder in self._environment.layout.node_modules if self._environment else []:
            unchanged = ("!", "-type", "d", "!", "-newer", _COPIED_AT)
            await self._try(session, BuildStep(("find", f"./{folder}", *unchanged, "-delete"), "."))
            await self._try(session, BuildStep(("find", f"./{folder}", "-type", "d", "-empty", "-delete"), "."))

    async def _check_files(self, session: Session, build: ProjectBuild) -> None:
        for path in build.expected_files:
            ending = await self._try(session, BuildStep(("test", "-e", f"./{path}", "-o", "-e", f"./{path}.js"), "."))
            if ending.status != 0:
                raise InstallFailedError(
                    f"The project has no {path}, and `{_shown(build.steps[-1])}` did not make it.",
                    "Correct the path in the command.",
                    fixes=[SetOption(BoxKey.BUILD, purpose="If another command makes it")],
                )

    async def _run(self, session: Session, step: BuildStep, build: ProjectBuild) -> None:
        ending = await self._try(session, step)
        if ending.status == 0:
            return
        if await self._artifacts.is_nearly_full():
            raise DiskFullError("install")
        raise self._failure(step, ending, build)

    async def _try(self, session: Session, step: BuildStep) -> Exit:
        image = self._request.image
        programs = []
        if self._environment:
            programs = program_directories(self._environment.layout, self._environment.tree.target, self._project)
        env = {"LANG": "C.UTF-8", "TMPDIR": f"{SCRATCH}/tmp", **image.env, **self._access.env}
        env["PATH"] = ":".join([*programs, image.path, TOOLS])
        # The environment is read-only, so `uv run` must use it as it is.
        if self._environment and self._environment.layout.venv_release:
            env["UV_PROJECT_ENVIRONMENT"] = f"{self._environment.tree.target}/{PythonRecipe.FOLDER}"
            env["UV_NO_SYNC"] = "1"

        cwd = posixpath.normpath(f"{self._project}/{step.directory}")
        return await session.run(Launch(step.argv, env, cwd, home=SCRATCH), self._request.report)

    def _failure(self, step: BuildStep, ending: Exit, build: ProjectBuild) -> InstallFailedError:
        advice = "The log has its output. A build sees no key, no mount, no .env file and no .git."
        fixes: list[Fix] = []
        if ending.limits_hit.memory or ending.limits_hit.pids:
            setting = "memory_mb" if ending.limits_hit.memory else "pids_limit"
            advice = f"The build ran into the install's limit. Raise {setting} under [install] in boxd.toml."
        elif ending.status == _COMMAND_NOT_FOUND:
            advice = "It needs a program that the log names. Add that to the project's dependencies."
            fixes.append(SetOption(BoxKey.PACKAGES, purpose="If it is a program of the system's"))
        elif self._is_offline:
            advice += " It had no network either, since the server can write the source."
            purpose = "To build with install_network, once you have reviewed the project's changes"
            fixes.append(UpdateServer(given_name(self._request.plan.name), purpose=purpose))
        if build.is_the_projects_own:
            fixes.append(SetOption(BoxKey.BUILD, purpose="To build it in another way"))

        where = self._original(step.directory)
        message = f"Building the project failed: `{_shown(step)}` in {where} exited with status {ending.status}."
        return InstallFailedError(message, advice, fixes=fixes)

    def _original(self, directory: str) -> str:
        project = self._request.plan.project
        assert project
        return posixpath.normpath(f"{project.source.written}/{directory}")


def _shown(step: BuildStep) -> str:
    """Return a step's command as its author wrote it."""
    is_a_shell_line = step.argv[:2] == ("sh", "-c") and len(step.argv) == 3
    return step.argv[2] if is_a_shell_line else shlex.join(step.argv)
