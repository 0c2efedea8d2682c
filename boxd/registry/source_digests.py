"""Tells when the operator has edited a server's source, across restarts of the daemon too."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass

from boxd.errors import BoxdError
from boxd.policy.paths import within
from boxd.policy.plan import Plan
from boxd.provision.staging import LEFT_OUT, MAX_ENTRIES
from boxd.registry.servers import Servers
from boxd.tasks import in_thread

# A project that takes longer than this to look through is left alone for that many times as long afterwards.
_SLOW_LOOK_SEC = 0.01
_REST_FACTOR = 20


@dataclass(frozen=True)
class ProjectSource:
    """The files of a project that its server cannot write."""

    directory: str
    # The places in it that the server can write, relative to it.
    writable: frozenset[str]

    @classmethod
    def of(cls, plan: Plan) -> "ProjectSource | None":
        """None if there is no project, or the server can write all of it."""
        if plan.project is None or plan.project.live:
            return None
        project = plan.project.source
        mounts = [mount.source.resolved for mount in plan.session.mounts if mount.writable]
        if any(within(project.resolved, mount) or within(project.written, mount) for mount in mounts):
            return None
        inside = (os.path.relpath(mount, project.resolved) for mount in mounts if within(mount, project.resolved))
        return cls(project.resolved, frozenset(inside))

    def digest(self) -> str | None:
        """Of the files' names, sizes and times. None if they cannot be read. This blocks."""
        digest = hashlib.sha256()
        folders = [""]
        count = 0
        try:
            while folders:
                folder = folders.pop()
                entries = self._entries(folder)
                count += len(entries)
                if count > MAX_ENTRIES:
                    return None
                for entry in entries:
                    path = os.path.join(folder, entry.name)
                    if entry.name in LEFT_OUT or path in self.writable:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(path)
                        continue
                    found = entry.stat(follow_symlinks=False)
                    digest.update(os.fsencode(f"{path}\0{found.st_size}\0{found.st_mtime_ns}\0"))
        except OSError:
            return None
        return digest.hexdigest()

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with os.scandir(os.path.join(self.directory, folder)) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        is_a_virtual_environment = folder and any(entry.name == "pyvenv.cfg" for entry in entries)
        return [] if is_a_virtual_environment else entries


@dataclass
class _Watched:
    source: ProjectSource | None
    digest: str | None = None
    next_look: float = 0

    def look(self) -> None:
        assert self.source
        began = time.thread_time()
        self.digest = self.source.digest()
        took = time.thread_time() - began
        self.next_look = time.monotonic() + _REST_FACTOR * took if took > _SLOW_LOOK_SEC else 0


class SourceDigests:
    """The digests of the saved servers' sources, for whoever must ask often."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._watched: dict[str, _Watched] = {}

    def forget(self, server: str) -> None:
        """Its spec may name another project."""
        self._watched.pop(server, None)

    async def for_a_start(self, server: str, plan: Plan) -> str | None:
        """The digest of what a process with that plan is about to be started from."""
        watched = _Watched(ProjectSource.of(plan))
        self._watched[server] = watched
        if watched.source:
            await in_thread(watched.look)
        return watched.digest

    async def digests(self, servers: Iterable[str]) -> dict[str, str]:
        """Servers that have no source which only the operator can write are left out."""
        watched = {server: self._watched.get(server) or await self._watch(server) for server in servers}
        due = [each for each in watched.values() if each.source and each.next_look <= time.monotonic()]
        if due:
            await in_thread(_look_at, due)
        return {server: each.digest for server, each in watched.items() if each.digest}

    async def _watch(self, server: str) -> _Watched:
        watched = _Watched(None)
        # A start of the server reports why the policy refuses it, and one that succeeds replaces this entry.
        with contextlib.suppress(BoxdError):
            spec = self._servers.get(server)
            plan = await self._servers.plan(server, spec, advise=False)
            if spec is not self._servers.get(server):
                return watched
            watched.source = ProjectSource.of(plan) if isinstance(plan, Plan) else None
        return self._watched.setdefault(server, watched)


def _look_at(watched: list[_Watched]) -> None:
    for each in watched:
        each.look()
