"""Enforces limits where the daemon may not make cgroups.

A thread measures each sandbox several times a second. It pauses one that is over its share of the CPU, and kills one
that is over its limit on memory or on pids. A sandbox can overshoot between two measurements.
"""

import contextlib
import logging
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from boxd.backends import LimitsHit
from boxd.backends.local.process_tree import ProcessTree, measure, send_signal
from boxd.model.config import MEGABYTE
from boxd.policy.plan import Limits

logger = logging.getLogger("boxd")

_INTERVAL_SEC = 0.2

# The kernel's cap on threads lies this far above a sandbox's limit, so that the watchdog sees the limit passed and can
# report it.
_THREAD_MARGIN = 256
# The margin is wider if the kernel counts other processes with the sandbox's, such as those that share its kept HOME.
_THREAD_MARGIN_FOR_A_SHARED_USER = 8192
# From this release on, Linux counts a user's processes separately in each user namespace.
_FIRST_LINUX_TO_COUNT_BY_NAMESPACE = (5, 14)

# The files in these directories of a sandbox are kept in memory.
_SCRATCH_DIRECTORIES = ("/tmp", "/dev/shm")
# The kernel needs about this much memory for a file there, even an empty one.
_BYTES_FOR_A_FILE = 1024
# These lines of /proc/PID/smaps_rollup give a process's share of the memory that no file backs, in KiB.
_ANONYMOUS_MEMORY_LINE = re.compile(r"^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", re.MULTILINE)


class Watchdog:
    """The `Enforcer` that measures sandboxes itself. Call `start` before anything else."""

    name = "watchdog"

    def __init__(self) -> None:
        self._watched: set[_WatchedSandbox] = set()
        self._closing = threading.Event()
        # A server can keep the event loop busy, and must be watched even then. So this is a thread, and not a task.
        self._thread = threading.Thread(target=self._check_until_closed, daemon=True)

    def start(self) -> None:
        """Start the thread that measures the sandboxes."""
        self._thread.start()

    def confine(self, sandbox: ProcessTree, limits: Limits, *, own_user: bool) -> "_WatchedSandbox":
        """Watch a sandbox from now on."""
        _cap_threads(sandbox.pid, limits, own_user=own_user)
        watched = _WatchedSandbox(sandbox, limits, on_end=self._watched.discard)
        self._watched.add(watched)
        return watched

    def close(self) -> None:
        """Stop the thread, and wait for it."""
        self._closing.set()
        self._thread.join()

    def _check_until_closed(self) -> None:
        while not self._closing.wait(_INTERVAL_SEC):
            # Other threads change the set meanwhile.
            for watched in self._watched.copy():
                try:
                    watched.check()
                except Exception:
                    logger.exception("A sandbox could not be measured, so it is killed")
                    watched.sandbox.kill_head()


class _CpuBudget:
    """The CPU time that a sandbox may still use. It earns `cpus` seconds each second, and can save up very little."""

    def __init__(self, cpus: float) -> None:
        self._cpus = cpus
        self._max_balance_sec = cpus * _INTERVAL_SEC
        self._balance_sec = self._max_balance_sec
        self._updated_at = time.monotonic()
        self._used_sec = 0.0

    @property
    def is_overdrawn(self) -> bool:
        """Whether the sandbox has used more than it has earned."""
        return self._balance_sec < 0

    def update(self, used_sec: float) -> None:
        """Bring the balance up to date, given all the CPU time that the sandbox has used so far."""
        now = time.monotonic()
        earned_sec = (now - self._updated_at) * self._cpus
        # The total can fall when a process exits, and that earns nothing.
        spent_sec = max(used_sec - self._used_sec, 0)

        self._balance_sec = min(self._balance_sec + earned_sec - spent_sec, self._max_balance_sec)
        self._updated_at = now
        self._used_sec = used_sec


class _WatchedSandbox:
    """One sandbox that the watchdog measures, which is its `Confinement`."""

    def __init__(self, sandbox: ProcessTree, limits: Limits, on_end: Callable[["_WatchedSandbox"], None]) -> None:
        self.sandbox = sandbox
        self._limits = limits
        self._on_end = on_end
        self._cpu_budget = _CpuBudget(limits.cpus)
        self._limits_hit = LimitsHit()
        # The sandbox's root directory, as the daemon reaches it.
        self._root = f"/proc/{sandbox.pid}/root"
        # The sandbox's processes, and what its own /proc listed when they were found.
        self._members: list[psutil.Process] = []
        self._proc_listing: list[str] | None = None

    def limits_hit(self) -> LimitsHit:
        """Return the limits for which it was killed."""
        return self._limits_hit

    def end(self) -> LimitsHit:
        """Stop watching the sandbox, and return the limits for which it was killed."""
        self._on_end(self)
        return self._limits_hit

    def check(self) -> None:
        """Measure the sandbox once, and kill, pause or resume it as its limits demand."""
        self._refresh_members()
        usage = measure(self._members)
        is_over_pids = self._count_threads() > self._limits.pids_limit
        is_over_memory = self._is_over_memory(usage.memory_bytes)

        if is_over_memory or is_over_pids:
            self._limits_hit = LimitsHit(memory=is_over_memory, pids=is_over_pids)
            self.sandbox.kill_head()
        else:
            self._throttle(usage.cpu_seconds)

    def _refresh_members(self) -> None:
        # Finding the members reads every process on the host, so it is done only when the sandbox's /proc has changed.
        try:
            listing = os.listdir(f"{self._root}/proc")
        except OSError:
            listing = None

        if listing is None or listing != self._proc_listing:
            self._members = self.sandbox.members()
            self._proc_listing = listing

    def _count_threads(self) -> int:
        threads = 0
        for member in self._members:
            with contextlib.suppress(psutil.Error):
                threads += member.num_threads()
        return threads

    def _is_over_memory(self, resident_bytes: int) -> bool:
        allowed_bytes = self._limits.memory_mb * MEGABYTE - self._scratch_bytes()
        # Resident sizes are quick to read, but count a shared page once for each process that has it. So they can only
        # show that the sandbox is within its limit. Otherwise the slower and exact measure decides.
        if resident_bytes <= allowed_bytes:
            return False
        return sum(_anonymous_bytes(member) for member in self._members) > allowed_bytes

    def _scratch_bytes(self) -> int:
        """Return the memory that the sandbox's temporary files take."""
        try:
            # Until bwrap has changed its root, these paths lead to the host's directories.
            if os.stat(self._root).st_dev == os.stat("/").st_dev:
                return 0
            return sum(_bytes_in_memory(self._root + path) for path in _SCRATCH_DIRECTORIES)
        except OSError:
            return 0

    def _throttle(self, cpu_used_sec: float) -> None:
        """Keep the sandbox paused for as long as it has used more than its share of the CPU."""
        was_paused = self._cpu_budget.is_overdrawn
        self._cpu_budget.update(cpu_used_sec)

        all_but_the_head = self._members[1:]
        if self._cpu_budget.is_overdrawn:
            send_signal(all_but_the_head, signal.SIGSTOP)
        elif was_paused:
            send_signal(all_but_the_head, signal.SIGCONT)


def _bytes_in_memory(directory: str) -> int:
    """Return what a file system in memory takes, for its files' content and for the files themselves."""
    status = os.statvfs(directory)
    content_bytes = (status.f_blocks - status.f_bfree) * status.f_frsize
    return content_bytes + (status.f_files - status.f_ffree) * _BYTES_FOR_A_FILE


def _cap_threads(pid: int, limits: Limits, *, own_user: bool) -> None:
    """Have the kernel cap the threads of a sandbox's user, because a fork bomb is quicker than any watchdog."""
    has_user_namespace = os.geteuid() != 0
    is_counted_alone = own_user or (has_user_namespace and _linux_release() >= _FIRST_LINUX_TO_COUNT_BY_NAMESPACE)
    margin = _THREAD_MARGIN if is_counted_alone else _THREAD_MARGIN_FOR_A_SHARED_USER
    cap = limits.pids_limit + margin

    # This fails if the user's own limit is lower, and that limit then serves.
    with contextlib.suppress(psutil.Error):
        psutil.Process(pid).rlimit(psutil.RLIMIT_NPROC, (cap, cap))


def _linux_release() -> tuple[int, ...]:
    """Return the kernel's major and minor version."""
    numbers = re.findall(r"\d+", os.uname().release)
    return tuple(int(number) for number in numbers[:2])


def _anonymous_bytes(process: psutil.Process) -> int:
    """Return a process's share of the memory that no file backs, or its resident size if the kernel does not tell."""
    with contextlib.suppress(OSError):
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        if "Pss_Anon" in rollup:
            kibibytes = sum(int(size) for size in _ANONYMOUS_MEMORY_LINE.findall(rollup))
            return kibibytes * 1024
    return measure([process]).memory_bytes
