"""The seccomp profile of a session's container: the system calls that a server may make.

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

# Each purpose's calls, apart from those whose arguments are checked below.
_ALLOWED = {
    "opening and closing": "close close_range dup dup2 dup3 fcntl flock ioctl pipe pipe2 memfd_create",
    "reading and writing": """
        read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek
        sendfile copy_file_range splice tee vmsplice truncate ftruncate fallocate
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
# These answer ENOSYS, so that programs fall back to older calls. A filter cannot read clone3's flags.
_ABSENT = ("clone3", "cachestat", "memfd_secret", "io_uring_setup", "io_uring_enter", "io_uring_register")
_ARCHITECTURES = ("X86_64", "AARCH64", "ARM", "S390X")
# Mount, cgroup, UTS, IPC, user, pid and network.
_NEW_NAMESPACE_FLAGS = 0x7E020000
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
# Plain Linux, and the value that only asks. Other values switch off protections such as address randomisation.
_PERSONALITIES = (0, 0xFFFFFFFF)


@functools.cache
def profile(*, setuid_rule: bool, openat2: bool) -> str:
    """As the engine takes it, after `seccomp=`. `openat2` allows that call, which is a way around the setuid rule."""
    rules = [{"names": names.split(), "action": "SCMP_ACT_ALLOW"} for names in _ALLOWED.values()]
    rules += _checked_calls()
    rules += _mode_calls(setuid_rule)
    missing = {*_ABSENT, *setuid.UNREADABLE_CALLS}
    if openat2:
        missing.remove("openat2")
        rules.append({"names": ["openat2"], "action": "SCMP_ACT_ALLOW"})
    absent = {"names": sorted(missing), "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS}
    # The engine picks its own machine's. Only for one that is named does an older runc answer ENOSYS, and not EPERM,
    # to the calls that are newer than this list.
    machines = [{"architecture": f"SCMP_ARCH_{name}"} for name in _ARCHITECTURES]
    return json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "archMap": machines, "syscalls": [*rules, absent]})


def _checked_calls() -> list[dict[str, Any]]:
    """A call that has several rules is allowed if any of them holds."""
    flags_at = 1 if os.uname().machine.startswith("s390") else 0
    rules = [_allow_without("clone", flags_at, _NEW_NAMESPACE_FLAGS)]
    for family in _SOCKET_FAMILIES:
        rules.append(_allow_with("socket", 0, family))
        rules.append(_allow_with("socketpair", 0, family))
    rules += [_allow_with("personality", 0, value) for value in _PERSONALITIES]
    return rules


def _mode_calls(setuid_rule: bool) -> list[dict[str, Any]]:
    if not setuid_rule:
        return [{"names": [call.name for call in setuid.MODE_CALLS], "action": "SCMP_ACT_ALLOW"}]
    rules = []
    for call in setuid.MODE_CALLS:
        rules.append(_allow_without(call.name, call.mode_at, sum(setuid.FORBIDDEN_BITS)))
        if call.flags_at is not None:
            rules.append(_allow_without(call.name, call.flags_at, sum(setuid.CREATING_FLAGS)))
    return rules


def _allow_without(name: str, position: int, bits: int) -> dict[str, Any]:
    condition = {"index": position, "op": "SCMP_CMP_MASKED_EQ", "value": bits, "valueTwo": 0}
    return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [condition]}


def _allow_with(name: str, position: int, value: int) -> dict[str, Any]:
    condition = {"index": position, "op": "SCMP_CMP_EQ", "value": value}
    return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [condition]}
