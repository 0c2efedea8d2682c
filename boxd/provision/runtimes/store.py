"""Keeps the runtimes that were downloaded, in the backend's storage, and downloads each once for all who need it."""

import asyncio
import contextlib
import errno
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from packaging.version import Version

from boxd.backends import ArtifactId, ArtifactKind, Artifacts, Image, Layer, Report
from boxd.backends.inline_files import InlineFiles
from boxd.commandline.command import Ecosystem
from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import DiskFullError, ImageUnavailableError
from boxd.model.config import Config
from boxd.policy.plan import Plan
from boxd.provision.environments import RUNTIME_PREFIX
from boxd.provision.install.context import SCRATCH
from boxd.provision.install.settings import install_settings
from boxd.provision.jobs import Jobs
from boxd.provision.request import ProvisionRequest
from boxd.provision.runtimes.archives import UnpackedFiles
from boxd.provision.runtimes.downloads import Downloader, OutOfReachError
from boxd.provision.runtimes.inventory import Inventories
from boxd.provision.runtimes.mirrors import read_mirrors
from boxd.provision.runtimes.needs import RuntimeNeeds
from boxd.provision.runtimes.node_builds import NodeBuilds
from boxd.provision.runtimes.python_builds import PythonBuilds
from boxd.provision.runtimes.runtime import Inventory, Platform, Runtime, preference
from boxd.tasks import in_thread, run_uncancelled

# The directory of an artifact that has the runtime.
_FILES = "files"
_VERSION_IN_NAME = re.compile(r"[a-z]+-(\d+)-(\d+)-(\d+)-")
# Servers have no use for these parts of Python's library, which are half of the time that compiling it takes.
_NOT_COMPILED = "/(tests?|idlelib|tkinter|turtledemo|lib2to3|pydoc_data|site-packages)/"


class MakersOutOfReachError(ImageUnavailableError):
    """No mirror is set, and the makers' own host cannot or may not be reached."""


class RuntimeStore:
    """The downloaded runtimes. A download goes on when its client leaves, so that a later start finds it done."""

    def __init__(self, artifacts: Artifacts, inventories: Inventories, config: Callable[[], Config]) -> None:
        self._artifacts = artifacts
        self._inventories = inventories
        self._config = config
        self._jobs = Jobs[Runtime]()
        # Two ranges may lead to the same version, so the downloads of one language take turns.
        self._downloading = defaultdict[Ecosystem, asyncio.Lock](asyncio.Lock)
        self._being_removed: set[str] = set()
        self._has_links: set[str] = set()

    @property
    def is_busy(self) -> bool:
        """Whether a download is running."""
        return self._jobs.is_busy

    async def names(self) -> set[str]:
        """Return the names of all the downloaded runtimes."""
        names = {artifact.name for artifact in await self._artifacts.environments()}
        runtimes = {name.removeprefix(RUNTIME_PREFIX) for name in names if name.startswith(RUNTIME_PREFIX)}
        return runtimes - self._being_removed

    async def find(self, language: Ecosystem, platform: Platform) -> list[Runtime]:
        """Return the downloaded versions of a runtime that are built for a platform."""
        runtimes = []
        for name in await self.names():
            numbers = _VERSION_IN_NAME.match(name)
            runtime = _downloaded(language, Version(".".join(numbers.groups())), platform) if numbers else None
            # One whose files someone has deleted is downloaded again.
            if runtime and runtime.name == name and await self._artifacts.metadata(_artifact(name)) is not None:
                runtimes.append(runtime)
        return runtimes

    async def files_of(self, runtime: Runtime) -> Layer:
        """Return the directory that has a runtime's `bin`. For an installed one, that holds only links to it."""
        if runtime.executable is None:
            return Layer(_artifact(runtime.name), _FILES)

        links = ArtifactId(ArtifactKind.TEMPORARY, runtime.name)
        if runtime.name not in self._has_links or not await self._artifacts.exists(links):
            files = InlineFiles(links={f"bin/{name}": target for name, target in runtime.links.items()})
            await run_uncancelled(self._artifacts.put(links, files))
            self._has_links.add(runtime.name)
        return Layer(links)

    async def has_a_mirror(self, language: Ecosystem) -> bool:
        """Tell whether the settings name a mirror that stands in for the makers of a runtime."""
        mirrors = await in_thread(read_mirrors, self._config().install, os.environ)
        return mirrors.has_one_for(language)

    async def download(
        self, request: ProvisionRequest, image: Image, inventory: Inventory, needs: RuntimeNeeds
    ) -> Runtime:
        """Get the best version that meets the needs from its makers. This raises ImageUnavailableError."""
        plan = request.plan
        network = (plan.install_network, plan.install_hosts, plan.install_indexes)
        key = (str(needs), inventory.platform, network)
        work = partial(self._download, plan, image, inventory, needs)
        try:
            return await self._jobs.join(key, work, request.progress.report_job_line, request.deadline.seconds_left())
        except ImageUnavailableError as error:
            # All who waited for the job have the same error, so each gets a copy.
            message = f"The sandbox ({image.name}) lacks the {needs.language.title()} that is needed: {needs}."
            raise type(error)(f"{message} {error.message}", error.advice, fixes=error.fixes, log=error.log) from None

    async def size_bytes(self, name: str) -> int:
        """Measure a runtime, which may be slow."""
        return await self._artifacts.size(_artifact(name))

    async def remove(self, name: str) -> None:
        """Remove a runtime. From the moment of this call, `find` does not give it."""
        self._being_removed.add(name)
        try:
            await self._artifacts.delete(_artifact(name))
        finally:
            self._being_removed.discard(name)

    async def close(self) -> None:
        """Cancel the downloads that are running."""
        await self._jobs.close()

    async def _download(
        self, plan: Plan, image: Image, inventory: Inventory, needs: RuntimeNeeds, report: Report
    ) -> Runtime:
        async with self._downloading[needs.language]:
            for runtime in await self.find(needs.language, inventory.platform):
                if needs.are_met_by(runtime.version):
                    return runtime

            folder = tempfile.TemporaryDirectory(prefix="boxd-runtime-")
            builds = await in_thread(self._builds, plan, needs.language, inventory.platform, Path(folder.name))
            try:
                runtime = _choose(await builds.versions(), needs, inventory)
                report(f"Downloading {runtime}, since {needs}. This is done once")
                await self._publish(plan, image, runtime, await builds.unpack(runtime))
                return runtime
            except OutOfReachError as error:
                if await self.has_a_mirror(needs.language):
                    raise
                raise MakersOutOfReachError(error.message, error.advice, fixes=error.fixes) from None
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise DiskFullError("install") from None
                raise ImageUnavailableError(f"Getting it failed: {error}.", "Try again.") from None
            finally:
                await in_thread(folder.cleanup)

    def _builds(self, plan: Plan, language: Ecosystem, platform: Platform, folder: Path) -> PythonBuilds | NodeBuilds:
        """Return the makers' builds, as the settings of the operator and the host lead to them. This blocks."""
        config = self._config().install
        mirrors = read_mirrors(config, os.environ)
        downloader = Downloader(plan, install_settings(config, os.environ), f"{language}_mirror")
        builds_class = PythonBuilds if language == "python" else NodeBuilds
        return builds_class(mirrors, downloader, platform, folder)

    async def _publish(self, plan: Plan, image: Image, runtime: Runtime, unpacked: Path) -> None:
        draft = ArtifactId.new_temporary()
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self._artifacts.delete, draft)
            await self._artifacts.put(draft, UnpackedFiles(unpacked, _FILES))

            # Python cannot write its bytecode later, and would compile its library at each start. All servers share
            # the result, so an image that a spec has chosen must not touch it.
            if runtime.language == "python" and plan.session.image in (None, self._config().image):
                compiled = ArtifactId.new_temporary()
                cleanup.push_async_callback(self._artifacts.delete, compiled)
                await self._inventories.run(plan.session.image, image, _compile_command(), draft, compiled)
                draft = compiled
            await self._artifacts.publish(draft, _artifact(runtime.name), {})


def _choose(versions: list[Version], needs: RuntimeNeeds, inventory: Inventory) -> Runtime:
    language = needs.language
    fitting = [version for version in versions if needs.are_met_by(version)]
    if not fitting:
        fixes = [SetOption(BoxKey(language), purpose="To ask for another version")]
        if inventory.platform.libc == "musl":
            fixes.append(SetOption(BoxKey.IMAGE, purpose="To use an image that has it, or one with glibc"))
        newest = f" The newest is {max(versions)}." if versions else ""
        raise ImageUnavailableError(f"No such version is released for {inventory.platform}.{newest}", fixes=fixes)

    best = min(fitting, key=lambda version: preference(language, version, inventory.usual.get(language)))
    return _downloaded(language, best, inventory.platform)


def _downloaded(language: Ecosystem, version: Version, platform: Platform) -> Runtime:
    name = re.sub("[._]", "-", f"{language}-{version}-{platform.machine}-{platform.libc}")
    runtime = Runtime(language, version, name)
    return replace(runtime, headers=runtime.directory) if language == "node" else runtime


def _compile_command() -> list[str]:
    python = f"{SCRATCH}/{_FILES}/bin/python3"
    options = ["-qq", "-f", "--invalidation-mode=unchecked-hash", "-x", _NOT_COMPILED]
    return [python, "-I", "-B", "-m", "compileall", *options, f"{SCRATCH}/{_FILES}/lib"]


def _artifact(name: str) -> ArtifactId:
    return ArtifactId(ArtifactKind.ENVIRONMENT, f"{RUNTIME_PREFIX}{name}")
