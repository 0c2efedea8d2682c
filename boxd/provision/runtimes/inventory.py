"""Asks an image which runtimes it has, and tries out those that are added to it. Both are done once, in a sandbox."""

import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from boxd.backends import ArtifactId, Backend, Image, Launch, Report, SessionFiles, Workspace
from boxd.backends.inline_files import InlineFiles
from boxd.commandline.command import Ecosystem
from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import ImageUnavailableError
from boxd.model.config import Config
from boxd.policy.plan import Limits, Plan, SessionPlan
from boxd.provision.install.context import SCRATCH
from boxd.provision.jobs import Jobs
from boxd.provision.request import ProvisionRequest
from boxd.provision.runtimes.host import HostInstallations, parse_printed_version
from boxd.provision.runtimes.notes import RuntimeNotes
from boxd.provision.runtimes.runtime import Inventory, Platform, Runtime, installed_runtime
from boxd.provision.threads import in_turn
from boxd.tasks import run_uncancelled

_KEPT_LINES = 100
_PROGRAMS = {"python": "python3", "node": "node"}
_DESCRIBE_IMAGE = """
echo "machine=$(uname -m)"
case $(ldd /bin/sh 2>&1) in *musl*) echo libc=musl ;; *) echo libc=gnu ;; esac
echo "python=$(python3 --version)"
echo "node=$(node --version)"
IFS=:
for directory in $PATH; do
    for program in "$directory"/python3.[0-9] "$directory"/python3.[0-9][0-9]; do
        if [ -x "$program" ]; then echo "$program=$("$program" --version)"; fi
    done
done
"""


class Inventories:
    """Knows the runtimes that are installed where a backend's sandboxes can use them."""

    def __init__(self, backend: Backend, notes: RuntimeNotes, config: Callable[[], Config]) -> None:
        self._backend = backend
        self._notes = notes
        self._config = config
        self._host = None if backend.capabilities.images else HostInstallations()
        self._jobs = Jobs[list[str]]()

    async def inventory(self, request: ProvisionRequest, image: Image, language: Ecosystem) -> Inventory:
        """Return an image's platform, and the version of a runtime that it has under the plain name."""
        if self._host:
            return await in_turn(self._host.inventory, image, language)

        facts = await self._describe(request, image)
        machine = facts.get("machine", "")
        if not re.fullmatch(r"[a-z0-9_]{1,20}", machine):
            machine = os.uname().machine
        version = parse_printed_version(facts.get(language, ""))
        platform = Platform(machine, "musl" if facts["libc"] == "musl" else "gnu")
        return Inventory(platform, {language: version} if version else {})

    async def others(self, request: ProvisionRequest, image: Image, language: Ecosystem) -> list[Runtime]:
        """Return the installations of a runtime that could be used instead of the usual one."""
        if self._host:
            roots = self._config().allowed_mount_roots
            return await in_turn(self._host.others, image, language, _servers_own_paths(request.plan), roots)

        runtimes = []
        for executable, output in (await self._describe(request, image)).items():
            version = parse_printed_version(output)
            if language == "python" and version and executable.startswith("/"):
                runtimes.append(replace(installed_runtime(language, version, executable), is_on_path=True))
        return runtimes

    async def check(self, request: ProvisionRequest, image: Image, runtime: Runtime) -> None:
        """Raise ImageUnavailableError unless a runtime that was added to the image runs there, and is that version."""
        key = ("trial", image.base_id, runtime.name, str(runtime.version))
        if self._notes.read(*key) is not None:
            return
        lines = await self._ask(request, image, (f"{runtime.directory}/bin/{_PROGRAMS[runtime.language]}", "--version"))
        if runtime.version not in map(parse_printed_version, lines):
            fixes = [SetOption(BoxKey(runtime.language), purpose="To try another version")]
            if not self._host:
                fixes.append(SetOption(BoxKey.IMAGE, purpose="To use a newer image, or one that has that version"))
            raise ImageUnavailableError(
                f"{runtime} does not run in the sandbox ({image.name}).",
                "The log has what it printed. The system's C library may be too old for it.",
                fixes=fixes,
                log="\n".join(lines),
            )
        self._notes.write([], *key)

    async def run(
        self, name: str | None, image: Image, argv: Sequence[str], files: ArtifactId, result: ArtifactId | None = None
    ) -> list[str]:
        """Run a command with no network and `files` as its HOME, and return the last lines of its output.

        `name` is the image's name in a plan. With `result`, that artifact has the files afterwards.
        """
        install = self._config().install
        limits = Limits(install.cpus, install.memory_mb, install.pids_limit)
        plan = SessionPlan(name, network=False, limits=limits, private=True, is_install=True)
        session_files = SessionFiles(trees=image.trees, workspaces=(Workspace(SCRATCH, files),))
        launch = Launch(tuple(argv), {**image.env, "PATH": image.path}, SCRATCH, home=SCRATCH)
        lines: deque[str] = deque(maxlen=_KEPT_LINES)

        session = await self._backend.open(plan, image, session_files, None)
        try:
            await session.place(session_files.trees)
            await session.run(launch, lines.append)
            if result:
                await session.export(SCRATCH, result)
        finally:
            await run_uncancelled(session.aclose())
        return list(lines)

    async def close(self) -> None:
        """Cancel the sandboxes that are running."""
        await self._jobs.close()

    async def _describe(self, request: ProvisionRequest, image: Image) -> dict[str, str]:
        known = self._notes.read("image", image.id)
        lines = known or await self._ask(request, image, ("sh", "-c", _DESCRIBE_IMAGE))
        facts = dict(line.split("=", 1) for line in lines if "=" in line)
        if "libc" not in facts:
            raise ImageUnavailableError(
                f"Could not ask the image {image.name} for its versions of Python and Node.",
                "Check that it has `sh` and the usual utilities.",
                log="\n".join(lines),
            )
        if not known:
            self._notes.write(lines, "image", image.id)
        return facts

    async def _ask(self, request: ProvisionRequest, image: Image, argv: tuple[str, ...]) -> list[str]:
        """Run a command once for all who ask at the same time."""
        work = partial(self._run_in_an_empty_home, request.plan.session.image, image, argv)
        seconds = request.deadline.seconds_left()
        return await self._jobs.join((image.id, argv), work, request.progress.report_job_line, seconds)

    async def _run_in_an_empty_home(
        self, name: str | None, image: Image, argv: Sequence[str], report: Report
    ) -> list[str]:
        artifacts = self._backend.storage.artifacts
        home = ArtifactId.new_temporary()
        try:
            await artifacts.put(home, InlineFiles())
            return await self.run(name, image, argv, home)
        finally:
            await run_uncancelled(artifacts.delete(home))


def _servers_own_paths(plan: Plan) -> list[str]:
    """Return the paths on the host whose files a server or its author decides. The daemon's PATH may lead into one."""
    paths = [mount.source.resolved for mount in plan.session.mounts if mount.writable]
    return [*paths, plan.project.source.resolved] if plan.project else paths
