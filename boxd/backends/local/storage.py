"""The storage of a backend whose sandboxes share the daemon's disk."""

import contextlib
import errno
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from boxd.backends import HOMES, ArtifactId, MeasuredSize, Room, SessionFiles, VolumeId, WritablePlaces, volume_group
from boxd.backends.local import disk_usage
from boxd.backends.local.artifacts import LocalArtifacts
from boxd.backends.local.disk_usage import ENTRY_BYTES, Place
from boxd.backends.local.tree_cache import TreeCache
from boxd.backends.local.volumes import HandOver, LocalVolumes
from boxd.files import keep_spare_room
from boxd.policy.paths import HostPath
from boxd.policy.plan import SessionPlan
from boxd.tasks import in_thread

# A function that measures kept HOMEs with more rights than the daemon has. It gives None if it fails.
MeasureAsRoot = Callable[[Sequence[Place], float], Awaitable[int | None]]

# The folders of the state that a start writes in. The backend keeps its sessions' files in the first.
_FOLDERS = ("sessions", "environments", "stages", "work", "homes")


class LocalStorage:
    """The artifacts and the volumes in a daemon's state directory. Each local backend finds what another left there.

    `tree_cache` has the copies of trees that the backend keeps apart from any session, if it keeps any.
    """

    def __init__(
        self,
        state: Path,
        hand_over: HandOver,
        *,
        any_user: bool,
        tree_cache: TreeCache | None = None,
        measure_as_root: MeasureAsRoot | None = None,
    ) -> None:
        self.artifacts = LocalArtifacts(state)
        self.volumes = LocalVolumes(state / "homes", hand_over, any_user=any_user)
        self._state = state
        self._tree_cache = tree_cache
        self._measure_as_root = measure_as_root
        keep_spare_room(state)

    def room(self) -> Room | None:
        try:
            disk = os.statvfs(self._state)
        except OSError:
            return None
        total_bytes = disk.f_blocks * disk.f_frsize
        free_bytes = disk.f_bavail * disk.f_frsize
        used_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        if disk.f_files:
            share_of_an_inode = max(total_bytes // disk.f_files, ENTRY_BYTES)
            free_bytes = min(free_bytes, disk.f_favail * share_of_an_inode)
            used_bytes += (disk.f_files - disk.f_ffree) * ENTRY_BYTES
        # Some file systems give no figures at all.
        return Room(total_bytes, free_bytes, used_bytes) if total_bytes else None

    async def measure(self, places: WritablePlaces, stop_at: float, *, thorough: bool) -> MeasuredSize:
        located = [Place(str(self._directory_of(content)), target) for target, content in places.items()]
        tally = await in_thread(disk_usage.measure, located, stop_at)
        are_volumes = all(isinstance(content, VolumeId) for content in places.values())
        if tally.is_complete or not (self._measure_as_root and are_volumes):
            return MeasuredSize(tally.total_bytes)

        size_bytes = await self._measure_as_root(located, stop_at) if thorough and not tally.is_enough else None
        if size_bytes is None:
            return MeasuredSize(tally.total_bytes, is_complete=tally.is_enough)
        return MeasuredSize(size_bytes)

    def mend(self) -> None:
        for name in _FOLDERS:
            folder = self._state / name
            if os.access(folder, os.W_OK | os.X_OK):
                continue
            if folder.exists():
                raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(folder))
            # It is the mode of the state that keeps the host's users out.
            self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
        keep_spare_room(self._state)

    async def discard_leftovers(self) -> None:
        await in_thread(self.artifacts.discard_leftovers)

    async def collect(self) -> None:
        """Remove the unused copies of trees, and the folders that hold no volume."""
        if self._tree_cache:
            await in_thread(self._tree_cache.drop_unused, 0)
        await self.volumes.remove_empty_group_folders()

    def _directory_of(self, content: ArtifactId | VolumeId | HostPath) -> Path:
        if isinstance(content, ArtifactId):
            return self.artifacts.directory_of(content)
        if isinstance(content, VolumeId):
            return self.volumes.files_of(content)
        return Path(content.resolved)


@dataclass(frozen=True)
class WritableDirectory:
    """A directory in the daemon's state that a sandbox can write, and where the sandbox has it."""

    source: Path
    target: str


class LocalSessionFiles:
    """The files of one session, as directories on the daemon's disk. Close it with the session."""

    def __init__(self, storage: LocalStorage, plan: SessionPlan, files: SessionFiles) -> None:
        self._artifacts = storage.artifacts
        self._workspaces = {workspace.target: workspace.content for workspace in files.workspaces}
        self._held = contextlib.ExitStack()
        # The folder of HOMEs that a shared session mounts, as it was then.
        self._mounted_folders: dict[Path, os.stat_result] = {}

        self.trees = storage.artifacts.locate(files.trees)
        self.writable = [
            WritableDirectory(storage.artifacts.use_as_workspace(workspace.content), workspace.target)
            for workspace in files.workspaces
        ]
        if not plan.private:
            # A sandbox's mounts are fixed before its later servers are known, so it gets all the volumes of its group.
            folder = self._held.enter_context(storage.volumes.group_folder(volume_group(plan.agent)))
            self.writable.append(WritableDirectory(folder, HOMES))
            self._mounted_folders[folder] = folder.stat()
        elif files.volume:
            self.writable.append(WritableDirectory(storage.volumes.files_of(files.volume.id), files.volume.path))

    def is_intact(self) -> bool:
        """Tell whether it can serve later processes. If its folder of HOMEs was deleted, it sees no new one."""
        try:
            return all(os.path.samestat(folder.stat(), then) for folder, then in self._mounted_folders.items())
        except OSError:
            return False

    async def export(self, target: str, artifact: ArtifactId) -> None:
        """Turn the workspace at `target` into an artifact. Nothing may run in the session any more."""
        await self._artifacts.export_workspace(self._workspaces[target], artifact)

    def close(self) -> None:
        """Let the storage remove the folders that the session mounted."""
        self._held.close()
