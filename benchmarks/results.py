"""What is measured, and how contenders take turns."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.clients import Client


@dataclass(frozen=True)
class Result:
    measure: str
    unit: str
    ours: float
    # None for a figure that has no target.
    bound: float | None = None
    # Without a rival, the bound is on our own figure.
    rival: str | None = None
    theirs: float | None = None
    is_a_floor: bool = False

    @property
    def figure(self) -> float:
        return self.ours if self.theirs is None else self.ours / self.theirs

    @property
    def share(self) -> float:
        """Of what the target allows. It holds up to 1."""
        return self.bound / self.figure if self.is_a_floor else self.figure / self.bound


def in_turns(
    rounds: int, contenders: Mapping[Any, Callable[[], float | list[float]]], *, is_quiet: bool = False
) -> dict[Any, float]:
    """The median of all that each one's function gives. The order turns, and the first round only warms up."""
    names, samples = list(contenders), {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if is_quiet:
                until_quiet()
            found = contenders[name]()
            samples[name] += (found if isinstance(found, list) else [found]) if number else []
    return {name: statistics.median(found) for name, found in samples.items()}


def until_quiet() -> None:
    """So that no start competes with another's aftermath. A warm process is replaced after a pause of 0.2 s."""
    deadline = time.monotonic() + 30
    while psutil.cpu_percent(0.3) > 10:
        assert time.monotonic() < deadline, "The machine is busy with something else."


def to_first_result(connect: Callable[[], Client]) -> float:
    """In milliseconds: connecting, the handshake, and a call."""
    began = time.perf_counter()
    client = connect().first_result()
    took = time.perf_counter() - began
    client.close()
    return took * 1000
