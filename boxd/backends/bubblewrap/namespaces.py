"""Opens a sandbox's namespaces, so that a child of the daemon can join them with `setns`.

The daemon itself cannot do that, because a process with threads may join neither a user nor a mount namespace.
"""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator
from typing import Literal

# This runs the source that follows it, with no user settings, no site-packages and no bytecode files.
RUN_PYTHON_SOURCE = (sys.executable, "-ISBc")

# This `ioctl` request opens the user namespace that owns another namespace.
_NS_GET_USERNS = 0xB701


class SameNamespaceError(Exception):
    """The process is in the daemon's own namespace, so whatever was done there would be done to the host."""


@contextlib.contextmanager
def open_for_joining(pid: int, kind: Literal["mnt", "net"]) -> Iterator[list[int]]:
    """Give the descriptors to join, in order, to have privileges in one of a process's namespaces."""
    with contextlib.ExitStack() as opened:
        namespace = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
        opened.callback(os.close, namespace)
        if os.path.samestat(os.fstat(namespace), os.stat(f"/proc/self/ns/{kind}")):
            raise SameNamespaceError

        if os.geteuid() == 0:
            yield [namespace]
        else:
            # The user who made a user namespace has every privilege in it, and so over the namespaces that it owns.
            owner = fcntl.ioctl(namespace, _NS_GET_USERNS)
            opened.callback(os.close, owner)
            yield [owner, namespace]
