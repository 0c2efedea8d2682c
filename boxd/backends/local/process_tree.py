"""Finds, measures and signals the processes of a sandbox, from the host. Any of them may exit at any moment."""

import contextlib
import signal
from collections.abc import Iterable

import psutil

from boxd.backends import Usage


class ProcessTree:
    """A process on this host, called the *head*, together with all of its descendants."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        # psutil notes when the process started, and so never takes a later process with the same pid for it.
        self._head: psutil.Process | None
        try:
            self._head = psutil.Process(pid)
        except psutil.Error:
            self._head = None

    def members(self) -> list[psutil.Process]:
        """Return the head and then its descendants, or nothing if the head is gone.

        This reads every process on the host, so call it in a thread.
        """
        if self._head is None:
            return []
        try:
            return [self._head, *self._head.children(recursive=True)]
        except psutil.Error:
            return []

    def kill_head(self) -> None:
        """Kill the head. If it is the first process of a pid namespace, the kernel then kills all the rest."""
        if self._head is not None:
            send_signal([self._head], signal.SIGKILL)

    def is_head_alive(self) -> bool:
        """Return whether the head has yet to exit."""
        if self._head is None:
            return False
        try:
            return self._head.is_running() and self._head.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def usage(self) -> Usage | None:
        """Measure all the members, or return None if they are gone. Call it in a thread."""
        members = self.members()
        return measure(members) if members else None


def measure(processes: Iterable[psutil.Process]) -> Usage:
    """Add up the CPU time and the resident memory of these processes, skipping those that are gone.

    The CPU time of a process includes that of the children which it has waited for.
    """
    cpu_seconds = 0.0
    memory_bytes = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            memory_bytes += process.memory_info().rss
    return Usage(cpu_seconds, memory_bytes)


def send_signal(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    """Send a signal to each of these processes, skipping those that are gone."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
