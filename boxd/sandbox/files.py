"""Operations on the daemon's own trees. These hold untrusted links, so nothing here follows one."""

import contextlib
import os
import stat
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from boxd.errors import InstallFailedError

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


def hand_over(directory: Path, uid: int, gid: int) -> None:
    """Give a tree to the user that a sandbox runs as."""
    if directory.stat().st_uid == uid:
        return
    for _, folders, files, parent in os.fwalk(directory):
        for name in folders + files:
            os.chown(name, uid, gid, dir_fd=parent, follow_symlinks=False)
    os.chown(directory, uid, gid)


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
