"""Artifacts as directories in the daemon's state.

    environments/NAME   an environment, with its metadata in layout.json
    stages/NAME         the copy of a project
    work/NAME           a temporary artifact

The last two are cleared when the daemon starts.
"""

import asyncio
import contextlib
import itertools
import json
import os
import posixpath
import shutil
import weakref
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from boxd.backends import ArtifactId, ArtifactKind, DirectoryEntry, FileSource, Tree
from boxd.backends.local import files
from boxd.backends.local.directory_update import DirectoryUpdate, Index
from boxd.backends.local.tree_cache import LocalTree, TreeCache
from boxd.model.config import MEGABYTE
from boxd.tasks import in_thread

_METADATA = "layout.json"
# This file is in an environment that may not be all on the disk yet. It holds the id of the boot that wrote it.
_UNFLUSHED = "unflushed"
# An installer deletes what it had half written before it reports, so a full disk has some room again by then.
_NEARLY_FULL_BYTES = 256 * MEGABYTE
_BLOCK_BYTES = 512


class LocalArtifacts:
    """The `Artifacts` of a backend on the daemon's machine. The methods from `place` on are for its sessions."""

    def __init__(self, state: Path) -> None:
        self._environments = state / "environments"
        self._work = state / "work"
        self._roots = {
            ArtifactKind.ENVIRONMENT: self._environments,
            ArtifactKind.STAGE: state / "stages",
            ArtifactKind.TEMPORARY: self._work,
        }
        # What each artifact holds, as long as nothing but `put` has changed it.
        self._indexes: dict[ArtifactId, Index] = {}
        # An artifact gets a new number at each change, so that a session can tell whether its copy is current.
        self._versions: dict[ArtifactId, int] = {}
        self._version_numbers = itertools.count(1)
        self._locks = weakref.WeakValueDictionary[ArtifactId, asyncio.Lock]()
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes()

        self._environments.mkdir(exist_ok=True)
        files.make_empty_directory(self._roots[ArtifactKind.STAGE])
        self._work.mkdir(exist_ok=True)
        self._discard_damaged_environments()

    def discard_leftovers(self) -> None:
        """Delete all temporary artifacts. This blocks."""
        files.make_empty_directory(self._work)

    async def put(self, artifact: ArtifactId, source: FileSource) -> None:
        async with self._locked([artifact]):
            update = DirectoryUpdate(self.directory_of(artifact), self._indexes.setdefault(artifact, {}))
            try:
                await update.run(source)
            finally:
                if update.has_changed:
                    self._versions[artifact] = next(self._version_numbers)

    async def move(self, source: ArtifactId, destination: ArtifactId, paths: Mapping[str, str]) -> None:
        async with self._locked([source, destination]):
            self._note_change(source)
            self._note_change(destination)
            await in_thread(_move_all, self.directory_of(source), self.directory_of(destination), paths)

    async def publish(self, draft: ArtifactId, environment: ArtifactId, metadata: Mapping[str, Any]) -> None:
        async with self._locked([draft]):
            directory = self.directory_of(draft)
            added_files = {_METADATA: json.dumps(metadata).encode(), _UNFLUSHED: self._boot_id}
            for name, content in added_files.items():
                with (directory / name).open("xb") as file:
                    file.write(content)
            destination = self.directory_of(environment)
            if destination.exists() and await self.metadata(environment) is None:
                # Someone has deleted files of an earlier one of this name.
                await in_thread(files.remove, destination)
            directory.rename(destination)
            self._forget(draft)

    async def flush(self) -> None:
        await in_thread(self._flush)

    async def metadata(self, environment: ArtifactId) -> dict[str, Any] | None:
        # Every start asks, and reading so small a file takes less time than handing it to a thread.
        try:
            return dict(json.loads((self.directory_of(environment) / _METADATA).read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    async def environments(self) -> set[ArtifactId]:
        try:
            return {ArtifactId(ArtifactKind.ENVIRONMENT, name) for name in os.listdir(self._environments)}
        except FileNotFoundError:
            return set()

    async def exists(self, artifact: ArtifactId) -> bool:
        return self.directory_of(artifact).exists()

    async def list_directories(self, artifact: ArtifactId, paths: Collection[str]) -> list[DirectoryEntry]:
        return await in_thread(_list_directories, self.directory_of(artifact), paths)

    async def read_file(self, artifact: ArtifactId, path: str, max_bytes: int) -> bytes | None:
        return await in_thread(_read_file, self.directory_of(artifact), path, max_bytes)

    async def size(self, artifact: ArtifactId) -> int:
        return await in_thread(_disk_usage, self.directory_of(artifact))

    async def is_nearly_full(self) -> bool:
        return shutil.disk_usage(self._work).free < _NEARLY_FULL_BYTES

    async def delete(self, artifact: ArtifactId) -> None:
        async with self._locked([artifact]):
            self._forget(artifact)
            directory = self.directory_of(artifact)
            if not directory.exists():
                return
            if artifact.kind is ArtifactKind.ENVIRONMENT:
                # It is moved first, so that a half-deleted environment is never found.
                try:
                    directory = directory.rename(self._work / f"deleted-{artifact.name}")
                except OSError:
                    # A full disk may have no room for the new name. Without its metadata it is not found either.
                    (directory / _METADATA).unlink(missing_ok=True)
            await in_thread(files.remove, directory)

    async def place(self, trees: Sequence[Tree], cache: TreeCache) -> None:
        """Bring a cache's copies of these trees up to date, while their artifacts are kept from changing."""
        artifacts = {layer.artifact for tree in trees for layer in tree.layers}
        # An environment never changes, so many sessions may copy it at once.
        changeable = [artifact for artifact in artifacts if artifact.kind is not ArtifactKind.ENVIRONMENT]
        async with self._locked(changeable):
            await in_thread(cache.place, self.locate(trees))

    def locate(self, trees: Iterable[Tree]) -> list[LocalTree]:
        """Return the same trees, with the directories that their layers are on the daemon's disk."""
        located = []
        for tree in trees:
            directories = tuple(self.directory_of(layer.artifact) / layer.path for layer in tree.layers)
            versions = tuple(self._versions.get(layer.artifact, 0) for layer in tree.layers)
            located.append(LocalTree(tree.target, directories, versions))
        return located

    def use_as_workspace(self, artifact: ArtifactId) -> Path:
        """Return an artifact's directory, for a sandbox to write in. That saves making a copy."""
        self._note_change(artifact)
        return self.directory_of(artifact)

    async def export_workspace(self, workspace: ArtifactId, artifact: ArtifactId) -> None:
        """Turn what a sandbox wrote in a workspace into a new artifact. Nothing may run in that sandbox any more."""
        async with self._locked([workspace, artifact]):
            await in_thread(files.seal, self.directory_of(workspace))
            self.directory_of(workspace).rename(self.directory_of(artifact))
            self._forget(workspace)
            self._note_change(artifact)

    def directory_of(self, artifact: ArtifactId) -> Path:
        """Return where an artifact is on the daemon's disk."""
        return self._roots[artifact.kind] / artifact.name

    def _note_change(self, artifact: ArtifactId) -> None:
        """Record that something other than `put` changes an artifact."""
        self._indexes.pop(artifact, None)
        self._versions[artifact] = next(self._version_numbers)

    def _forget(self, artifact: ArtifactId) -> None:
        self._indexes.pop(artifact, None)
        self._versions.pop(artifact, None)

    @contextlib.asynccontextmanager
    async def _locked(self, artifacts: Iterable[ArtifactId]) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as held:
            # The locks are always taken in the same order, so that two callers cannot wait for each other.
            for artifact in sorted(artifacts, key=lambda artifact: (artifact.kind.value, artifact.name)):
                await held.enter_async_context(self._locks.setdefault(artifact, asyncio.Lock()))
            yield

    def _discard_damaged_environments(self) -> None:
        """Remove the environments that an earlier boot left unflushed, because their files may be empty."""
        for mark in self._environments.glob(f"*/{_UNFLUSHED}"):
            if mark.read_bytes() != self._boot_id:
                files.remove(mark.parent.rename(self._work / mark.parent.name))

    def _flush(self) -> None:
        for mark in self._environments.glob(f"*/{_UNFLUSHED}"):
            # The environment may be deleted meanwhile.
            with contextlib.suppress(FileNotFoundError):
                for path in files.paths_below(mark.parent):
                    if not os.path.islink(path):
                        files.sync(path)
                mark.unlink()
                files.sync(mark.parent)


def _is_real_directory(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _parts(path: str) -> tuple[str, ...]:
    """Return the names in a path inside an artifact."""
    parsed = PurePosixPath(path)
    if parsed.is_absolute() or ".." in parsed.parts:
        raise ValueError(f"{path!r} is not a path inside an artifact")
    return parsed.parts


def _find(top: Path, path: str) -> Path | None:
    """Return the place of a path inside an artifact, or None if it is missing or the way to it leads through a link."""
    found = top
    for name in _parts(path):
        if not _is_real_directory(found):
            return None
        found /= name
    return found if os.path.lexists(found) else None


def _list_directories(top: Path, paths: Collection[str]) -> list[DirectoryEntry]:
    listed = []
    for path in paths:
        directory = _find(top, path)
        if directory is None or not _is_real_directory(directory):
            continue
        for entry in files.entries(directory):
            entry_path = posixpath.normpath(f"{path}/{entry.name}")
            listed.append(DirectoryEntry(entry_path, entry.is_dir(follow_symlinks=False), entry.is_symlink()))
    return listed


def _read_file(top: Path, path: str, max_bytes: int) -> bytes | None:
    found = _find(top, path)
    if found is None or found.is_symlink() or not found.is_file():
        return None
    with found.open("rb") as file:
        return file.read(max_bytes)


def _disk_usage(top: Path) -> int:
    return sum(os.lstat(path).st_blocks * _BLOCK_BYTES for path in files.paths_below(top))


def _move_all(source: Path, destination: Path, paths: Mapping[str, str]) -> None:
    for old_path, new_path in paths.items():
        moved = _find(source, old_path)
        if moved is None:
            continue

        # What is in the way may be a link that an install made, so it is replaced and never followed.
        *parent_names, name = _parts(new_path)
        parent = destination
        for parent_name in parent_names:
            parent /= parent_name
            if not _is_real_directory(parent):
                files.make_empty_directory(parent)
        files.remove(parent / name)
        moved.rename(parent / name)
