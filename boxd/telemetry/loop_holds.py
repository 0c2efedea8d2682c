"""Measures for how long the event loop is held, during which every client waits."""

import asyncio
import time

from prometheus_client import CollectorRegistry, Gauge, Histogram

_TICK_SEC = 0.005
# The ticks stop after this many of them with nothing going on, so that an idle daemon is never woken.
_QUIET_TICKS = 300
# A tick alone takes far less of the CPU than this, so more shows that the loop has done other work.
_WORK_CPU_SEC = 0.002
_BUCKETS = (0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 5)


class LoopHolds:
    """A timer that ticks every few milliseconds while the daemon is busy, and records the time between its ticks.

    A hold falls between two ticks, so it is never recorded as shorter than it was.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        self._holds = Histogram(
            "boxd_loop_hold_seconds",
            "Time between two ticks of a 5 ms timer, while the daemon is busy.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self._cpu = Histogram(
            "boxd_loop_hold_cpu_seconds",
            "The part of that time in which the event loop had a CPU.",
            buckets=_BUCKETS,
            registry=registry,
        )
        longest = Gauge("boxd_loop_hold_max_seconds", "The longest such time so far.", registry=registry)
        longest.set_function(lambda: self._longest_sec)

        # How many requests and calls are running. The ticks go on for as long as any is.
        self.running = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._longest_sec = 0.0
        self._ticks_left = 0
        self._last_tick = 0.0
        self._last_cpu = 0.0

    def start(self) -> None:
        """Begin to measure the running loop. Until this is called, `wake` does nothing."""
        self._loop = asyncio.get_running_loop()
        self.wake()

    def wake(self) -> None:
        """Note that the daemon has work to do."""
        if self._loop is None:
            return
        if not self._ticks_left:
            self._last_tick = time.monotonic()
            self._last_cpu = time.thread_time()
            self._loop.call_later(_TICK_SEC, self._tick)
        self._ticks_left = _QUIET_TICKS

    def _tick(self) -> None:
        now = time.monotonic()
        cpu = time.thread_time()
        held_sec = now - self._last_tick
        cpu_sec = cpu - self._last_cpu
        self._last_tick = now
        self._last_cpu = cpu

        self._holds.observe(held_sec)
        self._cpu.observe(cpu_sec)
        self._longest_sec = max(self._longest_sec, held_sec)

        is_busy = self.running or cpu_sec > _WORK_CPU_SEC
        self._ticks_left = _QUIET_TICKS if is_busy else self._ticks_left - 1
        if self._ticks_left:
            asyncio.get_running_loop().call_later(_TICK_SEC, self._tick)
