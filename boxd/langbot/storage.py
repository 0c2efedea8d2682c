"""Measures a workspace for the storage page of LangBot's web interface."""

import os
import stat
from dataclasses import dataclass

from boxd.files import MAX_DEPTH
from boxd.langbot.wire import Payload
from boxd.langbot.workspace import WORKSPACE_FIELD
from boxd.policy.paths import PathPolicy

# The directories in a workspace that the page lists by themselves, with the key that it knows each by.
_DETAIL_KEYS_BY_DIRECTORY = {".mcp": "mcp", "inbox": "inbox", "outbox": "outbox"}
_WORKSPACE_KEY = "workspace"
_MAX_ENTRIES = 500_000


@dataclass
class _DiskUsage:
    """What has been counted so far in a directory and below it."""

    exists: bool = False
    size_bytes: int = 0
    file_count: int = 0
    error_count: int = 0

    def add(self, other: "_DiskUsage") -> None:
        self.exists = True
        self.size_bytes += other.size_bytes
        self.file_count += other.file_count
        self.error_count += other.error_count

    def describe(self, key: str, path: str) -> Payload:
        return {
            "key": key,
            "path": path,
            "exists": self.exists,
            "scope": "runtime_host",
            "size_bytes": self.size_bytes,
            "file_count": self.file_count,
            "error_count": self.error_count,
        }


def measure_workspace(paths: PathPolicy, workspace: str) -> list[Payload]:
    """Return the page's entries for a workspace: first the whole, and then its details. Call it in a thread.

    What cannot be read, lies too deep or comes after too many entries is counted as an error.
    """
    total = _DiskUsage(exists=True)
    details = {directory: _DiskUsage() for directory in _DETAIL_KEYS_BY_DIRECTORY}
    with paths.check(workspace, WORKSPACE_FIELD).open_directory() as root:
        _walk(root, total, details)

    entries = [total.describe(_WORKSPACE_KEY, workspace) | {"kind": "root"}]
    for directory, key in _DETAIL_KEYS_BY_DIRECTORY.items():
        entry = details[directory].describe(key, f"{workspace}/{directory}")
        entries.append(entry | {"kind": "detail", "parent_key": _WORKSPACE_KEY})
    return entries


def _walk(root: int, total: _DiskUsage, details: dict[str, _DiskUsage]) -> None:
    """Add all that is below `root` to `total`, and what is below each directory in `details` to its usage there."""

    def count_error(error: OSError) -> None:
        total.error_count += 1

    entry_count = 0
    for path, directory_names, file_names, descriptor in os.fwalk(onerror=count_error, dir_fd=root):
        # The first part is ".", for the workspace itself.
        parts = path.split("/")
        is_too_deep = len(parts) > MAX_DEPTH
        if not is_too_deep:
            entry_count += len(directory_names) + len(file_names)

        if is_too_deep or entry_count > _MAX_ENTRIES:
            usage = _DiskUsage(error_count=1)
            directory_names.clear()  # This keeps the walk from going into them.
        else:
            usage = _measure_files(descriptor, file_names)

        total.add(usage)
        if len(parts) > 1 and parts[1] in details:
            details[parts[1]].add(usage)


def _measure_files(directory: int, names: list[str]) -> _DiskUsage:
    usage = _DiskUsage()
    for name in names:
        try:
            status = os.lstat(name, dir_fd=directory)
        except OSError:
            usage.error_count += 1
            continue
        usage.file_count += 1
        if stat.S_ISREG(status.st_mode):
            usage.size_bytes += status.st_size
    return usage
