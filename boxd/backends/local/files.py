"""Operations on the daemon's own trees. These hold untrusted links, so nothing here follows one."""

import contextlib
import errno
import os
import shlex
import stat
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from boxd.errors import BackendUnavailableError, InstallFailedError, SessionFailedError
from boxd.policy import acl
from boxd.policy.plan import User

MAX_DEPTH = 100


def mirror(layers: Sequence[str | Path], destination: str | Path) -> None:
    """Make an existing directory hold the merged layers, as hard links. Files that are already right stay."""
    wanted: dict[str, list[os.DirEntry[str]]] = {}
    for layer in layers:
        for entry in _entries(layer):
            wanted.setdefault(entry.name, []).append(entry)
    present = {entry.name: entry for entry in _entries(destination)}
    for name in present.keys() - wanted.keys():
        remove(present[name].path)
    for name, candidates in wanted.items():
        source, old, path = candidates[0], present.get(name), f"{destination}/{name}"
        if _is_directory(source):
            if not (old and _is_directory(old)):
                if old:
                    remove(path)
                os.mkdir(path)
            mirror([entry.path for entry in candidates if _is_directory(entry)], path)
        elif not old or old.inode() != source.inode():
            if old:
                remove(path)
            os.link(source.path, path, follow_symlinks=False)


def remove(path: str | Path) -> None:
    """Delete a file or a tree, if it is there, whatever modes a sandbox left on it."""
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


def seal(directory: str | Path) -> None:
    """Make a tree that a finished install wrote the daemon's own, readable by all and writable by no one else."""
    pending = [os.fspath(directory)]
    owner, top = (os.geteuid(), os.getegid()), pending[0].count("/")
    while pending:
        path = pending.pop()
        found = os.lstat(path)
        if (found.st_uid, found.st_gid) != owner:
            os.lchown(path, *owner)
        if stat.S_ISDIR(found.st_mode):
            if path.count("/") - top > MAX_DEPTH:
                raise InstallFailedError(
                    f"The install nested directories more than {MAX_DEPTH} deep.", "Look at the install's scripts."
                )
            os.chmod(path, 0o755)
            pending += [entry.path for entry in _entries(path)]
        elif stat.S_ISREG(found.st_mode):
            os.chmod(path, 0o755 if found.st_mode & stat.S_IXUSR else 0o644)
        elif not stat.S_ISLNK(found.st_mode):
            os.unlink(path)


def hand_over(directory: Path, user: User) -> None:
    """Give a tree to the user that a sandbox runs as. Unless it is that user's already, this takes root."""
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
    """`chown` follows no link, goes to any depth, and changes the top last, so the top's owner tells if it finished."""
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
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """The same path by way of its directory's descriptor, because a socket's own is limited to 107 bytes."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def _entries(directory: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return list(entries)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)
