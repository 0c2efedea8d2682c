"""Shells: series of commands that run to their end, and find the files that the earlier ones left."""

import asyncio
import contextlib
import os
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxd.backends import Tree
from boxd.backends.local import files
from boxd.errors import BoxdError, CapacityError, InvalidSpecError, StoppedError
from boxd.langbot.services import LangBotServices
from boxd.model.config import MEGABYTE
from boxd.model.raw import escape
from boxd.provision.install.context import SCRATCH
from boxd.provision.install.settings import install_settings
from boxd.provision.staging import Copy
from boxd.supervisor.lease import Lease
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.request import Purpose, StartRequest
from boxd.tasks import Tasks, in_thread, run_uncancelled

MAX_OUTPUT_BYTES = MEGABYTE
# What a command leaves running may keep its stdout open.
_LAST_OUTPUT_SEC = 0.5
_DISCARD_PAUSE_SEC = 0.02
_NAMES_AN_INDEX = re.compile(r"(?i)^(uv|pip|npm_config)_.*(index|registry)")
_CLOSED = "Its session was closed.", "Run the command again."


@dataclass(frozen=True)
class Outcome:
    # None if its time ran out.
    status: int | None
    stdout: str
    stderr: str
    seconds: float
    ending: BoxdError


class _Output:
    def __init__(self) -> None:
        self._kept = bytearray()
        self._left_out = 0
        self.is_finished = False

    def add(self, chunk: bytes) -> None:
        room = 0 if self.is_finished else MAX_OUTPUT_BYTES - len(self._kept)
        self._kept += chunk[:room]
        self._left_out += max(len(chunk) - room, 0)

    def finish(self) -> str:
        text, self._kept, self.is_finished = self._kept.decode(errors="replace"), bytearray(), True
        return text + f"\n[{self._left_out} more bytes are left out]" * bool(self._left_out)


class Shells:
    def __init__(self, services: LangBotServices, directory: Path) -> None:
        self._services = services
        self._directory = directory
        files.remove(directory)

    def open(self, label: str, copies_at: str) -> "Shell":
        """`copies_at` is where its commands see what `copy_in` is given. The caller closes it."""
        return Shell(self._services, self._directory / secrets.token_hex(6), label, copies_at)


class Shell:
    """Where the backend has no shared sessions, its commands have only their mounts and the copies in common."""

    def __init__(self, services: LangBotServices, directory: Path, label: str, copies_at: str) -> None:
        self.running: set[ServerProcess] = set()
        self._services = services
        self._directory = directory
        self._label = label
        self._key = f"{label}/{directory.name}"
        self._readers = Tasks()
        self._copies_at = copies_at
        self._copied: dict[str, int] = {}
        self._is_closed = False
        self._writing = asyncio.Lock()

    async def copy_in(self, name: str, path: str, field: str) -> None:
        """Show the commands a host directory that never changes. Unlike a mount, it can join a session that runs."""
        source = await in_thread(lambda: self._services.servers.paths().check(path, field))
        if not source.is_directory:
            raise InvalidSpecError(f"{field}: {path} is a file.", "Name the directory that holds it.")
        async with self._writing:
            self._check_open()
            if name in self._copied:
                return
            limit, unfinished = self._services.config().limits.max_project_mb, self._directory / "unfinished"
            copy = Copy(source, limit, whole=True)
            await in_thread(self._lay_out)
            await in_thread(files.remove, unfinished)
            unfinished.mkdir()
            await copy.into(unfinished, {})
            if copy.bytes + sum(self._copied.values()) > limit * MEGABYTE:
                raise CapacityError(
                    f"{field}: with {path}, the session's copies pass limits.max_project_mb ({limit} MB).",
                    "Use a new session, or raise that limit in boxd.toml.",
                )
            unfinished.rename(self._directory / "copies" / name)
            self._copied[name] = copy.bytes

    async def equip(self, spec: dict[str, Any]) -> tuple[dict[str, Any], Tree]:
        """The spec with the host's CA bundle, indexes and proxies, without their logins; and the tree that it needs."""
        async with self._writing:
            self._check_open()
            env = await in_thread(self._lay_out, is_direct=spec["box"].get("network") == "on")
        if any(map(_NAMES_AN_INDEX.search, spec["env"])):  # Under another name, one of the host's might win.
            env = {name: value for name, value in env.items() if not _NAMES_AN_INDEX.search(name)}
        return spec | {"env": env | spec["env"]}, Tree(SCRATCH, (self._directory / "settings",))

    async def run(self, spec: dict[str, Any], stdin: bytes, seconds: float, *, apart: str | None = None) -> Outcome:
        """`seconds` count from its start. With `apart` it gets a session of its own, and a log of that name."""
        services, (spec, settings) = self._services, await self.equip(spec)
        inline = (await services.servers.define_inline(spec, apart or self._label)).server
        trees = settings, Tree(self._copies_at, (self._directory / "copies",), len(self._copied))
        shell = self._key if services.backend.abilities.shared_sessions and not apart else None
        self._check_open()
        lease = services.supervisor.start(
            StartRequest(services.servers.require_enabled(inline), Purpose.COMMAND, trees, shell)
        )
        process = lease.process
        self.running.add(process)
        stdout, stderr = _Output(), _Output()
        reading = self._readers.spawn(_read(lease, stdout, stderr))
        self._readers.spawn_cleanup(_release_after(reading, lease))
        try:
            took, is_late = await _see_through(lease, stdin, seconds)
            await asyncio.wait([reading], timeout=_LAST_OUTPUT_SEC)
            texts = stdout.finish(), stderr.finish()
            for source, text in zip(("stdout", "stderr"), texts, strict=True) if apart else ():
                process.progress.record_output(source, text.splitlines())
            if not is_late and (process.exit_status is None or process.stop_reason):
                raise process.outcome
            return Outcome(None if is_late else process.exit_status, *texts, took, process.outcome)
        finally:
            process.stop(StoppedError(*_CLOSED))
            try:
                await run_uncancelled(process.ended())
            finally:
                self.running.remove(process)
                lease.drained.set()

    async def close(self) -> None:
        self._is_closed = True
        for process in (running := list(self.running)):
            process.stop(StoppedError(*_CLOSED))
        for process in running:
            await process.ended()
        await self._services.sessions.close_idle(lambda slot: slot.plan.kept_for == self._key)
        await self._readers.close()
        async with self._writing:
            await in_thread(files.remove, self._directory)

    def _check_open(self) -> None:
        if self._is_closed:
            raise StoppedError(*_CLOSED)

    def _lay_out(self, *, is_direct: bool = False) -> dict[str, str]:
        """Gives the commands' variables. Unless they connect directly, those name no proxy."""
        settings = install_settings(self._services.config().install, os.environ)
        (self._directory / "copies").mkdir(parents=True, exist_ok=True)
        (self._directory / "settings").mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError), (self._directory / "settings/ca.pem").open("x") as bundle:
            bundle.write(settings.files.get("ca.pem", ""))
        if not is_direct:
            settings.drop_proxies()
        return {name: escape(value) for name, value in settings.without_logins().items()}


async def _read(lease: Lease, stdout: _Output, stderr: _Output) -> None:
    """What a command leaves running may go on writing, and would die of a pipe that nobody holds."""

    async def read(read_chunk: Callable[[], Awaitable[bytes]], output: _Output) -> None:
        while chunk := await read_chunk():
            output.add(chunk)
            if output.is_finished:
                await asyncio.sleep(_DISCARD_PAUSE_SEC)

    if await lease.process.started():
        await asyncio.gather(read(lease.read_stdout, stdout), read(lease.read_stderr, stderr))


async def _release_after(reading: asyncio.Task[None], lease: Lease) -> None:
    """Releasing closes the command's streams, so it waits until nothing writes to them or reads them any more."""
    await asyncio.wait([reading])
    await lease.process.ended()
    lease.release()


async def _see_through(lease: Lease, stdin: bytes, seconds: float) -> tuple[float, bool]:
    """Gives how long it ran, and whether its time ran out."""
    process = lease.process
    if not await process.started():
        raise await process.ended()
    late = StoppedError(f"The command had not ended after {seconds:g} s.", "Give it more time.")
    began, clock = time.monotonic(), asyncio.get_running_loop().call_later(seconds, process.stop, late)
    try:
        await lease.write(stdin, None)
        lease.close_stdin()
        await process.ended()
        return time.monotonic() - began, process.stop_reason is late
    finally:
        clock.cancel()
