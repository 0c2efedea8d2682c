"""Slows the starts of a server that keeps failing, so that a client which retries at once cannot flood the engine."""

from dataclasses import dataclass
from typing import Self

from boxd.backoff import Backoff
from boxd.registry.references import Server
from boxd.telemetry.logs import given_name

_BACKOFF = Backoff(first_sec=1, longest_sec=30, free_failures=3)


@dataclass(frozen=True)
class FailureKey:
    """What failures are counted by. An edit of the spec begins a new count, and a newly generated name does not."""

    # None for a server that has only a generated name.
    label: str | None
    agent: str | None
    spec_hash: int

    @classmethod
    def for_server(cls, server: Server) -> Self:
        return cls(given_name(server.label), server.agent, hash(server.spec.model_dump_json()))


@dataclass(frozen=True)
class CrashLoop:
    """A server's failures in a row."""

    failures: int
    last_failed_at: float
    # When its next start may begin.
    not_before: float


class CrashLoops:
    """The servers that have failed lately. It does no I/O, and its caller tells it the time."""

    def __init__(self) -> None:
        self._loops: dict[FailureKey, CrashLoop] = {}

    def find(self, key: FailureKey) -> CrashLoop | None:
        return self._loops.get(key)

    def note_failure(self, key: FailureKey, began_at: float, now: float, healthy_sec: float) -> None:
        """Count the failure of a process that was asked for at `began_at`.

        A count begins again once its server could have run for `healthy_sec`, and has not failed.
        """
        self._loops = {other: loop for other, loop in self._loops.items() if now - loop.not_before < healthy_sec}
        loop = self._loops.get(key)
        if loop and began_at < loop.last_failed_at:
            # Many clients' processes that fail together are no loop.
            return
        failures = loop.failures + 1 if loop else 1
        self._loops[key] = CrashLoop(failures, now, now + _BACKOFF.wait_after(failures))

    def forgive(self, label: str) -> None:
        """Forget a server's failures, and those of the servers that have no label to be restarted by."""
        self._loops = {key: loop for key, loop in self._loops.items() if key.label not in (None, label)}

    def forgive_all(self) -> None:
        self._loops.clear()
