"""Keeps a flood of refusals from becoming a flood of entries in the audit log and in the daemon's output."""

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import dataclass

from boxd.tenants import Tenant

_PERIOD_SEC = 10
# How many entries one tenant gets for one code in a period. Once all together have had many, it gets only a few.
_MOST_FOR_EACH = 100
_MANY = 1000
_FEW = 3


@dataclass(slots=True)
class _Refused:
    """One tenant's refusals with one code, in this period."""

    # That of the first refusal, which says who was calling.
    context: contextvars.Context
    written: int = 0
    skipped: int = 0


class RefusalFloods:
    """Says which refusals get an entry. At the end of a period, `report` is given a code and how many got none."""

    def __init__(self, report: Callable[[Tenant, str, int], None]) -> None:
        self._report = report
        self._refused: dict[tuple[Tenant, str], _Refused] = {}
        self._written = 0
        self._timer: asyncio.TimerHandle | None = None

    def admits(self, tenant: Tenant, code: str) -> bool:
        """Count a refusal, and tell whether it gets an entry."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_PERIOD_SEC, self.end_period)
        refused = self._refused.get((tenant, code))
        if refused is None:
            refused = _Refused(contextvars.copy_context())
            self._refused[tenant, code] = refused

        if refused.written >= (_MOST_FOR_EACH if self._written < _MANY else _FEW):
            refused.skipped += 1
            return False
        refused.written += 1
        self._written += 1
        return True

    def end_period(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for (tenant, code), refused in self._refused.items():
            if refused.skipped:
                refused.context.run(self._report, tenant, code, refused.skipped)
        self._refused = {}
        self._written = 0
