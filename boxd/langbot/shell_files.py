"""The files that a shell shows its commands beside their mounts: the host's CA bundle, and copies of skills."""

import os
import re
from collections.abc import Callable, Mapping

from boxd.backends import ArtifactId, Artifacts, Layer, Tree
from boxd.backends.inline_files import InlineFiles
from boxd.errors import CapacityError
from boxd.langbot.wire import SKILLS_DIRECTORY
from boxd.model.config import MEGABYTE, Config
from boxd.model.raw import escape
from boxd.policy.paths import HostPath
from boxd.provision.install.context import SCRATCH
from boxd.provision.install.settings import install_settings
from boxd.provision.project_files import ProjectFiles
from boxd.tasks import in_thread

_CA_BUNDLE = "ca.pem"
_INDEX_VARIABLE = re.compile(r"(?i)^(uv|pip|npm_config)_.*(index|registry)")


class ShellFiles:
    """One shell's files in the backend's storage. Its coroutines write there, so await only one of them at a time."""

    def __init__(self, artifacts: Artifacts, config: Callable[[], Config]) -> None:
        self._artifacts = artifacts
        self._settings = ArtifactId.new_temporary()
        self._skills = ArtifactId.new_temporary()
        self._existing: set[ArtifactId] = set()
        self._config = config
        self._bytes_by_skill: dict[str, int] = {}

    def settings_tree(self) -> Tree:
        """Return the tree with the files that the variables of `write_settings` refer to."""
        return Tree(SCRATCH, (Layer(self._settings),))

    def skills_tree(self) -> Tree:
        """Return the tree with the skills."""
        return Tree(SKILLS_DIRECTORY, (Layer(self._skills),))

    async def write_settings(self, own_env: Mapping[str, str], *, with_proxies: bool) -> dict[str, str]:
        """Write the host's CA bundle, and return a spec's `own_env` with the host's install settings added.

        Those are the variables that name the bundle, the package indexes and the proxies. They hold no logins.
        """
        host_env = await self._write_settings(with_proxies=with_proxies)

        # An installer has several variables for its index, and one of the host's might win over the spec's.
        if any(_INDEX_VARIABLE.search(name) for name in own_env):
            host_env = {name: value for name, value in host_env.items() if not _INDEX_VARIABLE.search(name)}
        return {**host_env, **own_env}

    async def add_skill(self, name: str, source: HostPath, *, path: str, field: str) -> None:
        """Copy a skill, unless there is one of that name already. `path` and `field` name it in an error."""
        await self._put_once(self._skills, InlineFiles())
        if name in self._bytes_by_skill:
            return

        limit_mb = self._config().limits.max_project_mb
        files = ProjectFiles.whole(source, limit_mb)

        # Commands may be running, and must not see half a skill. So it is copied elsewhere, and then moved.
        unfinished = ArtifactId.new_temporary()
        try:
            await self._artifacts.put(unfinished, files)
            if files.total_bytes + sum(self._bytes_by_skill.values()) > limit_mb * MEGABYTE:
                raise CapacityError(
                    f"{field}: with {path}, the session's copies pass limits.max_project_mb ({limit_mb} MB).",
                    "Use a new session, or raise that limit in boxd.toml.",
                )
            await self._artifacts.move(unfinished, self._skills, {".": name})
            self._bytes_by_skill[name] = files.total_bytes
        finally:
            await self._artifacts.delete(unfinished)

    async def remove(self) -> None:
        """Delete all of the files."""
        await self._artifacts.delete(self._settings)
        await self._artifacts.delete(self._skills)

    async def _write_settings(self, *, with_proxies: bool) -> dict[str, str]:
        settings = await in_thread(install_settings, self._config().install, os.environ)

        # Earlier commands may still be reading the bundle, so it is written only once.
        bundle = settings.files.get(_CA_BUNDLE, "").encode()
        await self._put_once(self._settings, InlineFiles({_CA_BUNDLE: bundle}))
        await self._put_once(self._skills, InlineFiles())

        if not with_proxies:
            settings.drop_proxies()
        return {name: escape(value) for name, value in settings.without_logins().items()}

    async def _put_once(self, artifact: ArtifactId, files: InlineFiles) -> None:
        """Write an artifact that is new, or that someone has deleted from under the daemon."""
        if artifact in self._existing and await self._artifacts.exists(artifact):
            return
        await self._artifacts.put(artifact, files)
        self._existing.add(artifact)
        if artifact == self._skills:
            self._bytes_by_skill.clear()
