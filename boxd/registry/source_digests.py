"""Tells when the operator has edited a server's source, across restarts of the daemon too.

A server's source is its project, less all that the server itself can write. An edit of it is the operator's doing, so
the catalog lists the server again, and the pins accept its tools without approval.
"""

import asyncio
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from boxd.errors import BoxdError
from boxd.files import MAX_ENTRIES
from boxd.policy.paths import is_within
from boxd.policy.plan import Plan
from boxd.provision.project_files import LEFT_OUT
from boxd.registry.servers import Servers
from boxd.tasks import in_thread

# If a digest takes more CPU time than this, it is not computed again for `_REST_FACTOR` times as long as it took.
_SLOW_DIGEST_SEC = 0.01
_REST_FACTOR = 20


class _TooManyFilesError(Exception):
    """A project has more files than boxd would copy."""


@dataclass(frozen=True)
class ProjectSource:
    """The files of a project that its server cannot write."""

    directory: str
    # The places in it that the server can write, relative to it.
    writable: frozenset[str]

    @classmethod
    def from_plan(cls, plan: Plan) -> "ProjectSource | None":
        """The source of a plan's project. None if there is no project, or the server can write all of it.

        A bundle has none either, since its files change only with the spec.
        """
        if plan.project is None or plan.project.live or plan.project.bundle:
            return None

        project = plan.project.source
        writable = set()
        for mount in plan.session.mounts:
            if not mount.writable:
                continue
            mounted = mount.source.resolved
            if is_within(project.resolved, mounted) or is_within(project.written, mounted):
                return None
            if is_within(mounted, project.resolved):
                writable.add(os.path.relpath(mounted, project.resolved))
        return cls(project.resolved, frozenset(writable))

    def digest(self) -> str | None:
        """Compute a digest of the files' names, sizes and times, or None if they cannot be read. This blocks."""
        digest = hashlib.sha256()
        try:
            for path, stat in self._walk():
                digest.update(os.fsencode(f"{path}\0{stat.st_size}\0{stat.st_mtime_ns}\0"))
        except (OSError, _TooManyFilesError):
            return None
        return digest.hexdigest()

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each file's relative path and status. Digests are stored, so the order must never change."""
        folders = [""]
        entry_count = 0
        while folders:
            folder = folders.pop()
            entries = self._entries_in(folder)
            entry_count += len(entries)
            if entry_count > MAX_ENTRIES:
                raise _TooManyFilesError

            for entry in entries:
                path = os.path.join(folder, entry.name)
                if entry.name in LEFT_OUT or path in self.writable:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(path)
                else:
                    yield path, entry.stat(follow_symlinks=False)

    def _entries_in(self, folder: str) -> list[os.DirEntry[str]]:
        """A folder's entries, by name. A virtual environment inside the project counts as empty."""
        with os.scandir(os.path.join(self.directory, folder)) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        if folder and any(entry.name == "pyvenv.cfg" for entry in entries):
            return []
        return entries


@dataclass
class _CachedDigest:
    """The last digest of one server's source."""

    # None if the server has none.
    source: ProjectSource | None
    digest: str | None = None
    # Until then, by `time.monotonic`, it is not computed again.
    rests_until: float = 0

    @property
    def is_due(self) -> bool:
        return self.source is not None and self.rests_until <= time.monotonic()

    def refresh(self) -> None:
        """Compute the digest again. This blocks."""
        assert self.source
        began = time.thread_time()
        self.digest = self.source.digest()
        cpu_sec = time.thread_time() - began

        if cpu_sec > _SLOW_DIGEST_SEC:
            self.rests_until = time.monotonic() + _REST_FACTOR * cpu_sec
        else:
            self.rests_until = 0


class SourceDigests:
    """The digests of the saved servers' sources. It may be asked often, since a large project is read only so often."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._cache: dict[str, _CachedDigest] = {}
        # Held while a server is planned, so that those who ask together plan it once.
        self._planning: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def forget(self, server: str) -> None:
        """Forget where a server's source is, since its spec may now name another project."""
        self._cache.pop(server, None)
        self._planning.pop(server, None)

    async def digest_for_start(self, server: str, plan: Plan) -> str | None:
        """Compute the digest of what a process with that plan is about to be started from. It is never a cached one."""
        cached = _CachedDigest(ProjectSource.from_plan(plan))
        self._cache[server] = cached
        if cached.source:
            await in_thread(cached.refresh)
        return cached.digest

    async def digests(self, servers: Iterable[str]) -> dict[str, str]:
        """The digest of each server's source. A server that has no source, or an unreadable one, is left out."""
        by_server = {}
        for server in servers:
            cached = self._cache.get(server)
            if cached is None:
                async with self._planning[server]:
                    cached = self._cache.get(server) or await self._find_source(server)
            by_server[server] = cached

        due = [cached for cached in by_server.values() if cached.is_due]
        if due:
            await in_thread(_refresh_all, due)
        return {server: cached.digest for server, cached in by_server.items() if cached.digest}

    async def _find_source(self, server: str) -> _CachedDigest:
        """Plan a server to learn where its source is, and remember that."""
        try:
            spec = self._servers.get(server)
            plan = await self._servers.plan(server, spec, advise=False)
            if spec is not self._servers.get(server):
                # It was edited meanwhile, so nothing is remembered of this plan.
                return _CachedDigest(None)
        except BoxdError:
            # A start of the server reports why the policy refuses it, and one that succeeds replaces this entry.
            source = None
        else:
            source = ProjectSource.from_plan(plan) if isinstance(plan, Plan) else None
        return self._cache.setdefault(server, _CachedDigest(source))


def _refresh_all(digests: list[_CachedDigest]) -> None:
    for cached in digests:
        cached.refresh()
