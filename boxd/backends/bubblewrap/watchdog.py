"""Enforces limits without cgroups: it measures each sandbox often, pauses one over its CPU share, and kills one over
its memory or pids. A sandbox can overshoot between two measurements."""

import contextlib
import logging
import os
import re
import signal
import threading
import time
from pathlib import Path

import psutil

from boxd.backends import LimitsHit
from boxd.backends.local.process_tree import ProcessTree, measure, send_signal
from boxd.model.config import MEGABYTE
from boxd.policy.plan import Limits

logger = logging.getLogger("boxd")

_INTERVAL_SEC = 0.2
# Room for the others that the kernel counts with a sandbox, such as the processes that share its kept HOME.
_THREADS_OF_THE_SAME_USER = 8192
# The kernel counts a user's processes apart in each user namespace from this release on.
_COUNTS_BY_NAMESPACE = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14)


class Watchdog:
    name = "watchdog"

    def __init__(self) -> None:
        self._watches: set[_Watch] = set()
        self._closing = threading.Event()
        # A thread, so that a server which keeps the event loop busy is still watched.
        self._thread = threading.Thread(target=self._patrol, daemon=True)
        self._thread.start()

    def confine(self, sandbox: ProcessTree, limits: Limits, *, own_user: bool) -> "_Watch":
        # A fork bomb is quicker than any watchdog. Above the limit, so that it is the watchdog that tells why.
        is_counted_alone = own_user or (os.geteuid() and _COUNTS_BY_NAMESPACE)
        most = limits.pids_limit + (256 if is_counted_alone else _THREADS_OF_THE_SAME_USER)
        with contextlib.suppress(psutil.Error):  # The user's own limit is lower.
            psutil.Process(sandbox.pid).rlimit(psutil.RLIMIT_NPROC, (most, most))
        watch = _Watch(sandbox, limits, self._watches)
        self._watches.add(watch)
        return watch

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _patrol(self) -> None:
        while not self._closing.wait(_INTERVAL_SEC):
            for watch in self._watches.copy():
                try:
                    watch.check()
                except Exception:
                    logger.exception("A sandbox could not be measured, so it is killed")
                    watch.sandbox.kill_head()


class _Watch:
    def __init__(self, sandbox: ProcessTree, limits: Limits, watches: "set[_Watch]") -> None:
        self.sandbox = sandbox
        self._limits = limits
        self._watches = watches
        self._root = f"/proc/{sandbox.pid}/root"
        self._listing: list[str] | None = None
        self._members: list[psutil.Process] = []
        self._hit = LimitsHit()
        self._measured_at, self._cpu_used = time.monotonic(), 0.0
        self._cpu_credit = limits.cpus * _INTERVAL_SEC

    def end(self) -> LimitsHit:
        self._watches.discard(self)
        return self._hit

    def check(self) -> None:
        self._find_members()
        usage, threads = measure(self._members), 0
        for member in self._members:
            with contextlib.suppress(psutil.Error):
                threads += member.num_threads()
        room = self._limits.memory_mb * MEGABYTE - self._scratch_bytes()
        # Resident sizes are quick to read, but count a page once for each process that has it.
        hit = LimitsHit(
            memory=usage.memory_bytes > room and sum(map(_own_bytes, self._members)) > room,
            pids=threads > self._limits.pids_limit,
        )
        if hit.memory or hit.pids:
            self._hit = hit
            self.sandbox.kill_head()
        else:
            self._throttle(usage.cpu_seconds)

    def _find_members(self) -> None:
        """Finding them reads every process on the host, so it is done only when the sandbox's own list has changed."""
        listing = None
        with contextlib.suppress(OSError):
            listing = os.listdir(f"{self._root}/proc")
        if listing is None or listing != self._listing:
            self._listing, self._members = listing, self.sandbox.members()

    def _scratch_bytes(self) -> int:
        used = 0
        with contextlib.suppress(OSError):
            # Until bwrap has changed its root, these are the host's directories.
            if os.stat(self._root).st_dev != os.stat("/").st_dev:
                used = sum(psutil.disk_usage(f"{self._root}{path}").used for path in ("/tmp", "/dev/shm"))
        return used

    def _throttle(self, cpu_used: float) -> None:
        now, was_paused = time.monotonic(), self._cpu_credit < 0
        earned, spent = (now - self._measured_at) * self._limits.cpus, max(cpu_used - self._cpu_used, 0)
        self._measured_at, self._cpu_used = now, cpu_used
        self._cpu_credit = min(self._cpu_credit + earned - spent, self._limits.cpus * _INTERVAL_SEC)
        if self._cpu_credit < 0 or was_paused:
            send_signal(self._members[1:], signal.SIGSTOP if self._cpu_credit < 0 else signal.SIGCONT)


def _own_bytes(process: psutil.Process) -> int:
    """Its share of the memory that no file backs."""
    with contextlib.suppress(OSError):
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        if "Pss_Anon" in rollup:
            return 1024 * sum(map(int, re.findall(r"^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", rollup, re.MULTILINE)))
    return measure([process]).memory_bytes
