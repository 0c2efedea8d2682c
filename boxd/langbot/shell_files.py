"""The files that a shell shows its commands beside their mounts: the host's CA bundle, and copies of skills."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from boxd.backends import Tree
from boxd.backends.local import files
from boxd.errors import CapacityError
from boxd.langbot.wire import SKILLS_DIRECTORY
from boxd.model.config import MEGABYTE, Config
from boxd.model.raw import escape
from boxd.policy.paths import HostPath
from boxd.provision.install.context import SCRATCH
from boxd.provision.install.settings import install_settings
from boxd.provision.staging import Copy
from boxd.tasks import in_thread

_CA_BUNDLE = "ca.pem"
_INDEX_VARIABLE = re.compile(r"(?i)^(uv|pip|npm_config)_.*(index|registry)")


class ShellFiles:
    """One shell's directory on the daemon's disk. Its coroutines write there, so await only one of them at a time."""

    def __init__(self, directory: Path, config: Callable[[], Config]) -> None:
        self._directory = directory
        self._settings = directory / "settings"
        self._skills = directory / "skills"
        self._config = config
        self._bytes_by_skill: dict[str, int] = {}

    def settings_tree(self) -> Tree:
        """Return the tree with the files that the variables of `write_settings` refer to."""
        return Tree(SCRATCH, (self._settings,))

    def skills_tree(self) -> Tree:
        """Return the tree with the skills. Skills are only ever added, so their number serves as its version."""
        return Tree(SKILLS_DIRECTORY, (self._skills,), version=len(self._bytes_by_skill))

    async def write_settings(self, own_env: Mapping[str, str], *, with_proxies: bool) -> dict[str, str]:
        """Write the host's CA bundle, and return a spec's `own_env` with the host's install settings added.

        Those are the variables that name the bundle, the package indexes and the proxies. They hold no logins.
        """
        host_env = await in_thread(self._write_settings, with_proxies=with_proxies)

        # An installer has several variables for its index, and one of the host's might win over the spec's.
        if any(_INDEX_VARIABLE.search(name) for name in own_env):
            host_env = {name: value for name, value in host_env.items() if not _INDEX_VARIABLE.search(name)}
        return {**host_env, **own_env}

    async def add_skill(self, name: str, source: HostPath, *, path: str, field: str) -> None:
        """Copy a skill, unless there is one of that name already. `path` and `field` name it in an error."""
        if name in self._bytes_by_skill:
            return

        # Commands may be running, and must not see half a skill. So it is copied elsewhere, and then moved.
        unfinished = self._directory / "unfinished"
        await in_thread(self._make_directories)
        await in_thread(files.remove, unfinished)
        unfinished.mkdir()

        limit_mb = self._config().limits.max_project_mb
        copy = Copy(source, limit_mb, whole=True)
        await copy.into(unfinished, {})
        total_bytes = copy.bytes + sum(self._bytes_by_skill.values())
        if total_bytes > limit_mb * MEGABYTE:
            raise CapacityError(
                f"{field}: with {path}, the session's copies pass limits.max_project_mb ({limit_mb} MB).",
                "Use a new session, or raise that limit in boxd.toml.",
            )

        unfinished.rename(self._skills / name)
        self._bytes_by_skill[name] = copy.bytes

    async def remove(self) -> None:
        """Delete all of the files."""
        await in_thread(files.remove, self._directory)

    def _write_settings(self, *, with_proxies: bool) -> dict[str, str]:
        settings = install_settings(self._config().install, os.environ)

        self._make_directories()
        # Earlier commands may still be reading the bundle, so it is written only once.
        with contextlib.suppress(FileExistsError), (self._settings / _CA_BUNDLE).open("x") as bundle:
            bundle.write(settings.files.get(_CA_BUNDLE, ""))

        if not with_proxies:
            settings.drop_proxies()
        return {name: escape(value) for name, value in settings.without_logins().items()}

    def _make_directories(self) -> None:
        self._settings.mkdir(parents=True, exist_ok=True)
        self._skills.mkdir(exist_ok=True)


def remove_leftover_files(shells_directory: Path) -> None:
    """Delete what the shells of an earlier daemon have left behind."""
    files.remove(shells_directory)
