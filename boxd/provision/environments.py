"""Builds environments in a throwaway sandbox, and keeps those that were completed."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from uv import find_uv_bin

from boxd.backends import TREES, Backend, Image, Report, Session, Tree
from boxd.backends.local import files
from boxd.gate import Gate
from boxd.model.config import MEGABYTE, Config
from boxd.policy.interpreter import release_of_venv
from boxd.policy.plan import Limits, Plan, Project, SessionPlan
from boxd.provision.install.context import SCRATCH, TOOLS, InstallContext, Layout
from boxd.provision.install.node import NodeRecipe
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.recipe import Recipe
from boxd.provision.install.settings import Settings
from boxd.provision.staging import Copy
from boxd.tasks import in_thread, run_uncancelled

_NOT_KEPT = ("build", "__pycache__", "uv.lock", "package-lock.json")
# A project's own files that may hold a login, and that one ecosystem's installer has no use for.
_NOT_FOR = {"python": (".npmrc", ".yarnrc", ".yarnrc.yml"), "node": (".netrc", ".pypirc", "pip.conf", "uv.toml")}
# In an environment that may not be all on the disk yet. It holds the id of the boot that wrote it.
_UNFLUSHED = "unflushed"
# An installer deletes what it had half written before it reports.
_NEARLY_FULL_BYTES = 256 * MEGABYTE


@dataclass(frozen=True)
class Environment:
    id: str
    directory: Path
    layout: Layout

    @property
    def tree(self) -> Tree:
        return Tree(_environment_path(self.id), (self.directory / "environment",))

    @property
    def additions(self) -> Path:
        """What the install added to the project, such as node_modules."""
        return self.directory / "additions"

    def suits(self, python_release: str | None) -> bool:
        """Whether it has the Python that a command asks for. With None, that is the sandbox's usual one."""
        if python_release is None:
            return self.layout.python_release is None
        return release_of_venv(self.directory / "environment" / PythonRecipe.FOLDER) == python_release

    def was_installed_with(self, users_indexes: set[str]) -> bool:
        """It may have had more. A daemon that lacks a variable must not trade a private package for a public one."""
        return users_indexes.issubset(self.layout.users_indexes or ())


def _environment_path(environment_id: str) -> str:
    return f"{TREES}/env-{environment_id}"


def project_path(project: Project | None, environment_id: str | None) -> str:
    """Where a sandbox sees the project. Installs record this path, so it is the same when the server runs."""
    if project and project.live:
        return project.source.written
    identity = ascii((project and project.source.resolved, environment_id))
    return f"{TREES}/project-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


class Environments:
    def __init__(self, state: Path, backend: Backend) -> None:
        self._published = state / "environments"
        self._work = state / "work"
        self._backend = backend
        self._tools_lock = threading.Lock()
        self._published.mkdir(exist_ok=True)
        files.remove(self._work)  # Whatever is there was interrupted.
        self._work.mkdir()
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        for mark in self._published.glob(f"*/{_UNFLUSHED}"):
            if mark.read_bytes() != self._boot:  # The machine went down, and its files may be empty.
                files.remove(mark.parent.rename(self._work / mark.parent.name))

    def find(self, environment_id: str) -> Environment | None:
        directory = self._published / environment_id
        try:
            return Environment(
                environment_id, directory, Layout(**json.loads((directory / "layout.json").read_bytes()))
            )
        except (FileNotFoundError, ValueError):
            return None

    def ids(self) -> set[str]:
        return set(os.listdir(self._published))

    def size(self, environment_id: str) -> int:
        """This blocks."""
        return sum(os.lstat(path).st_blocks * 512 for path in _listing(self._published / environment_id))

    def flush(self) -> None:
        """Get new environments onto the disk. This blocks, for too long to make a start wait for it."""
        for mark in self._published.glob(f"*/{_UNFLUSHED}"):
            with contextlib.suppress(FileNotFoundError):  # It was removed meanwhile.
                for path in _listing(mark.parent):
                    if not os.path.islink(path):
                        files.sync(path)
                mark.unlink()
                files.sync(mark.parent)

    async def remove(self, environment_id: str) -> None:
        # Moved first, so that a half-deleted environment is never found.
        doomed = (self._published / environment_id).rename(self._work / environment_id)
        await in_thread(files.remove, doomed)

    async def build(
        self,
        plan: Plan,
        recipe: Recipe,
        image: Image,
        config: Config,
        settings: Settings,
        gate: Gate | None,
        report: Report,
    ) -> Environment:
        environment_id = f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(3)}"  # Sorts by age.
        work = self._work / environment_id
        environment = _environment_path(environment_id)
        project = project_path(plan.project, environment_id)
        limits = Limits(config.install.cpus, config.install.memory_mb, config.install.pids_limit)
        session_plan = SessionPlan(
            plan.session.image, plan.install_network, limits, private=True, hosts=plan.install_hosts, is_install=True
        )
        users_indexes = sorted(settings.users_indexes(recipe.ecosystems))
        layout = Layout(python_release=plan.python_release, users_indexes=users_indexes)

        @contextlib.asynccontextmanager
        async def open_session(bench: Path, home_files: Mapping[str, str]) -> AsyncIterator[Session]:
            scratch = await in_thread(_new_home, work, home_files)
            trees = [
                Tree(environment, (bench / "environment",), writable=True),
                Tree(project, (bench / "project",), writable=True),
                Tree(SCRATCH, (scratch,), writable=True),
                Tree(TOOLS, (self._work / "tools",)),
            ]
            session = await self._backend.open(session_plan, image, trees, gate)
            try:
                await session.place(trees)
                yield session
            finally:
                await run_uncancelled(session.close())

        try:
            await in_thread(self._lay_out, work)
            # Each part has files of its own, so that its code can plant nothing for the other's installer to run.
            for part in recipe.parts:
                bench = work / part.ECOSYSTEM
                await in_thread(_lay_out_bench, bench, part, recipe)
                if recipe.sees_project and plan.project:
                    mounts = [mount.source for mount in plan.session.mounts]
                    copy = Copy(plan.project.source, config.limits.max_project_mb, for_installer=True, without=mounts)
                    await copy.into(bench / "project", {})
                given = await in_thread(_listing, bench / "project")
                await in_thread(_remove_named, given, _NOT_FOR[part.ECOSYSTEM])

                opener = partial(open_session, bench)
                shop = InstallContext(
                    opener, plan, recipe.files, image, environment, project, report, self._is_disk_full, layout
                )
                await part.install(shop, settings)
                keep_generated = recipe.sees_project and isinstance(part, PythonRecipe)
                await in_thread(
                    _keep, bench, work / "result", part.FOLDER, given, layout, keep_generated=keep_generated
                )

            (work / "result/layout.json").write_text(json.dumps(asdict(layout)))
            (work / "result" / _UNFLUSHED).write_bytes(self._boot)
            return Environment(environment_id, (work / "result").rename(self._published / environment_id), layout)
        finally:
            await in_thread(files.remove, work)

    def _is_disk_full(self) -> bool:
        return shutil.disk_usage(self._work).free < _NEARLY_FULL_BYTES

    def _lay_out(self, work: Path) -> None:
        for folder in ("result/environment", "result/additions"):
            (work / folder).mkdir(parents=True)
        (work / "result/environment").chmod(0o755)
        with self._tools_lock:
            if not (self._work / "tools").exists():
                (work / "tools").mkdir()
                shutil.copyfile(find_uv_bin(), work / "tools/uv")
                (work / "tools/uv").chmod(0o755)
                (work / "tools").rename(self._work / "tools")


def _lay_out_bench(bench: Path, part: PythonRecipe | NodeRecipe, recipe: Recipe) -> None:
    """Make the directories that one part's installer can write."""
    (bench / "environment").mkdir(parents=True)
    (bench / "project" / (part.directory or ".")).mkdir(parents=True)
    for path, content in recipe.files.items():
        (bench / "project" / path).parent.mkdir(parents=True, exist_ok=True)
        (bench / "project" / path).write_bytes(content)


def _new_home(work: Path, content: Mapping[str, str]) -> Path:
    home = Path(tempfile.mkdtemp(prefix="scratch-", dir=work))
    (home / "tmp").mkdir()
    for name, text in content.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text, "utf-8")
    return home


def _remove_named(paths: set[str], names: tuple[str, ...]) -> None:
    for path in paths:
        if os.path.basename(path) in names:
            files.remove(path)


def _listing(directory: Path) -> set[str]:
    return {f"{parent}/{name}" for parent, folders, names in os.walk(directory) for name in folders + names}


def _keep(bench: Path, result: Path, folder: str, given: set[str], layout: Layout, *, keep_generated: bool) -> None:
    """Keep a part's folder of the environment, node_modules, and what a Python build made in place.

    That last may be a compiled extension, or a version file.
    """
    project = bench / "project"
    files.seal(project)
    for parent, folders, names in os.walk(project):
        for name in folders + names:
            if f"{parent}/{name}" in given:
                continue
            added = Path(parent, name)
            is_modules = name == "node_modules" and name in folders and not added.is_symlink()
            if name in folders:
                folders.remove(name)
            if is_modules or (keep_generated and name not in _NOT_KEPT):
                _move(added, result / "additions", added.relative_to(project))
            if is_modules and str(added.relative_to(project)) not in layout.node_modules:
                layout.node_modules.append(str(added.relative_to(project)))
    files.seal(bench / "environment")
    if os.path.lexists(bench / "environment" / folder):
        (bench / "environment" / folder).rename(result / "environment" / folder)


def _move(added: Path, additions: Path, relative: Path) -> None:
    """It replaces what an earlier part left in its way, which may be a link that must not be followed."""
    for parent in reversed(relative.parents):
        if (additions / parent).is_symlink() or not (additions / parent).is_dir():
            files.remove(additions / parent)
            (additions / parent).mkdir()
    files.remove(additions / relative)
    added.rename(additions / relative)
