"""The result of a measurement, and the functions that make measurements fair."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.clients import Client

_QUIET_CPU_PERCENT = 10
# The daemon replaces a warm process after a pause of 0.2 s, so the machine must be quiet for longer than that.
_QUIET_SEC = 0.3
_QUIET_TIMEOUT_SEC = 30


@dataclass(frozen=True)
class Result:
    """One row of the report: what was measured, boxd's value, and what that is compared with."""

    measure: str
    unit: str
    value: float
    # With a baseline, the target is for the ratio of the two values. Without one, it is for `value` itself.
    target: float | None = None
    baseline_name: str | None = None
    baseline_value: float | None = None
    higher_is_better: bool = False

    @property
    def score(self) -> float:
        """The number that the target applies to."""
        if self.baseline_value is None:
            return self.value
        return self.value / self.baseline_value

    @property
    def share_of_target(self) -> float:
        """How much of what the target allows is used. Lower is better, and 1 is exactly on target."""
        if self.higher_is_better:
            return self.target / self.score
        return self.score / self.target

    @property
    def meets_target(self) -> bool:
        return self.share_of_target <= 1


def measure_in_turns(
    rounds: int, contenders: Mapping[Any, Callable[[], float | list[float]]], *, wait_for_quiet: bool = False
) -> dict[Any, float]:
    """Call each contender once in each round, and return the median of the samples that each one gave.

    The order rotates from round to round. An extra round at the start only warms up, and is not counted.
    """
    names = list(contenders)
    samples = {name: [] for name in names}

    for round_number in range(rounds + 1):
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            if wait_for_quiet:
                wait_until_quiet()
            measured = contenders[name]()
            if round_number > 0:
                samples[name] += measured if isinstance(measured, list) else [measured]

    return {name: statistics.median(values) for name, values in samples.items()}


def wait_until_quiet() -> None:
    """Wait until the machine is idle, so that a measurement does not compete with the cleanup after the last one."""
    deadline = time.monotonic() + _QUIET_TIMEOUT_SEC
    while psutil.cpu_percent(_QUIET_SEC) > _QUIET_CPU_PERCENT:
        assert time.monotonic() < deadline, "The machine is busy with something else."


def time_first_result(connect: Callable[[], Client]) -> float:
    """Return how many milliseconds it takes to connect, do the handshake and call a tool."""
    began = time.perf_counter()
    client = connect()
    client.get_first_result()
    elapsed_sec = time.perf_counter() - began

    client.close()
    return elapsed_sec * 1000
