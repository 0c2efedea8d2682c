"""Reads the manifests of a project, and records each one that was read.

A manifest is a file that decides what is installed, such as pyproject.toml or package.json. The functions here that
pick values out of a parsed manifest ignore whatever has the wrong type, which is left for the installer to explain.
"""

import glob
import hashlib
import json
import os
import posixpath
import stat
import tomllib
from pathlib import PurePosixPath
from typing import Any

from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import InstallFailedError
from boxd.model.config import MEGABYTE
from boxd.policy.paths import HostPath, is_within, opened_path
from boxd.policy.project import relative_to
from boxd.provision.project_files import LEFT_OUT

MAX_MANIFEST_MB = 32
MAX_MANIFESTS = 1000
# What `**` in a pattern stands for. It goes only three levels deep, so that a loop of links cannot hold up the search.
_RECURSIVE_WILDCARD_EXPANSIONS = ("*", "*/*", "*/*/*")


def get_table(data: object, *keys: str) -> dict[str, Any]:
    """Return the table that these keys lead to in a parsed manifest, or an empty table if there is none."""
    for key in keys:
        if not isinstance(data, dict):
            return {}
        data = data.get(key)
    return data if isinstance(data, dict) else {}


def as_tables(value: object) -> list[dict[str, Any]]:
    """Return a value as a list of tables. An item that is no table becomes an empty one."""
    if not isinstance(value, list):
        return []
    return [get_table(item) for item in value]


def as_strings(value: object) -> list[str]:
    """Return the strings in a value that may be one string or a list."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]


def directory_and_parents(directory: str) -> list[str]:
    """Return a directory of the project and its parents: "a/b" gives "a/b", "a" and "."."""
    path = PurePosixPath(directory)
    return [str(path), *(str(parent) for parent in path.parents)]


class Manifests:
    """The manifests that have been read from one project, while its recipe is being made.

    All paths are relative to the project. If the server has no project, no file is found. The methods block, so call
    them in a thread.
    """

    def __init__(self, project: HostPath | None) -> None:
        self._project = project
        # The files that the installer is given. One may be a rewritten form of what was read.
        self.files: dict[str, bytes] = {}
        # A fingerprint of each file as it was found. If one changes, the environment is out of date.
        self.fingerprints: dict[str, str] = {}
        # Whether the installer needs the whole project, as it does to build a local package.
        self.sees_project = False

    def resolve_path(self, directory: str, written: str, where: str) -> str:
        """Resolve a path that a manifest or a command has written, and raise if it leads out of the project.

        A relative path starts at `directory`. `where` names that manifest or command in the error.
        """
        if self._project is None:
            raise _outside_project_error(written, where)

        is_absolute = written.startswith("/")
        path = relative_to(self._project, written) if is_absolute else _join(directory, written)
        if path is None or path.split("/")[0] == ".." or "\0" in path:
            raise _outside_project_error(written, where)
        return path

    def peek(self, path: str) -> bytes | None:
        """Return a file's content without recording it as a manifest, or None if there is no such regular file."""
        if self._project is None:
            return None

        # O_PATH finds the file without opening it for reading, so it can be checked first and cannot be swapped later.
        with self._project.open_directory() as root:
            try:
                descriptor = os.open(path, os.O_PATH, dir_fd=root)
            except (FileNotFoundError, NotADirectoryError):
                return None
            except OSError as error:
                raise self.invalid(path, f"cannot be opened: {error.strerror}") from None

        try:
            return self._check_and_read(path, descriptor)
        except PermissionError:
            raise self.invalid(path, "is not readable by the daemon's user") from None
        finally:
            os.close(descriptor)

    def _check_and_read(self, path: str, descriptor: int) -> bytes | None:
        assert self._project
        status = os.fstat(descriptor)
        if not is_within(opened_path(descriptor), self._project.resolved):
            raise self.invalid(path, "is a link that leads out of the project")
        if not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size > MAX_MANIFEST_MB * MEGABYTE:
            raise self.invalid(path, f"is larger than {MAX_MANIFEST_MB} MB")

        with open(f"/proc/self/fd/{descriptor}", "rb") as file:
            return file.read(status.st_size)

    def read(self, directory: str, name: str) -> bytes | None:
        """Record a file as a manifest and return its content, or None if there is no such file."""
        path = _join(directory, name)
        if path in self.files:
            return self.files[path]

        content = self.peek(path)
        if content is None:
            return None
        if len(self.files) >= MAX_MANIFESTS:
            raise self.invalid(path, f"is one of more than {MAX_MANIFESTS} manifests")

        self.files[path] = content
        self.fingerprints[path] = hashlib.sha256(content).hexdigest()
        return content

    def replace(self, directory: str, name: str, text: str) -> None:
        """Give the installer this text as the file. The project itself is not changed, and need not have the file."""
        self.files[_join(directory, name)] = text.encode()

    def read_toml(self, directory: str, name: str) -> dict[str, Any]:
        """Record a TOML file as a manifest and parse it. A missing file gives an empty table."""
        try:
            content = self.read(directory, name) or b""
            return tomllib.loads(content.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise self.invalid(_join(directory, name), f"is not valid TOML in UTF-8: {error}") from None

    def read_json(self, directory: str, name: str) -> dict[str, Any]:
        """Record a JSON file as a manifest and parse it. A missing file gives an empty table."""
        try:
            content = self.read(directory, name) or b"{}"
            return get_table(json.loads(content))
        except (ValueError, RecursionError) as error:
            raise self.invalid(_join(directory, name), f"is not valid JSON: {error}") from None

    def exists(self, directory: str, name: str) -> bool:
        """Tell whether the project has a file or a directory of this name."""
        if self._project is None:
            return False
        return os.path.exists(os.path.join(self._project.resolved, directory, name))

    def is_directory(self, path: str) -> bool:
        """Tell whether the project has a directory at this path."""
        if self._project is None:
            return False
        return os.path.isdir(os.path.join(self._project.resolved, path))

    def glob(self, directory: str, pattern: str) -> list[str]:
        """Return the paths that match a glob pattern in `directory`, such as the members of a workspace.

        What a copy of the project leaves out, such as .git, is left out here too.
        """
        full_pattern = self.resolve_path(glob.escape(directory), pattern, f"The pattern in {directory}")
        assert self._project

        patterns = {full_pattern.replace("**", expansion, 1) for expansion in _RECURSIVE_WILDCARD_EXPANSIONS}
        paths: set[str] = set()
        for expanded in patterns:
            paths.update(glob.glob(expanded, root_dir=self._project.resolved))
        return sorted(path for path in paths if LEFT_OUT.isdisjoint(path.split("/")))

    def add_archive(self, path: str) -> None:
        """Record that the install needs a wheel or a tarball in the project.

        It is too large to read at each start, so its size and its time of change serve as its fingerprint.
        """
        assert self._project
        self.sees_project = True
        try:
            status = os.stat(os.path.join(self._project.resolved, path))
        except (OSError, ValueError):  # The installer says that it is missing.
            return
        self.fingerprints[path] = f"{status.st_size}:{status.st_mtime_ns}"

    def invalid(self, path: str, problem: str) -> InstallFailedError:
        """Make the error for a bad manifest. `problem` completes a sentence that starts with the file's path."""
        assert self._project
        full_path = _join(self._project.written, path)
        return InstallFailedError(f"{full_path} {problem}.", "Correct that file, then connect again.")


def _join(directory: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(directory, name))


def _outside_project_error(written: str, where: str) -> InstallFailedError:
    return InstallFailedError(
        f"{where} needs {written}, which is outside the project.",
        "Take that dependency from an index.",
        fixes=[SetOption(BoxKey.HOST_PATH, purpose="To make the project a directory that holds both instead")],
    )
