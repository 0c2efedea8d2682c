"""Reads the files of a project that decide what is installed, and remembers each that it read."""

import glob
import hashlib
import json
import os
import posixpath
import stat
import tomllib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import InstallFailedError
from boxd.model.config import MEGABYTE
from boxd.policy.paths import HostPath, opened_path, within
from boxd.policy.project import relative_to
from boxd.provision.staging import LEFT_OUT

MAX_MANIFEST_MB = 32
MAX_MANIFESTS = 1000


def field(data: object, *keys: str) -> dict[str, Any]:
    """The table at `keys`, or an empty one. What is malformed is left for the installer to explain."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def tables(value: object) -> list[dict[str, Any]]:
    return [field(item) for item in value] if isinstance(value, list) else []


def strings(value: object) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def upwards(directory: str) -> Iterator[str]:
    """A relative directory and its parents, ending with the project itself."""
    return map(str, (PurePosixPath(directory), *PurePosixPath(directory).parents))


class Manifests:
    """Paths are relative to the project. Without a project, there are no files."""

    def __init__(self, project: HostPath | None) -> None:
        self._project = project
        # What the installer is given, which may be a rewritten form of what was read.
        self.files: dict[str, bytes] = {}
        # What would make the environment stale by changing.
        self.fingerprints: dict[str, str] = {}
        self.sees_project = False

    def path(self, directory: str, written: str, where: str) -> str:
        """Where a path that stands in a manifest or a command leads."""
        path: str | None = posixpath.normpath(posixpath.join(directory, written))
        if written.startswith("/"):
            path = relative_to(self._project, written) if self._project else None
        if self._project is None or path is None or path.split("/")[0] == ".." or "\0" in path:
            raise InstallFailedError(
                f"{where} needs {written}, which is outside the project.",
                "Take that dependency from an index.",
                fixes=[SetOption(BoxKey.HOST_PATH, purpose="To make the project a directory that holds both instead")],
            )
        return path

    def peek(self, path: str) -> bytes | None:
        """A file's content, without making it a manifest."""
        if self._project is None:
            return None
        with self._project.open_directory() as root:
            try:
                handle = os.open(path, os.O_PATH, dir_fd=root)
            except (FileNotFoundError, NotADirectoryError):
                return None
            except OSError as error:
                raise self.invalid(path, f"cannot be opened: {error.strerror}") from None
        try:
            found = os.fstat(handle)
            if not within(opened_path(handle), self._project.resolved):
                raise self.invalid(path, "is a link that leads out of the project")
            if not stat.S_ISREG(found.st_mode):
                return None
            if found.st_size > MAX_MANIFEST_MB * MEGABYTE:
                raise self.invalid(path, f"is larger than {MAX_MANIFEST_MB} MB")
            with open(f"/proc/self/fd/{handle}", "rb") as file:
                return file.read(found.st_size)
        except PermissionError:
            raise self.invalid(path, "is not readable by the daemon's user") from None
        finally:
            os.close(handle)

    def read(self, directory: str, name: str) -> bytes | None:
        path = posixpath.normpath(posixpath.join(directory, name))
        if path not in self.files and (content := self.peek(path)) is not None:
            if len(self.files) >= MAX_MANIFESTS:
                raise self.invalid(path, f"is one of more than {MAX_MANIFESTS} manifests")
            self.files[path] = content
            self.fingerprints[path] = hashlib.sha256(content).hexdigest()
        return self.files.get(path)

    def replace(self, directory: str, name: str, text: str) -> None:
        self.files[posixpath.normpath(posixpath.join(directory, name))] = text.encode()

    def toml(self, directory: str, name: str) -> dict[str, Any]:
        try:
            return tomllib.loads((self.read(directory, name) or b"").decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise self.invalid(posixpath.join(directory, name), f"is not valid TOML in UTF-8: {error}") from None

    def json(self, directory: str, name: str) -> dict[str, Any]:
        try:
            return field(json.loads(self.read(directory, name) or b"{}"))
        except (ValueError, RecursionError) as error:
            raise self.invalid(posixpath.join(directory, name), f"is not valid JSON: {error}") from None

    def exists(self, directory: str, name: str) -> bool:
        return self._project is not None and os.path.exists(os.path.join(self._project.resolved, directory, name))

    def is_directory(self, path: str) -> bool:
        return self._project is not None and os.path.isdir(os.path.join(self._project.resolved, path))

    def matches(self, directory: str, pattern: str) -> list[str]:
        """A workspace's members, and the like. `**` goes three levels deep, so that a loop of links cannot hold it."""
        pattern = self.path(glob.escape(directory), pattern, f"The pattern in {directory}")
        assert self._project
        patterns = {pattern.replace("**", "/".join("*" * depth), 1) for depth in (1, 2, 3)}
        found = {path for each in patterns for path in glob.glob(each, root_dir=self._project.resolved)}
        return sorted(path for path in found if not LEFT_OUT.intersection(path.split("/")))

    def note_archive(self, path: str) -> None:
        """A wheel or a tarball in the project, which is too large to read at each start."""
        assert self._project
        self.sees_project = True
        if self.exists(".", path):
            found = os.stat(os.path.join(self._project.resolved, path))
            self.fingerprints[path] = f"{found.st_size}:{found.st_mtime_ns}"

    def invalid(self, path: str, problem: str) -> InstallFailedError:
        assert self._project
        shown = posixpath.normpath(posixpath.join(self._project.written, path))
        return InstallFailedError(f"{shown} {problem}.", "Correct that file, then connect again.")
