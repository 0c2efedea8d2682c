"""Slows the starts of a server that keeps failing, so that a client which retries at once cannot flood the engine."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from boxd.errors import InstallFailedError, ProcessExitedError, StartupTimeoutError
from boxd.model.server import ServerSpec
from boxd.provision.journal import Journal
from boxd.supervisor.process import ServerProcess
from boxd.telemetry.logs import UNSAVED_PREFIX

_FREE_FAILURES = 3
_LONGEST_WAIT_SEC = 30


@dataclass(frozen=True)
class _Run:
    failures: int
    failed_at: float
    not_before: float


class Backoff:
    """Free of I/O: the caller tells the time."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, _Run] = {}

    def failed(self, key: Hashable, began: float, now: float, healthy_sec: float) -> None:
        """The count begins again once the server could have run for `healthy_sec`, and has not failed."""
        self._runs = {each: run for each, run in self._runs.items() if now - run.not_before < healthy_sec}
        run = self._runs.get(key)
        if run and began < run.failed_at:
            return  # Many clients' processes that fail together are no loop.
        failures = run.failures + 1 if run else 1
        wait = min(2 ** min(failures - _FREE_FAILURES - 1, 10), _LONGEST_WAIT_SEC) if failures > _FREE_FAILURES else 0
        self._runs[key] = _Run(failures, now, now + wait)

    def wait_for(self, key: Hashable, now: float) -> tuple[float, int]:
        """How long the next start must wait, and after how many failures."""
        run = self._runs.get(key, _Run(0, now, now))
        return max(run.not_before - now, 0), run.failures

    def forget(self, is_forgiven: Callable[[Any], bool]) -> None:
        self._runs = {key: run for key, run in self._runs.items() if not is_forgiven(key)}


def failure_key(journal: Journal, spec: ServerSpec) -> tuple[str, str | None, int]:
    """What failures are counted by. An edit begins anew, and a generated name does not."""
    return (
        "" if journal.server.startswith(UNSAVED_PREFIX) else journal.server,
        journal.agent,
        hash(spec.model_dump_json()),
    )


def is_its_own_failure(process: ServerProcess) -> bool:
    """A session that went away, or an engine that is down, is no fault of the server's."""
    error = process.outcome()
    if isinstance(error, ProcessExitedError) and process.exit_status is not None:
        return process.exit_status != 0 or process.journal.phase == "start"
    return isinstance(error, StartupTimeoutError | InstallFailedError)
