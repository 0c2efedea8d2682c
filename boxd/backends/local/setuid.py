"""The rule that keeps a sandbox from making a setuid or setgid file. Both backends build their filters from it.

A file in a writable mount or a kept HOME is a file of the host's. If it had one of these bits, any user of the host who
can reach it could run it as its owner, who may be root. So each call that sets a mode is refused if the mode has one.
"""

import os
import stat
from dataclasses import dataclass

from boxd.policy.plan import SessionPlan

FORBIDDEN_BITS = (stat.S_ISUID, stat.S_ISGID)
# `open` uses its mode only if it has one of these flags, which make a file.
# O_TMPFILE is two bits. One of them is O_DIRECTORY, which makes nothing by itself, and so is left out.
CREATING_FLAGS = (os.O_CREAT, os.O_TMPFILE & ~os.O_DIRECTORY)


@dataclass(frozen=True)
class ModeCall:
    """A system call that gives a file a mode. It is refused when that mode has a forbidden bit."""

    name: str
    # The position of the mode among its arguments, counted from 0.
    mode_at: int
    # The position of its flags, if it uses the mode only together with one of CREATING_FLAGS.
    flags_at: int | None = None


# `mkdir` is not here, because the kernel drops both bits from its mode.
MODE_CALLS = (
    ModeCall("chmod", mode_at=1),
    ModeCall("fchmod", mode_at=1),
    ModeCall("fchmodat", mode_at=2),
    ModeCall("fchmodat2", mode_at=2),
    ModeCall("creat", mode_at=1),
    ModeCall("mknod", mode_at=1),
    ModeCall("mknodat", mode_at=2),
    ModeCall("open", mode_at=2, flags_at=1),
    ModeCall("openat", mode_at=3, flags_at=2),
)

# These calls take their mode in memory, where a filter cannot read it. So they always fail with ENOSYS, as on an older
# kernel, and programs fall back to the calls above.
UNREADABLE_CALLS = ("openat2", "io_uring_setup", "io_uring_enter", "io_uring_register")


def applies_to(plan: SessionPlan) -> bool:
    """Return whether the rule holds in a session. It does in every one, except an install that has no mounts.

    npm unpacks a file with the mode that its package gives, and leaves the file out if that is refused. An install
    writes only in the daemon's state, which is closed to other users, and the daemon clears both bits when it ends.
    """
    return bool(plan.mounts) or not plan.is_install
