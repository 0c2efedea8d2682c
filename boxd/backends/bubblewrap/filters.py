"""What the kernel refuses a sandbox beyond its namespaces: system calls, and the host's abstract sockets."""

import ctypes
import errno
import os
import socket
import struct
import tempfile
import termios
from typing import Any

from boxd.backends.local import setuid
from boxd.errors import BackendUnavailableError

_DENIED = (
    # Other processes' memory and descriptors.
    *("ptrace", "process_vm_readv", "process_vm_writev", "process_madvise", "kcmp", "pidfd_getfd"),
    # Namespaces and mounts.
    *("unshare", "setns", "mount", "umount", "umount2", "pivot_root", "chroot", "open_tree", "move_mount"),
    *("fsopen", "fsconfig", "fsmount", "fspick", "mount_setattr", "open_by_handle_at", "name_to_handle_at"),
    # Large parts of the kernel that a server has no use for, and that exploits do.
    *("bpf", "perf_event_open", "userfaultfd", "fanotify_init", "add_key", "request_key", "keyctl"),
    *("modify_ldt", "move_pages", "migrate_pages", "uselib", "lookup_dcookie"),
    # The machine as a whole.
    *("kexec_load", "kexec_file_load", "init_module", "finit_module", "delete_module", "reboot", "swapon", "swapoff"),
    *("syslog", "acct", "quotactl", "quotactl_fd", "settimeofday", "clock_settime", "iopl", "ioperm", "vhangup"),
)
# Programs fall back to older calls when these are missing. A filter cannot read clone3's flags.
_ABSENT = ("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register")
# libseccomp before 2.5.5 does not know this call by name. Its number is the same on all but Alpha and MIPS.
_NUMBERS = {"fchmodat2": 452}
# Mount, cgroup, UTS, IPC, user, pid and network.
_NEW_NAMESPACE_FLAGS = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)

_LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF, _PR_SET_NO_NEW_PRIVS = 444, 446, 38
_SCOPE_ABSTRACT_SOCKETS = struct.pack("QQQ", 0, 0, 1)


def seccomp_program(*, setuid_rule: bool) -> bytes:
    """The filter, compiled for this machine. A call by another architecture's convention kills the caller."""
    try:
        import pyseccomp as seccomp  # It loads libseccomp, which the Docker backend must not need.
    except RuntimeError:
        raise BackendUnavailableError(
            "libseccomp is missing, and the bubblewrap backend needs it.",
            "Install it with the system's package manager, like `sudo apt-get install libseccomp2`.",
        ) from None

    rules, refuse = seccomp.SyscallFilter(seccomp.ALLOW), seccomp.ERRNO(errno.EPERM)
    absent = {*_ABSENT, *setuid.UNREADABLE_CALLS} if setuid_rule else _ABSENT
    for names, action in (_DENIED, refuse), (sorted(absent), seccomp.ERRNO(errno.ENOSYS)):
        for name in names:
            if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
                rules.add_rule(action, name)
    if setuid_rule:
        _refuse_setuid_modes(seccomp, rules)
    flags_at = 1 if os.uname().machine.startswith("s390") else 0
    for flag in _NEW_NAMESPACE_FLAGS:
        rules.add_rule(refuse, "clone", seccomp.Arg(flags_at, seccomp.MASKED_EQ, flag, flag))
    for request in (termios.TIOCSTI, termios.TIOCLINUX):  # The kernel ignores a request's upper half.
        rules.add_rule(refuse, "ioctl", seccomp.Arg(1, seccomp.MASKED_EQ, 0xFFFFFFFF, request))
    no_family, last = seccomp.ERRNO(errno.EAFNOSUPPORT), max(_SOCKET_FAMILIES)
    for call in ("socket", "socketpair"):
        rules.add_rule(no_family, call, seccomp.Arg(0, seccomp.GT, last))
        for family in set(range(last)) - set(_SOCKET_FAMILIES):
            rules.add_rule(no_family, call, seccomp.Arg(0, seccomp.EQ, family))
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


def _refuse_setuid_modes(seccomp: Any, rules: Any) -> None:
    refuse = seccomp.ERRNO(errno.EPERM)
    for mode_call in setuid.MODE_CALLS:
        number = seccomp.resolve_syscall(seccomp.Arch.NATIVE, mode_call.name)
        if number < 0:
            number = _NUMBERS.get(mode_call.name, number)
        if number < 0:  # This architecture has only the call's newer form.
            continue
        for bit in setuid.FORBIDDEN_BITS:
            has_bit = seccomp.Arg(mode_call.mode_at, seccomp.MASKED_EQ, bit, bit)
            if mode_call.flags_at is None:
                rules.add_rule(refuse, number, has_bit)
                continue
            for flag in setuid.CREATING_FLAGS:
                rules.add_rule(refuse, number, has_bit, seccomp.Arg(mode_call.flags_at, seccomp.MASKED_EQ, flag, flag))


def shut_out_abstract_sockets() -> bool:
    """Keep this thread, and all that it starts, from other programs' abstract Unix sockets. Needs Linux 6.12.

    Those belong to the network, not the file system, and one of them is a desktop's X server.
    """
    libc = ctypes.CDLL(None)
    size = ctypes.c_size_t(len(_SCOPE_ABSTRACT_SOCKETS))
    ruleset = libc.syscall(_LANDLOCK_CREATE_RULESET, _SCOPE_ABSTRACT_SOCKETS, size, 0)
    if ruleset < 0:
        return False
    try:
        libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        return bool(libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0) == 0)
    finally:
        os.close(ruleset)
