"""What the gate tells of a connection that it did not make."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from boxd.diagnostics import AddHost, BoxKey, Notice, NoticeCode
from boxd.model.hosts import parse_rule
from boxd.policy.hosts import bounded
from boxd.policy.plan import NetworkCeiling

MAX_REFUSALS = 100


@dataclass(frozen=True)
class Refusal:
    message: str
    # The entry of a host list that would allow it. None where the list is not what stands in the way.
    entry: str | None = None
    # Whether the gate as a whole failed to start.
    is_total: bool = False

    @property
    def code(self) -> NoticeCode:
        return NoticeCode.HOST_REFUSED if self.entry else NoticeCode.GATE_ERROR

    def explained(self, leeway: NetworkCeiling, server: str | None, hide: Callable[[str], str] = str) -> Notice:
        """With what would allow it. `server` is None for one that is not saved, and `hide` rewrites the host."""
        message = hide(self.message)
        if self.entry is None:
            return Notice(self.code, message)
        if leeway.locked:
            lock = f"The profile {leeway.profile!r} locks box.{leeway.key}. To allow it, choose another."
            return Notice(self.code, f"{message} {lock}")
        is_beyond_ceiling = False
        with contextlib.suppress(ValueError):
            is_beyond_ceiling = leeway.ceiling is not None and not bounded(parse_rule(self.entry), leeway.ceiling)
        fix = AddHost(
            hide(self.entry),
            BoxKey(leeway.key),
            leeway.profile,
            leeway.inherited,
            is_beyond_ceiling,
            server=server,
            purpose="To allow it",
        )
        return Notice(self.code, message, (fix,))


def first_of_each(report: Callable[[Refusal], None]) -> Callable[[Refusal], None]:
    """Passes on each refusal once, and only so many, since a server can make up names without end."""
    seen: set[Refusal] = set()

    def hear(refusal: Refusal) -> None:
        if refusal not in seen and len(seen) <= MAX_REFUSALS:
            seen.add(refusal)
            too_many = Refusal(f"More than {MAX_REFUSALS} hosts were refused. The others are not listed.")
            report(refusal if len(seen) <= MAX_REFUSALS else too_many)

    return hear


class RefusedError(Exception):
    def __init__(self, message: str, entry: str | None = None) -> None:
        super().__init__(message)
        self.refusal = Refusal(message, entry)
