"""Keeps what the host mounts later out of a running sandbox.

When the host mounts a file system below a directory that a sandbox has, the kernel *propagates* that mount into the
sandbox. It is writable there, even below a read-only mount. bwrap has no option against this.
"""

import subprocess
from pathlib import Path

from boxd.backends.bubblewrap import namespaces
from boxd.errors import SessionFailedError

_TIMEOUT_SEC = 30
# In a mount table, this marks a mount that receives what is mounted elsewhere.
_RECEIVES_MOUNTS = b" master:"
# This script joins the namespaces whose descriptors are its arguments, and does what `mount --make-rprivate /` does.
_MAKE_MOUNTS_PRIVATE = """
import ctypes, os, sys

MS_REC = 0x4000
MS_PRIVATE = 0x40000

libc = ctypes.CDLL(None, use_errno=True)
for descriptor in sys.argv[1:]:
    if libc.setns(int(descriptor), 0) != 0:
        sys.exit("setns: " + os.strerror(ctypes.get_errno()))
if libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None) != 0:
    sys.exit("mount: " + os.strerror(ctypes.get_errno()))
"""


def stop(pid: int) -> None:
    """Stop the host's mounts from propagating into the sandbox that the process `pid` is in. This blocks."""
    try:
        mount_table = Path(f"/proc/{pid}/mountinfo").read_bytes()
        if _RECEIVES_MOUNTS in mount_table:
            _make_mounts_private(pid)
    except namespaces.SameNamespaceError:
        # No sandbox has the daemon's mounts, so the pid is another process's by now.
        raise _failure("the sandbox has ended") from None
    except subprocess.CalledProcessError as error:
        raise _failure(error.stderr) from None
    except (OSError, subprocess.SubprocessError) as error:
        raise _failure(str(error)) from None


def _make_mounts_private(pid: int) -> None:
    with namespaces.open_for_joining(pid, "mnt") as descriptors:
        subprocess.run(
            [*namespaces.RUN_PYTHON_SOURCE, _MAKE_MOUNTS_PRIVATE, *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SEC,
            check=True,
        )


def _failure(log: str) -> SessionFailedError:
    return SessionFailedError(
        "The sandbox could not be shut off from what the host mounts later.",
        "Let the daemon join the namespaces that it makes (setns), or use Docker.",
        log=log,
    )
