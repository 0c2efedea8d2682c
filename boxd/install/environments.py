"""Builds environments in a throwaway sandbox, and keeps those that were completed."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from uv import find_uv_bin

from boxd.install.python import PythonRecipe
from boxd.install.recipe import Recipe
from boxd.install.settings import Settings
from boxd.install.staging import Copy
from boxd.install.workshop import SCRATCH, TOOLS, Layout, Workshop
from boxd.policy.plan import Limits, Plan, Project, SessionPlan
from boxd.sandbox import TREES, Backend, Image, Report, Tree, files
from boxd.sandbox.gate import Gate
from boxd.spec.config import MEGABYTE, Config
from boxd.tasks import in_thread, to_the_end

_NOT_KEPT = ("build", "__pycache__", "uv.lock", "package-lock.json")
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
        try:
            await in_thread(self._lay_out, work, recipe, settings)
            if recipe.sees_project and plan.project:
                mounts = [mount.source for mount in plan.session.mounts]
                copy = Copy(plan.project.source, config.limits.max_project_mb, for_installer=True, without=mounts)
                await copy.into(work / "project", {})
            given = await in_thread(_listing, work / "project")

            environment, project = _environment_path(environment_id), project_path(plan.project, environment_id)
            trees = [
                Tree(environment, (work / "result/environment",), writable=True),
                Tree(project, (work / "project",), writable=True),
                Tree(SCRATCH, (work / "scratch",), writable=True),
                Tree(TOOLS, (self._work / "tools",)),
            ]
            limits = Limits(config.install.cpus, config.install.memory_mb, config.install.pids_limit)
            session_plan = SessionPlan(
                plan.session.image, plan.install_network, limits, private=True, hosts=plan.install_hosts
            )
            session = await self._backend.open(session_plan, image, trees, gate)
            try:
                await session.place(trees)
                env = {"LANG": "C.UTF-8", "PATH": image.path, "TMPDIR": f"{SCRATCH}/tmp", **settings.env}
                shop = Workshop(session, plan, image, environment, project, env, report, self._is_disk_full)
                for part in recipe.parts:
                    await part.install(shop)
            finally:
                await to_the_end(session.close())

            built_python = recipe.sees_project and any(isinstance(part, PythonRecipe) for part in recipe.parts)
            await in_thread(_finish, work, given, shop.layout, keep_generated=built_python)
            (work / "result" / _UNFLUSHED).write_bytes(self._boot)
            return Environment(environment_id, (work / "result").rename(self._published / environment_id), shop.layout)
        finally:
            await in_thread(files.remove, work)

    def _is_disk_full(self) -> bool:
        return shutil.disk_usage(self._work).free < _NEARLY_FULL_BYTES

    def _lay_out(self, work: Path, recipe: Recipe, settings: Settings) -> None:
        for folder in ("result/environment", "result/additions", "project", "scratch/tmp"):
            (work / folder).mkdir(parents=True)
        scratch = dict(settings.files)
        for part in recipe.parts:
            scratch |= part.scratch_files()
            (work / "project" / (part.directory or ".")).mkdir(parents=True, exist_ok=True)
        for name, text in scratch.items():
            (work / "scratch" / name).write_text(text, "utf-8")
        for path, content in recipe.files.items():
            (work / "project" / path).parent.mkdir(parents=True, exist_ok=True)
            (work / "project" / path).write_bytes(content)
        with self._tools_lock:
            if not (self._work / "tools").exists():
                (work / "tools").mkdir()
                shutil.copyfile(find_uv_bin(), work / "tools/uv")
                (work / "tools/uv").chmod(0o755)
                (work / "tools").rename(self._work / "tools")


def _listing(directory: Path) -> set[str]:
    return {f"{parent}/{name}" for parent, folders, names in os.walk(directory) for name in folders + names}


def _finish(work: Path, given: set[str], layout: Layout, *, keep_generated: bool) -> None:
    """Keep node_modules, and what a Python build made in place: a compiled extension, a version file."""
    project, result = work / "project", work / "result"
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
                kept = result / "additions" / added.relative_to(project)
                kept.parent.mkdir(parents=True, exist_ok=True)
                added.rename(kept)
            if is_modules:
                layout.node_modules.append(str(added.relative_to(project)))
    files.seal(result / "environment")
    (result / "layout.json").write_text(json.dumps(asdict(layout)))
