"""Runs a program that cannot watch the network's interfaces, as root.

Chromium drops waiting requests when one comes or goes, which other tests' containers make happen at random. The tests
of how the page copes with that drop requests themselves.
"""

import errno
import os
import socket
import sys

import pyseccomp as seccomp

if __name__ == "__main__":
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    routing = seccomp.Arg(0, seccomp.EQ, socket.AF_NETLINK), seccomp.Arg(2, seccomp.EQ, socket.NETLINK_ROUTE)
    rules.add_rule(seccomp.ERRNO(errno.EAFNOSUPPORT), "socket", *routing)
    rules.set_attr(seccomp.Attr.CTL_NNP, 0)  # A snap's Chromium starts through a setuid program.
    rules.load()
    os.execv(sys.argv[1], sys.argv[1:])
