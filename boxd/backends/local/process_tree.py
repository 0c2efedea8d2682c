"""A process on this host, and all its descendants."""

import contextlib

import psutil

from boxd.backends import Usage


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._head: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._head = psutil.Process(pid)  # It tells this process from a later one with the same pid.

    def members(self) -> list[psutil.Process]:
        """The head comes first. This reads every process on the host."""
        with contextlib.suppress(psutil.Error):
            if self._head:
                return [self._head, *self._head.children(recursive=True)]
        return []

    def kill_head(self) -> None:
        send_signal([self._head] if self._head else [], 9)

    def head_lives(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(self._head and self._head.is_running() and self._head.status() != psutil.STATUS_ZOMBIE)
        return False

    def usage(self) -> Usage | None:
        members = self.members()
        return measure(members) if members else None


def measure(processes: list[psutil.Process]) -> Usage:
    cpu, memory = 0.0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
    return Usage(cpu, memory)


def send_signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
