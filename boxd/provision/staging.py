"""Keeps a copy of each project in the backend's storage, so that a server can neither change it nor see it change."""

import asyncio
import hashlib
import os
import posixpath
from collections.abc import Mapping, Sequence

from boxd import clock
from boxd.backends import ArtifactId, ArtifactKind, Artifacts, Layer
from boxd.backends.inline_files import InlineFiles
from boxd.policy.paths import HostPath, is_within
from boxd.policy.plan import Mount, Project
from boxd.provision.project_files import ProjectFiles


class Stage:
    """The copy of one project."""

    def __init__(self, artifacts: Artifacts, name: str) -> None:
        self.size_bytes = 0
        self.used_at = 0.0
        self._artifacts = artifacts
        self._copy = ArtifactId(ArtifactKind.STAGE, name)
        # Each of these holds links to mounts, and is laid over the copy for the servers that have those mounts.
        self._link_layers: set[ArtifactId] = set()
        self._changing = asyncio.Lock()

    async def refresh(self, project: Project, mounts: Sequence[Mount], max_mb: int) -> tuple[Layer, ...]:
        """Bring the copy up to date, and return the layers that show the project to a server with these mounts."""
        # The servers of one bundle share its copy, so each gets all of it.
        choose_files = ProjectFiles.whole if project.bundle else ProjectFiles.for_a_server
        source = choose_files(project.source, max_mb)
        links = _links_to_mounts(project, mounts)
        async with self._changing:
            try:
                await self._artifacts.put(self._copy, source)
            finally:
                self.size_bytes = source.total_bytes
                self.used_at = clock.now()
            if links:
                return Layer(await self._link_layer(links)), Layer(self._copy)
            return (Layer(self._copy),)

    async def empty(self) -> None:
        """Delete the copy. The next `refresh` makes it anew."""
        async with self._changing:
            self.size_bytes = 0
            await self._artifacts.delete(self._copy)
            while self._link_layers:
                await self._artifacts.delete(self._link_layers.pop())

    async def _link_layer(self, links: Mapping[str, str]) -> ArtifactId:
        artifact = ArtifactId(ArtifactKind.STAGE, f"{self._copy.name}-links-{_short_digest(ascii(links))}")
        if artifact not in self._link_layers or not await self._artifacts.exists(artifact):
            await self._artifacts.put(artifact, InlineFiles(links=links))
            self._link_layers.add(artifact)
        return artifact


class Stages:
    """The copies of all the projects that have been staged since the daemon started."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._by_path: dict[str, Stage] = {}

    def for_project(self, project: HostPath) -> Stage:
        """Return a project's stage, which is empty until it is refreshed."""
        if project.resolved not in self._by_path:
            self._by_path[project.resolved] = Stage(self._artifacts, _short_digest(project.resolved))
        return self._by_path[project.resolved]

    def all(self) -> list[Stage]:
        """Return every stage, the empty ones too."""
        return list(self._by_path.values())


def _links_to_mounts(project: Project, mounts: Sequence[Mount]) -> dict[str, str]:
    """Return the paths at which a staged project should lead to a live mount instead, with those mounts' targets."""
    top = project.source.resolved
    links: dict[str, str] = {}
    for mount in sorted(mounts, key=lambda mount: mount.source.resolved):
        path = posixpath.relpath(mount.source.resolved, top)
        is_inside = is_within(mount.source.resolved, top) and path != "." and mount.target == mount.source.written
        # Behind a link, a script would not find the dependencies above it.
        has_the_script = is_within(project.script or "", path)
        is_behind_a_link = any(is_within(path, outer) for outer in links)
        if is_inside and not has_the_script and not is_behind_a_link:
            links[path] = mount.target
    return links


def _short_digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
