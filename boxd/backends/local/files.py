"""Operations on the directories in the daemon's state. Those hold links that sandboxes made, so none is followed.

All of these functions block.
"""

import errno
import os
import shlex
import stat
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from boxd.errors import BackendUnavailableError, InstallFailedError, SessionFailedError
from boxd.files import MAX_DEPTH
from boxd.policy import acl
from boxd.policy.plan import User


def mirror(layers: Sequence[str | Path], destination: str | Path) -> None:
    """Make an existing directory hold the merged layers, as hard links. Files that are already right stay."""
    wanted: dict[str, list[os.DirEntry[str]]] = {}
    for layer in layers:
        for entry in entries(layer):
            wanted.setdefault(entry.name, []).append(entry)

    present = {entry.name: entry for entry in entries(destination)}
    for name in present.keys() - wanted.keys():
        remove(present[name].path)

    for name, candidates in wanted.items():
        winner = candidates[0]
        old = present.get(name)
        path = f"{destination}/{name}"
        if _is_directory(winner):
            if not (old and _is_directory(old)):
                if old:
                    remove(path)
                os.mkdir(path)
            mirror([entry.path for entry in candidates if _is_directory(entry)], path)
        elif not old or old.inode() != winner.inode():
            if old:
                remove(path)
            os.link(winner.path, path, follow_symlinks=False)


def remove(path: str | Path) -> None:
    """Delete a file or a directory, if it is there, whatever modes a sandbox left on it."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        # shutil.rmtree recurses, and a sandbox can nest directories deeper than Python can.
        for command in (("rm", "-rf"), ("chmod", "-R", "u+rwX"), ("rm", "-rf")):
            if os.path.lexists(path):
                subprocess.run([*command, "--", path], stderr=subprocess.DEVNULL, env={"PATH": os.defpath})
        if os.path.lexists(path):
            os.rmdir(path)  # It raises the reason.


def make_empty_directory(path: Path) -> None:
    """Make a directory, in place of whatever is at that path."""
    remove(path)
    path.mkdir()


def seal(directory: str | Path) -> None:
    """Make what a finished install wrote the daemon's own, readable by all and writable by no one else."""
    owner = (os.geteuid(), os.getegid())
    top_depth = os.fspath(directory).count("/")
    pending = [os.fspath(directory)]
    while pending:
        path = pending.pop()
        status = os.lstat(path)
        if (status.st_uid, status.st_gid) != owner:
            os.lchown(path, *owner)

        if stat.S_ISDIR(status.st_mode):
            if path.count("/") - top_depth > MAX_DEPTH:
                raise InstallFailedError(
                    f"The install nested directories more than {MAX_DEPTH} deep.", "Look at the install's scripts."
                )
            os.chmod(path, 0o755)
            pending += [entry.path for entry in entries(path)]
        elif stat.S_ISREG(status.st_mode):
            os.chmod(path, 0o755 if status.st_mode & stat.S_IXUSR else 0o644)
        elif not stat.S_ISLNK(status.st_mode):
            os.unlink(path)


def hand_over(directory: Path, user: User) -> None:
    """Give a directory to the user that a sandbox runs as. Unless it is that user's already, this takes root."""
    if directory.stat().st_uid == user.uid:
        return
    command = ["chown", *chown_arguments(directory, user)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env={"PATH": os.defpath})
    if done.returncode != 0:
        raise SessionFailedError(
            f"{directory} belongs to another user, as a HOME that was kept on Docker does, and the daemon cannot "
            "change that.",
            f"Run `sudo {shlex.join(command)}`.",
        )


def chown_arguments(directory: str | Path, user: User) -> list[str]:
    """Return the arguments with which `chown` gives a directory and all that is in it to a user.

    It then follows no link, goes to any depth, and changes the top last. So the top's owner tells whether it finished.
    """
    return ["-R", "-P", "-h", f"{user.uid}:{user.gid}", os.fspath(directory)]


def admit_only(directory: Path, *, uids: Iterable[int] = (), gids: Iterable[int] = ()) -> None:
    """Open a directory to some of the processes of a shared session, and close it to the others."""
    try:
        acl.admit_only(directory, uids, gids)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        raise BackendUnavailableError(
            "The file system of boxd's state has no POSIX ACLs, which keep servers in a shared session apart.",
            'Put BOXD_HOME on ext4, XFS or Btrfs, or set session = "private" under [profiles.default.defaults].',
        ) from None


def sync(path: str | Path) -> None:
    """Wait until a file or a directory is on the disk."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries directly inside a directory."""
    with os.scandir(directory) as found:
        return list(found)


def paths_below(directory: Path) -> list[str]:
    """Return the path of everything below a directory, at any depth."""
    paths = []
    for parent, folders, names in os.walk(directory):
        paths += [f"{parent}/{name}" for name in folders + names]
    return paths


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)
