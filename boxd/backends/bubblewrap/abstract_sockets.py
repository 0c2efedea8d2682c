"""Shuts sandboxes out of the host's abstract Unix sockets, by means of Landlock.

An abstract socket belongs to a network namespace, and has no file. So a sandbox with the host's network could reach all
of the host's, and one of those is a desktop's X server.
"""

import ctypes
import os
import struct

# The numbers of two system calls for which the C library has no functions.
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_RESTRICT_SELF = 446

_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET = 1
# This is a `struct landlock_ruleset_attr`. Its first two fields, which restrict files and TCP, are left empty.
_RULESET = struct.pack("QQQ", 0, 0, _LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET)


def shut_out() -> bool:
    """Keep this thread, and all that it starts from now on, from the abstract sockets of other programs.

    Return whether that worked, which takes Linux 6.12. It cannot be undone, and setuid programs no longer gain
    privileges when this thread starts them.
    """
    libc = ctypes.CDLL(None)
    ruleset = libc.syscall(_LANDLOCK_CREATE_RULESET, _RULESET, ctypes.c_size_t(len(_RULESET)), 0)
    if ruleset < 0:
        return False

    try:
        # Landlock restricts an unprivileged thread only once that thread has given up gaining privileges.
        unused = ctypes.c_ulong(0)
        libc.prctl(_PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), unused, unused, unused)
        result: int = libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
    return result == 0
