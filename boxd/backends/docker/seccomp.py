"""Builds the seccomp profile of a session's container, which lists the system calls that a server may make.

A profile replaces the engine's default instead of adding to it. So this one allows nothing that the default refuses to
a container without capabilities, and it also holds the rule in `boxd.backends.local.setuid`.

The engine skips a name that this machine's architecture or its libseccomp does not have. A call by another
architecture's convention, such as a 32-bit call on x86-64, kills the caller.
"""

import errno
import functools
import json
import os
import socket
from typing import Any

from boxd.backends.local import setuid

# One entry in a profile's list of system calls. A call that has several rules is allowed if any of them holds.
_Rule = dict[str, Any]

# These calls are allowed with any arguments. The keys only group them for the reader.
_ALLOWED_CALLS = {
    "opening and closing": "close close_range dup dup2 dup3 fcntl flock ioctl pipe pipe2 memfd_create",
    "reading and writing": """
        read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek
        sendfile copy_file_range splice tee vmsplice truncate ftruncate
    """,
    "caching and flushing": "fsync fdatasync sync syncfs sync_file_range fadvise64 readahead",
    "asynchronous reading and writing": "io_setup io_submit io_getevents io_pgetevents io_cancel io_destroy",
    "names and directories": """
        getcwd chdir fchdir getdents getdents64 mkdir mkdirat rmdir
        link linkat symlink symlinkat readlink readlinkat rename renameat renameat2 unlink unlinkat
    """,
    "facts about files": "stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2",
    "owners and times of files": "umask chown lchown fchown fchownat utime utimes futimesat utimensat",
    "extended attributes": """
        getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
        setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
    """,
    "watching files": "inotify_init inotify_init1 inotify_add_watch inotify_rm_watch",
    "waiting for events": """
        select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
        eventfd eventfd2
    """,
    "memory": """
        brk mmap mremap munmap mprotect madvise mincore msync remap_file_pages membarrier
        mlock mlock2 mlockall munlock munlockall
    """,
    "starting and ending processes": "fork vfork execve execveat wait4 waitid exit exit_group pidfd_open",
    "threads": "gettid set_tid_address futex futex_waitv set_robust_list get_robust_list rseq",
    "process groups": "getpid getppid getpgrp getpgid setpgid getsid setsid",
    "users and groups": """
        getuid geteuid getresuid getgid getegid getresgid getgroups capget
        setuid setreuid setresuid setfsuid setgid setregid setresgid setfsgid setgroups capset
    """,
    "signals": """
        kill tkill tgkill pidfd_send_signal rt_sigqueueinfo rt_tgsigqueueinfo
        rt_sigaction rt_sigprocmask rt_sigpending sigaltstack rt_sigreturn restart_syscall
        pause rt_sigsuspend rt_sigtimedwait signalfd signalfd4
    """,
    "clocks and timers": """
        time gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep alarm getitimer setitimer
        timer_create timer_settime timer_gettime timer_getoverrun timer_delete
        timerfd_create timerfd_settime timerfd_gettime adjtimex clock_adjtime
    """,
    "scheduling": """
        sched_yield getcpu sched_getaffinity sched_setaffinity getpriority setpriority ioprio_get ioprio_set
        sched_getscheduler sched_setscheduler sched_getparam sched_setparam sched_getattr sched_setattr
        sched_get_priority_min sched_get_priority_max sched_rr_get_interval
    """,
    "limits and usage": "getrlimit setrlimit prlimit64 getrusage times",
    "facts about the machine": "uname sysinfo getrandom",
    "sockets": """
        bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
        sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg
    """,
    "messages, semaphores and shared memory": """
        msgget msgsnd msgrcv msgctl semget semop semtimedop semctl shmget shmat shmdt shmctl
        mq_open mq_timedsend mq_timedreceive mq_notify mq_getsetattr mq_unlink
    """,
    "a process restricting itself": "prctl seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self",
    "debuggers and crash reporters, among one user's processes": "ptrace",
    "x86 alone": "arch_prctl get_thread_area set_thread_area",
    "ARM and RISC-V alone": "set_tls cacheflush arm_fadvise64_64 sync_file_range2 riscv_flush_icache",
    "the wider forms that a 32-bit machine uses": """
        mmap2 _llseek _newselect fcntl64 sendfile64 truncate64 ftruncate64 fadvise64_64 ugetrlimit sigreturn send recv
        stat64 lstat64 fstat64 fstatat64 statfs64 fstatfs64 chown32 lchown32 fchown32
        getuid32 geteuid32 getresuid32 getgid32 getegid32 getresgid32 getgroups32
        setuid32 setreuid32 setresuid32 setfsuid32 setgid32 setregid32 setresgid32 setfsgid32 setgroups32
        clock_gettime64 clock_getres_time64 clock_nanosleep_time64 timer_gettime64 timer_settime64
        timerfd_gettime64 timerfd_settime64 futex_time64 ppoll_time64 pselect6_time64 utimensat_time64
        recvmmsg_time64 rt_sigtimedwait_time64 semtimedop_time64
    """,
}

# These answer ENOSYS, as on an older kernel, so that programs fall back to older calls. clone3 is among them because
# it takes its flags in memory, where a filter cannot read them.
_ABSENT_CALLS = ("clone3", "cachestat", "memfd_secret", "io_uring_setup", "io_uring_enter", "io_uring_register")

# The engine picks its own machine's architecture from these. For a call that is newer than the profile, an older runc
# answers ENOSYS only on an architecture that is named. Elsewhere it answers EPERM, and programs do not fall back.
_ARCHITECTURES = ("X86_64", "AARCH64", "ARM", "S390X")

# These are the flags with which `clone` makes a new mount, cgroup, UTS, IPC, user, pid or network namespace.
_NEW_NAMESPACE_FLAGS = 0x7E020000
# With this bit in its mode, `fallocate` frees space.
_PUNCH_HOLE = 0x02
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
# The first value selects plain Linux, and the second only asks for the current one. Other values would switch off
# protections such as address randomisation.
_PERSONALITIES = (0, 0xFFFFFFFF)


@functools.cache
def profile(*, setuid_rule: bool, openat2: bool) -> str:
    """Build the profile, as the JSON text that the engine takes after `seccomp=`.

    With `setuid_rule`, a call that would make a setuid or setgid file is refused. With `openat2`, that call is allowed,
    although it is a way around the setuid rule.
    """
    rules = [_allow(names.split()) for names in _ALLOWED_CALLS.values()]
    rules += _argument_rules()
    rules += _fallocate_rules()

    if setuid_rule:
        rules += _setuid_rules()
    else:
        rules.append(_allow([call.name for call in setuid.MODE_CALLS]))

    absent_calls = {*_ABSENT_CALLS, *setuid.UNREADABLE_CALLS}
    if openat2:
        absent_calls.remove("openat2")
        rules.append(_allow(["openat2"]))
    rules.append({"names": sorted(absent_calls), "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS})

    architectures = [{"architecture": f"SCMP_ARCH_{name}"} for name in _ARCHITECTURES]
    return json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "archMap": architectures, "syscalls": rules})


def _argument_rules() -> list[_Rule]:
    """Return the rules for the calls that are harmless only with certain arguments."""
    # On s390, the first two arguments of `clone` are swapped.
    clone_flags_at = 1 if os.uname().machine.startswith("s390") else 0
    rules = [_allow_without_bits("clone", position=clone_flags_at, bits=_NEW_NAMESPACE_FLAGS)]

    for family in _SOCKET_FAMILIES:
        rules.append(_allow_with_value("socket", position=0, value=family))
        rules.append(_allow_with_value("socketpair", position=0, value=family))
    for personality in _PERSONALITIES:
        rules.append(_allow_with_value("personality", position=0, value=personality))
    return rules


def _fallocate_rules() -> list[_Rule]:
    """Return the rules that refuse `fallocate` unless it frees space, as a file system does that lacks the call.

    One call could take a whole disk faster than anything can measure it. Programs then write instead.
    """
    frees_space = {"index": 1, "op": "SCMP_CMP_MASKED_EQ", "value": _PUNCH_HOLE, "valueTwo": _PUNCH_HOLE}
    takes_space = {**frees_space, "valueTwo": 0}
    return [
        {**_allow(["fallocate"]), "args": [frees_space]},
        {"names": ["fallocate"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.EOPNOTSUPP, "args": [takes_space]},
    ]


def _setuid_rules() -> list[_Rule]:
    """Return the rules that allow a call which takes a file mode, unless it would make a setuid or setgid file."""
    rules = []
    for call in setuid.MODE_CALLS:
        rules.append(_allow_without_bits(call.name, position=call.mode_at, bits=sum(setuid.FORBIDDEN_BITS)))
        # An `open` that creates no file ignores its mode, so it is allowed whatever that argument holds.
        if call.flags_at is not None:
            rules.append(_allow_without_bits(call.name, position=call.flags_at, bits=sum(setuid.CREATING_FLAGS)))
    return rules


def _allow(names: list[str]) -> _Rule:
    """Return a rule that allows these calls with any arguments."""
    return {"names": names, "action": "SCMP_ACT_ALLOW"}


def _allow_without_bits(name: str, *, position: int, bits: int) -> _Rule:
    """Return a rule that allows a call if its argument at `position` has none of these bits."""
    # The engine masks the argument with `value`, and compares the result with `valueTwo`.
    condition = {"index": position, "op": "SCMP_CMP_MASKED_EQ", "value": bits, "valueTwo": 0}
    return {**_allow([name]), "args": [condition]}


def _allow_with_value(name: str, *, position: int, value: int) -> _Rule:
    """Return a rule that allows a call if its argument at `position` has this value."""
    condition = {"index": position, "op": "SCMP_CMP_EQ", "value": value}
    return {**_allow([name]), "args": [condition]}
