"""What the gate reports about a lookup or a connection that it refused."""

from collections.abc import Callable
from dataclasses import dataclass

from boxd.diagnostics import AddHost, BoxKey, Notice, NoticeCode
from boxd.model.hosts import parse_rule
from boxd.policy.hosts import bounded
from boxd.policy.plan import NetworkCeiling

# How many different refusals are reported for one sandbox.
MAX_REFUSALS = 100


@dataclass(frozen=True)
class Refusal:
    """Something that the gate did not let a sandbox do."""

    message: str
    # The entry of a host list that would allow it. None where the list is not what stands in the way.
    entry: str | None = None
    # Whether the gate as a whole failed to start.
    is_total: bool = False
    # How the sentence that adds the entry begins.
    fix_purpose: str = "To allow it"

    @property
    def code(self) -> NoticeCode:
        """The code of the warning for this refusal."""
        return NoticeCode.HOST_REFUSED if self.entry else NoticeCode.GATE_ERROR

    def explained(self, ceiling: NetworkCeiling, server: str | None, hide: Callable[[str], str] = str) -> Notice:
        """Return the warning for it, with the fix that would allow it.

        `server` is None for a server that is not saved. `hide` rewrites each text that has the host in it.
        """
        message = hide(self.message)
        if self.entry is None:
            return Notice(self.code, message)
        if ceiling.locked:
            lock = f"The profile {ceiling.profile!r} locks box.{ceiling.key}. To allow it, choose another."
            return Notice(self.code, f"{message} {lock}")

        fix = AddHost(
            hide(self.entry),
            BoxKey(ceiling.key),
            ceiling.profile,
            ceiling.inherited,
            _exceeds_ceiling(self.entry, ceiling),
            server=server,
            purpose=self.fix_purpose,
        )
        return Notice(self.code, message, (fix,))


class RefusedError(Exception):
    """The gate refuses a connection. The arguments are those of its `refusal`."""

    def __init__(self, message: str, entry: str | None = None) -> None:
        super().__init__(message)
        self.refusal = Refusal(message, entry)


def first_of_each(report: Callable[[Refusal], None]) -> Callable[[Refusal], None]:
    """Return a function that passes each refusal on once, and only so many, since a server can make up names."""
    seen: set[Refusal] = set()

    def report_if_new(refusal: Refusal) -> None:
        if refusal in seen or len(seen) > MAX_REFUSALS:
            return
        seen.add(refusal)
        if len(seen) <= MAX_REFUSALS:
            report(refusal)
        else:
            report(Refusal(f"More than {MAX_REFUSALS} hosts were refused. The others are not listed."))

    return report_if_new


def _exceeds_ceiling(entry: str, ceiling: NetworkCeiling) -> bool:
    """Tell whether the profile would refuse a host list that has this entry."""
    if ceiling.ceiling is None:
        return False
    try:
        return not bounded(parse_rule(entry), ceiling.ceiling)
    except ValueError:
        return False
