"""Keeps what the host mounts later out of a running sandbox.

bwrap lets such a file system appear inside, and it is writable there even below a read-only mount.
"""

import contextlib
import fcntl
import os
import subprocess
import sys
from pathlib import Path

from boxd.errors import SessionFailedError

_NS_GET_USERNS = 0xB701
_TIMEOUT_SEC = 30
# The arguments are descriptors of namespaces to join. A process with threads cannot join them, so the daemon cannot.
_MAKE_PRIVATE = """
import ctypes, os, sys
MS_REC, MS_PRIVATE = 0x4000, 0x40000
libc = ctypes.CDLL(None, use_errno=True)
for descriptor in sys.argv[1:]:
    if libc.setns(int(descriptor), 0):
        sys.exit("setns: " + os.strerror(ctypes.get_errno()))
if libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None):
    sys.exit("mount: " + os.strerror(ctypes.get_errno()))
"""


def stop(pid: int) -> None:
    """Do so for the sandbox that this process is in. This blocks."""
    try:
        if b" master:" in Path(f"/proc/{pid}/mountinfo").read_bytes():
            _make_private(pid)
    except (OSError, subprocess.SubprocessError) as error:
        raise SessionFailedError(
            "The sandbox could not be shut off from what the host mounts later.",
            "Let the daemon join the namespaces that it makes (setns), or use Docker.",
            log=error.stderr if isinstance(error, subprocess.CalledProcessError) else str(error),
        ) from None


def _make_private(pid: int) -> None:
    with contextlib.ExitStack() as opened:
        mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        opened.callback(os.close, mounts)
        if os.path.samestat(os.fstat(mounts), os.stat("/proc/self/ns/mnt")):
            raise ProcessLookupError("the sandbox has ended")
        namespaces = [mounts]
        if os.geteuid():
            # The user who made a user namespace has every privilege in it, and so over the mounts that it owns.
            owner = fcntl.ioctl(mounts, _NS_GET_USERNS)
            opened.callback(os.close, owner)
            namespaces.insert(0, owner)
        subprocess.run(
            [sys.executable, "-ISBc", _MAKE_PRIVATE, *map(str, namespaces)],
            pass_fds=namespaces,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SEC,
            check=True,
        )
