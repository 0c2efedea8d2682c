"""Makes device files for a sandbox that runs as root.

bwrap mounts the host's own /dev/null and a few other devices into each sandbox. Root owns those files, so a server that
runs as root could change their modes for the whole host. Such a sandbox gets copies mounted over them.
"""

import os
import stat
from pathlib import Path

from boxd.backends.bubblewrap.arguments import Bind

_DEVICE_NAMES = ("null", "zero", "full", "random", "urandom", "tty")


def make_copies(directory: Path) -> list[Bind]:
    """Copy the devices into a new directory, and return the mounts that put the copies in a sandbox's /dev.

    The list is empty if the daemon may not make devices, or if devices do not work in that directory.
    """
    directory.mkdir()
    try:
        for name in _DEVICE_NAMES:
            _copy_device(Path("/dev", name), directory / name)
        # A file system that is mounted with `nodev` lets a device be made, but not opened.
        descriptor = os.open(directory / "null", os.O_WRONLY)
        os.close(descriptor)
    except PermissionError:
        return []
    return [Bind(directory / name, f"/dev/{name}", device=True) for name in _DEVICE_NAMES]


def _copy_device(original: Path, copy: Path) -> None:
    os.mknod(copy, stat.S_IFCHR, original.stat().st_rdev)
    copy.chmod(0o666)
