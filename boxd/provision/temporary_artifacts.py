"""Keeps track of the artifacts that one install or build needs only while it runs."""

import contextlib
from typing import Self

from boxd.backends import ArtifactId, Artifacts, FileSource


class TemporaryArtifacts:
    """A context manager that hands out artifacts, and deletes all of them when its block ends."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._cleanup.aclose()

    def new_id(self) -> ArtifactId:
        """Return the id for an artifact that the caller is about to make."""
        artifact = ArtifactId.new_temporary()
        self._cleanup.push_async_callback(self._artifacts.delete, artifact)
        return artifact

    async def put(self, source: FileSource) -> ArtifactId:
        """Store the files of `source` as a new artifact."""
        artifact = self.new_id()
        await self._artifacts.put(artifact, source)
        return artifact
