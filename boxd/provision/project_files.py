"""Reads a project out of a directory that others may be changing.

Every step goes through a directory descriptor and follows no link, so nothing outside the project is ever read.
"""

import errno
import os
import shlex
import stat
from collections.abc import Callable, Collection, Sequence
from typing import Self

from boxd.backends import DirectoryWriter
from boxd.commandline.node_launchers import names_of_env_files
from boxd.diagnostics import AddMount, BoxKey, SetOption
from boxd.errors import DiskFullError, StageFailedError, is_disk_full
from boxd.files import CACHES, MAX_DEPTH, MAX_ENTRIES, is_settled
from boxd.model.config import MEGABYTE
from boxd.policy.paths import HostPath
from boxd.policy.plan import Plan

# The names that no copy of a project has, at any depth.
LEFT_OUT = frozenset((".git", ".hg", ".svn", ".venv", "node_modules", *CACHES))
# These errors mean that an entry was removed or replaced after it was listed.
_CHANGED_MEANWHILE = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EINVAL)
_OPEN_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class ProjectFiles:
    """A `FileSource` that reads a host directory once. It raises StageFailedError if that is too large or unreadable.

    `is_left_out` is given each name. If it is None, the copy has everything, even the virtual environments.
    """

    def __init__(
        self,
        project: HostPath,
        max_mb: int,
        is_left_out: Callable[[str], bool] | None,
        without: Sequence[HostPath] = (),
    ) -> None:
        # The size of the files that have been found so far.
        self.total_bytes = 0
        self._entry_count = 0
        self._project = project
        self._max_mb = max_mb
        self._is_left_out = is_left_out
        self._without = {(path.device, path.inode) for path in without}

    @classmethod
    def for_a_server(cls, project: HostPath, max_mb: int) -> Self:
        """The files that a server runs from, if its dependencies are installed for it."""
        return cls(project, max_mb, LEFT_OUT.__contains__)

    @classmethod
    def for_an_installer(cls, plan: Plan, max_mb: int, *, also_left_out: Collection[str]) -> Self:
        """The files that an install, a setup or a build gets of a plan's project.

        It may have a network, so it sees no file of variables and no mount, even if they lie in the project.
        """
        assert plan.project
        left_out = {*LEFT_OUT, *also_left_out, *names_of_env_files(plan.command)}

        def is_left_out(name: str) -> bool:
            holds_variables = name in (".env", ".envrc") or name.startswith(".env.")
            return holds_variables or name in left_out

        mounts = [mount.source for mount in plan.session.mounts]
        return cls(plan.project.source, max_mb, is_left_out, without=[*mounts, *plan.env_files])

    @classmethod
    def whole(cls, directory: HostPath, max_mb: int) -> Self:
        """All the files of a directory."""
        return cls(directory, max_mb, None)

    def write_to(self, directory: DirectoryWriter) -> None:
        """Add the project's files, and keep those that have not changed. This blocks."""
        with self._project.open_directory() as root:
            try:
                top = os.open(".", _OPEN_DIRECTORY, dir_fd=root)
            except OSError as error:
                self._raise_unless_changed(error, "")
                return
        try:
            self._write_entries(top, directory, "")
        finally:
            os.close(top)

    def _write_entries(self, parent: int, writer: DirectoryWriter, path: str) -> None:
        """Write the entries of an open directory. `path` is its path in the project, which is empty for the top."""
        names = os.listdir(parent)
        if self._is_left_out:
            # A virtual environment is left out under any name.
            if path and "pyvenv.cfg" in names:
                return
            names = [name for name in names if not self._is_left_out(name)]

        for name in names:
            try:
                self._write_entry(parent, name, writer, path)
            except OSError as error:
                self._raise_unless_changed(error, f"{path}/{name}")

    def _write_entry(self, parent: int, name: str, writer: DirectoryWriter, parent_path: str) -> None:
        status = os.lstat(name, dir_fd=parent)
        if self._without and (status.st_dev, status.st_ino) in self._without:
            return
        self._count(status)

        if stat.S_ISDIR(status.st_mode):
            self._write_directory(parent, name, writer, f"{parent_path}/{name}")
            return

        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if writer.keep(name, version):
            return
        trusted_version = version if is_settled(status) else None
        if stat.S_ISLNK(status.st_mode):
            writer.add_link(name, os.readlink(name, dir_fd=parent), trusted_version)
        elif stat.S_ISREG(status.st_mode):
            # It may have become a pipe since, which must neither block the open nor be read.
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb", 0) as file:
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    # No more is copied than was counted against the limit, even if the file is growing.
                    writer.copy_file(name, file, status.st_size, trusted_version)

    def _write_directory(self, parent: int, name: str, writer: DirectoryWriter, path: str) -> None:
        if path.count("/") > MAX_DEPTH:
            raise self._too_large(f"is nested deeper than {MAX_DEPTH} directories")
        directory = os.open(name, _OPEN_DIRECTORY, dir_fd=parent)
        try:
            with writer.add_directory(name) as inner_writer:
                self._write_entries(directory, inner_writer, path)
        finally:
            os.close(directory)

    def _count(self, status: os.stat_result) -> None:
        self._entry_count += 1
        if self._entry_count > MAX_ENTRIES:
            raise self._too_large(f"has more than {MAX_ENTRIES} files")
        if stat.S_ISREG(status.st_mode):
            self.total_bytes += status.st_size
        if self.total_bytes > self._max_mb * MEGABYTE:
            raise self._too_large(f"is larger than limits.max_project_mb ({self._max_mb} MB)")

    def _too_large(self, problem: str) -> StageFailedError:
        return StageFailedError(
            f"The project {self._project.written} {problem}.",
            fixes=[
                SetOption(BoxKey.HOST_PATH, purpose="To make the project the code alone"),
                AddMount(None, purpose="To give the server its data"),
            ],
        )

    def _raise_unless_changed(self, error: OSError, path: str) -> None:
        """An entry that changed while it was read is left out. Any other error fails the copy."""
        if error.errno in _CHANGED_MEANWHILE:
            return
        if is_disk_full(error):
            raise DiskFullError("stage") from None

        hint = "Check the disk that holds boxd's state, and the project's."
        if isinstance(error, PermissionError):
            command = f"setfacl -R -m u:{os.geteuid()}:rX {shlex.quote(self._project.resolved)}"
            hint = f"Let the daemon's user read the project: `{command}`."
        raise StageFailedError(f"Cannot stage {self._project.written}{path}: {error.strerror}.", hint) from None
