"""The storage of a backend whose sandboxes share the daemon's disk."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from boxd.backends import HOMES, ArtifactId, SessionFiles, volume_group
from boxd.backends.local.artifacts import LocalArtifacts
from boxd.backends.local.tree_cache import TreeCache
from boxd.backends.local.volumes import HandOver, LocalVolumes
from boxd.policy.plan import SessionPlan
from boxd.tasks import in_thread


class LocalStorage:
    """The artifacts and the volumes in a daemon's state directory. Each local backend finds what another left there.

    `tree_cache` has the copies of trees that the backend keeps apart from any session, if it keeps any.
    """

    def __init__(
        self, state: Path, hand_over: HandOver, *, any_user: bool, tree_cache: TreeCache | None = None
    ) -> None:
        self.artifacts = LocalArtifacts(state)
        self.volumes = LocalVolumes(state / "homes", hand_over, any_user=any_user)
        self._tree_cache = tree_cache

    async def discard_leftovers(self) -> None:
        await in_thread(self.artifacts.discard_leftovers)

    async def collect(self) -> None:
        """Remove the unused copies of trees, and the folders that hold no volume."""
        if self._tree_cache:
            await in_thread(self._tree_cache.drop_unused, 0)
        await self.volumes.remove_empty_group_folders()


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

        self.trees = storage.artifacts.locate(files.trees)
        self.writable = [
            WritableDirectory(storage.artifacts.use_as_workspace(workspace.content), workspace.target)
            for workspace in files.workspaces
        ]
        if not plan.private:
            # A sandbox's mounts are fixed before its later servers are known, so it gets all the volumes of its group.
            folder = self._held.enter_context(storage.volumes.group_folder(volume_group(plan.agent)))
            self.writable.append(WritableDirectory(folder, HOMES))
        elif files.volume:
            self.writable.append(WritableDirectory(storage.volumes.files_of(files.volume.id), files.volume.path))

    async def export(self, target: str, artifact: ArtifactId) -> None:
        """Turn the workspace at `target` into an artifact. Nothing may run in the session any more."""
        await self._artifacts.export_workspace(self._workspaces[target], artifact)

    def close(self) -> None:
        """Let the storage remove the folders that the session mounted."""
        self._held.close()
