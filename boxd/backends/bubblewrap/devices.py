"""Device files for a sandbox that runs as root.

bwrap mounts the host's own /dev/null and its kin. Root owns those, so it could change their modes for the whole host.
"""

import os
import stat
from pathlib import Path

from boxd.backends.bubblewrap.arguments import Bind

_NAMES = ("null", "zero", "full", "random", "urandom", "tty")


def make_copies(directory: Path) -> list[Bind]:
    """Make them in a new directory. There are none if the daemon may not make devices that work there."""
    directory.mkdir()
    try:
        for name in _NAMES:
            os.mknod(directory / name, stat.S_IFCHR, os.stat(f"/dev/{name}").st_rdev)
            os.chmod(directory / name, 0o666)
        os.close(os.open(directory / "null", os.O_WRONLY))  # This fails on a file system that is mounted nodev.
    except PermissionError:
        return []
    return [Bind(directory / name, f"/dev/{name}", device=True) for name in _NAMES]
