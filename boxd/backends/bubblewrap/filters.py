"""Builds the seccomp filter, with which the kernel refuses some of a sandbox's system calls. It allows all the rest."""

import errno
import os
import socket
import tempfile
import termios
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from boxd.backends.local import setuid
from boxd.errors import BackendUnavailableError

# These calls fail with EPERM.
_DENIED_CALLS = (
    # These reach the memory and the descriptors of other processes.
    *("ptrace", "process_vm_readv", "process_vm_writev", "process_madvise", "kcmp", "pidfd_getfd"),
    # These change namespaces and mounts, or get around them.
    *("unshare", "setns", "mount", "umount", "umount2", "pivot_root", "chroot", "open_tree", "move_mount"),
    *("fsopen", "fsconfig", "fsmount", "fspick", "mount_setattr", "open_by_handle_at", "name_to_handle_at"),
    # These lead into large parts of the kernel, which exploits use and servers do not need.
    *("bpf", "perf_event_open", "userfaultfd", "fanotify_init", "add_key", "request_key", "keyctl"),
    *("modify_ldt", "move_pages", "migrate_pages", "uselib", "lookup_dcookie"),
    # These act on the machine as a whole.
    *("kexec_load", "kexec_file_load", "init_module", "finit_module", "delete_module", "reboot", "swapon", "swapoff"),
    *("syslog", "acct", "quotactl", "quotactl_fd", "settimeofday", "clock_settime", "iopl", "ioperm", "vhangup"),
)
# These calls fail with ENOSYS, as on an older kernel, so that programs fall back to older calls.
# clone3 is here because it takes its flags in memory, where a filter cannot read them.
_ABSENT_CALLS = ("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register")
# libseccomp before 2.5.5 does not know this call by name. Its number is the same everywhere but on Alpha and MIPS.
_NUMBERS_OF_NEW_CALLS = {"fchmodat2": 452}

# With any of these flags, `clone` makes a new namespace.
_NEW_NAMESPACE_FLAGS = {
    "CLONE_NEWNS": 0x00020000,
    "CLONE_NEWCGROUP": 0x02000000,
    "CLONE_NEWUTS": 0x04000000,
    "CLONE_NEWIPC": 0x08000000,
    "CLONE_NEWUSER": 0x10000000,
    "CLONE_NEWPID": 0x20000000,
    "CLONE_NEWNET": 0x40000000,
}
# With these requests, `ioctl` can type into a terminal.
_TERMINAL_INPUT_REQUESTS = (termios.TIOCSTI, termios.TIOCLINUX)
# With this bit in its mode, `fallocate` frees space.
_PUNCH_HOLE = 0x02
_LOWER_32_BITS = 0xFFFFFFFF
_ALLOWED_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)


def seccomp_program(*, setuid_rule: bool) -> bytes:
    """Return the filter, compiled for this machine, in the form that bwrap's `--seccomp` reads.

    With `setuid_rule`, it also enforces `boxd.backends.local.setuid`. A process that makes a call by the convention of
    another architecture is killed.
    """
    builder = _FilterBuilder(_import_seccomp())
    absent_calls = set(_ABSENT_CALLS)
    if setuid_rule:
        absent_calls.update(setuid.UNREADABLE_CALLS)

    builder.refuse_calls(_DENIED_CALLS, errno.EPERM)
    builder.refuse_calls(sorted(absent_calls), errno.ENOSYS)
    if setuid_rule:
        for call in setuid.MODE_CALLS:
            builder.refuse_setuid_modes(call)
    builder.refuse_new_namespaces()
    builder.refuse_terminal_input()
    builder.refuse_reserving_space()
    builder.refuse_other_socket_families()
    return builder.compile()


class _FilterBuilder:
    """A seccomp filter that is being put together. It allows every call at first, and each method adds refusals."""

    def __init__(self, seccomp: ModuleType) -> None:
        self._seccomp = seccomp
        self._filter = seccomp.SyscallFilter(seccomp.ALLOW)

    def refuse_calls(self, names: Iterable[str], error_number: int) -> None:
        """Refuse these calls whatever their arguments. Those that this architecture lacks are skipped."""
        for name in names:
            if self._number_of(name) is not None:
                self._refuse(name, error_number)

    def refuse_setuid_modes(self, call: setuid.ModeCall) -> None:
        """Refuse a call when it would give a file the setuid or the setgid bit."""
        number = self._number_of(call.name)
        if number is None:
            # This architecture has only the call's newer form, such as `openat` for `open`.
            return

        for bit in setuid.FORBIDDEN_BITS:
            mode_has_bit = self._has_bits(call.mode_at, bit)
            if call.flags_at is None:
                self._refuse(number, errno.EPERM, mode_has_bit)
            else:
                for flag in setuid.CREATING_FLAGS:
                    self._refuse(number, errno.EPERM, mode_has_bit, self._has_bits(call.flags_at, flag))

    def refuse_new_namespaces(self) -> None:
        """Refuse `clone` when it would make a namespace."""
        # On s390, the first two arguments of `clone` are swapped.
        flags_at = 1 if os.uname().machine.startswith("s390") else 0
        for flag in _NEW_NAMESPACE_FLAGS.values():
            self._refuse("clone", errno.EPERM, self._has_bits(flags_at, flag))

    def refuse_terminal_input(self) -> None:
        """Refuse `ioctl` when it would type into a terminal."""
        for request in _TERMINAL_INPUT_REQUESTS:
            # The kernel ignores the upper half of a request, so the filter must ignore it too.
            is_the_request = self._seccomp.Arg(1, self._seccomp.MASKED_EQ, _LOWER_32_BITS, request)
            self._refuse("ioctl", errno.EPERM, is_the_request)

    def refuse_reserving_space(self) -> None:
        """Refuse `fallocate` unless it frees space, as a file system does that lacks the call.

        One call could take a whole disk faster than anything can measure it. Programs then write instead.
        """
        self._refuse("fallocate", errno.EOPNOTSUPP, self._seccomp.Arg(1, self._seccomp.MASKED_EQ, _PUNCH_HOLE, 0))

    def refuse_other_socket_families(self) -> None:
        """Refuse to make a socket of any family but the allowed ones."""
        # A rule can compare an argument only once. So one rule refuses all that is above the highest allowed family,
        # and each refused family below it has a rule of its own.
        highest = max(_ALLOWED_SOCKET_FAMILIES)
        for call in ("socket", "socketpair"):
            self._refuse(call, errno.EAFNOSUPPORT, self._seccomp.Arg(0, self._seccomp.GT, highest))
            for family in range(highest):
                if family not in _ALLOWED_SOCKET_FAMILIES:
                    self._refuse(call, errno.EAFNOSUPPORT, self._seccomp.Arg(0, self._seccomp.EQ, family))

    def compile(self) -> bytes:
        """Return the filter as a BPF program."""
        with tempfile.TemporaryFile() as file:
            self._filter.export_bpf(file)
            file.seek(0)
            return file.read()

    def _refuse(self, call: str | int, error_number: int, *conditions: Any) -> None:
        """Make a call fail with this error when its arguments meet all the conditions."""
        self._filter.add_rule(self._seccomp.ERRNO(error_number), call, *conditions)

    def _has_bits(self, position: int, bits: int) -> Any:
        """Return the condition that the argument at this position has all of these bits set."""
        return self._seccomp.Arg(position, self._seccomp.MASKED_EQ, bits, bits)

    def _number_of(self, name: str) -> int | None:
        """Return the number of a call, or None if this architecture lacks it."""
        number: int = self._seccomp.resolve_syscall(self._seccomp.Arch.NATIVE, name)
        return number if number >= 0 else _NUMBERS_OF_NEW_CALLS.get(name)


def _import_seccomp() -> ModuleType:
    """Import pyseccomp. That loads libseccomp, which a daemon that uses Docker must not need, so it is done late."""
    try:
        import pyseccomp
    except RuntimeError:
        raise BackendUnavailableError(
            "libseccomp is missing, and the bubblewrap backend needs it.",
            "Install it with the system's package manager, like `sudo apt-get install libseccomp2`.",
        ) from None
    module: ModuleType = pyseccomp
    return module
