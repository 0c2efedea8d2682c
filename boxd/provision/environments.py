"""The environments that installs have made, as the backend's storage keeps them.

An environment is one artifact with two directories. `environment` has what was installed apart from the project, such
as a virtual environment. `additions` has what the install added to the project, such as node_modules.
"""

import hashlib
import posixpath
import secrets
import time
from dataclasses import asdict, dataclass, replace

from boxd.backends import TREES, ArtifactId, ArtifactKind, Artifacts, Layer, Tree
from boxd.policy.interpreter import MAX_VENV_CONFIG_BYTES, release_in_venv_config
from boxd.policy.plan import Project
from boxd.provision.install.context import Layout
from boxd.provision.install.python import PythonRecipe

ENVIRONMENT_DIRECTORY = "environment"
ADDITIONS_DIRECTORY = "additions"
# The storage keeps downloaded runtimes as it keeps environments, under names that begin with this.
RUNTIME_PREFIX = "runtime-"
_HELD_TO_ITS_RUNTIME = "is_held_to_its_runtime"


@dataclass(frozen=True)
class Environment:
    """The result of one install, and what is known about it."""

    id: str
    layout: Layout
    # Whether it must have the runtime that its package asks for. One from a release that did not check keeps running.
    is_held_to_its_runtime: bool = True

    @property
    def tree(self) -> Tree:
        """What was installed apart from the project, at the path where it was built."""
        return Tree(environment_path(self.id), (Layer(_artifact(self.id), ENVIRONMENT_DIRECTORY),))

    def additions(self, path: str = ".") -> Layer:
        """Return what the install added to the project, or to one directory of it."""
        return Layer(_artifact(self.id), posixpath.normpath(f"{ADDITIONS_DIRECTORY}/{path}"))

    def suits(self, python_release: str | None) -> bool:
        """Tell whether it has the Python that a command asks for. None asks for the sandbox's usual one."""
        if python_release is None:
            return self.layout.python_release is None
        return self.layout.venv_release == python_release

    def was_installed_with(self, users_indexes: set[str]) -> bool:
        """Tell whether its install had all of these indexes.

        It may have had more, because a daemon that lacks a variable must not trade a private package for a public one.
        """
        return users_indexes.issubset(self.layout.users_indexes or ())


def new_environment_id() -> str:
    """Make up an id that sorts after those of all earlier environments."""
    milliseconds = time.time_ns() // 1_000_000
    return f"{milliseconds:012x}{secrets.token_hex(3)}"


def environment_path(environment_id: str) -> str:
    """Return where a sandbox sees an environment, both while it is built and when a server uses it."""
    return f"{TREES}/env-{environment_id}"


def project_path(project: Project | None, environment_id: str | None) -> str:
    """Return where a sandbox sees the project. Installs record this path, so it is the same when the server runs."""
    if project and project.live:
        return project.source.written
    identity = ascii((project.source.resolved if project else None, environment_id))
    return f"{TREES}/project-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


class Environments:
    """Publishes, finds and removes environments."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._being_removed: set[str] = set()
        # The complete layouts of the environments whose metadata is from a release that recorded less.
        self._completed_layouts: dict[str, Layout] = {}

    async def publish(self, draft: ArtifactId, environment_id: str, layout: Layout) -> Environment:
        """Turn the result of an install into an environment, and record what later starts must know about it."""
        layout = await self._complete(layout, draft)
        await self._artifacts.publish(draft, _artifact(environment_id), asdict(layout) | {_HELD_TO_ITS_RUNTIME: True})
        return Environment(environment_id, layout)

    async def find(self, environment_id: str) -> Environment | None:
        """Return an environment, or None if it is gone."""
        if environment_id in self._being_removed:
            return None
        metadata = await self._artifacts.metadata(_artifact(environment_id))
        if metadata is None:
            return None

        layout_fields = {key: value for key, value in metadata.items() if key != _HELD_TO_ITS_RUNTIME}
        layout = self._completed_layouts.get(environment_id) or Layout(**layout_fields)
        if layout.linked_node_modules is None:
            layout = await self._complete(layout, _artifact(environment_id))
            self._completed_layouts[environment_id] = layout
        return Environment(environment_id, layout, is_held_to_its_runtime=_HELD_TO_ITS_RUNTIME in metadata)

    async def list_directory(self, environment: Environment, path: str) -> list[str]:
        """Return the names in a directory of what was installed apart from the project."""
        entries = await self._artifacts.list_directories(_artifact(environment.id), [f"{ENVIRONMENT_DIRECTORY}/{path}"])
        return [posixpath.basename(entry.path) for entry in entries]

    async def read_file(self, environment: Environment, path: str, max_bytes: int) -> bytes | None:
        """Return the start of a file that was installed apart from the project, or None if there is none."""
        return await self._artifacts.read_file(_artifact(environment.id), f"{ENVIRONMENT_DIRECTORY}/{path}", max_bytes)

    async def ids(self) -> set[str]:
        """Return the ids of all the environments."""
        names = {artifact.name for artifact in await self._artifacts.environments()}
        return {name for name in names if not name.startswith(RUNTIME_PREFIX)} - self._being_removed

    async def size_bytes(self, environment_id: str) -> int:
        """Measure an environment, which may be slow."""
        return await self._artifacts.size(_artifact(environment_id))

    async def flush(self) -> None:
        """Make sure that the new environments would survive a power cut, which is slow."""
        await self._artifacts.flush()

    async def remove(self, environment_id: str) -> None:
        """Remove an environment. From the moment of this call, `find` does not give it."""
        self._being_removed.add(environment_id)
        try:
            await self._artifacts.delete(_artifact(environment_id))
        finally:
            self._being_removed.discard(environment_id)
            self._completed_layouts.pop(environment_id, None)

    async def _complete(self, layout: Layout, artifact: ArtifactId) -> Layout:
        """Add to a layout the facts that only the installed files can tell."""
        config_path = f"{ENVIRONMENT_DIRECTORY}/{PythonRecipe.FOLDER}/pyvenv.cfg"
        config = await self._artifacts.read_file(artifact, config_path, MAX_VENV_CONFIG_BYTES)
        linked = [folder for folder in layout.node_modules if await self._has_linked_packages(artifact, folder)]
        return replace(layout, venv_release=release_in_venv_config(config or b""), linked_node_modules=linked)

    async def _has_linked_packages(self, artifact: ArtifactId, node_modules: str) -> bool:
        entries = await self._artifacts.list_directories(artifact, [f"{ADDITIONS_DIRECTORY}/{node_modules}"])
        scopes = [entry.path for entry in entries if posixpath.basename(entry.path).startswith("@")]
        entries += await self._artifacts.list_directories(artifact, scopes)
        return any(entry.is_link for entry in entries)


def _artifact(environment_id: str) -> ArtifactId:
    return ArtifactId(ArtifactKind.ENVIRONMENT, environment_id)
