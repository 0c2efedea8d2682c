"""Remembers what each server's gate has refused, so that a refusal is logged once however often it recurs."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from boxd.diagnostics import AddPort, Notice, NoticeCode
from boxd.gate import MAX_REFUSALS, Refusal, first_of_each
from boxd.model.hosts import entry_for
from boxd.model.server import ServerSpec
from boxd.policy.needs import login_port, reaches
from boxd.policy.plan import Plan
from boxd.registry.references import Server
from boxd.telemetry.monitor import Monitor
from boxd.telemetry.progress import ProgressReporter
from boxd.telemetry.redactor import MIN_MASKED_CHARS

_MAX_SERVERS = 1000
# One more than a gate reports, for its notice that there are too many.
_MAX_PER_SERVER = MAX_REFUSALS + 1
# A refusal that keeps recurring is logged again after this long, since the log may have dropped the first entry.
_REPEAT_SEC = 86400


@dataclass(frozen=True)
class _RefusalRecord:
    """One refusal that a server has had, perhaps many times."""

    notice: Notice
    # What to add to the server's host list to allow it, if anything would.
    entry: str | None
    logged_at: float
    last_at: float


class Refusals:
    """The latest hosts that each server was refused, by the server's label."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        # By the server's label, and then by the text of the refusal. Both have the oldest first.
        self._records: dict[str, dict[str, _RefusalRecord]] = {}

    def as_json(self, label: str) -> list[dict[str, Any]]:
        """A server's refusals, as the API gives them."""
        records = self._records.get(label, {}).values()
        return [record.notice.as_json() | {"entry": record.entry, "time": record.last_at} for record in records]

    def forget(self, label: str) -> None:
        """Forget all of a server's refusals."""
        self._records.pop(label, None)

    def keep_those_beyond(self, plan: Plan) -> None:
        """Keep only the refusals that a server's new host list would make too. Each is logged again if it recurs."""
        records = self._records.get(plan.name, {})
        for text, record in list(records.items()):
            if _would_refuse(plan, record.entry):
                records[text] = replace(record, logged_at=0)
            else:
                del records[text]

    def listener(self, server: Server, plan: Plan, progress: ProgressReporter) -> Callable[[Refusal], None]:
        """Return the function to which the gate reports its refusals, for one process."""
        hide_values = _make_value_hider(server.spec)

        def hide(text: str) -> str:
            return progress.secrets_redactor.redact(hide_values(text))

        def on_refusal(refusal: Refusal) -> None:
            port = login_port(plan)
            if port and refusal.entry == entry_for("localhost", port):
                # The server looks whether its own port is free. A way to the host's would only stand in its way.
                message = f"The server's login needs port {port}, which does not lead into the sandbox."
                progress.warn(Notice(NoticeCode.NEEDS_PORT, message, (AddPort(port),)))
                return
            saved_name = server.name if server.is_saved else None
            notice = refusal.explained(plan.network_ceilings["network"], saved_name, hide)
            entry = hide(refusal.entry) if refusal.entry else None
            should_log = self._record(server.label, notice, entry)
            if should_log:
                # Any process in the session may have asked, so it is not put down to the caller.
                self._monitor.record_refusal(refusal.code, hide(refusal.message), server=server.label, by="sandbox")
            progress.report_refusal(notice, is_logged=should_log)

        return first_of_each(on_refusal)

    def _record(self, label: str, notice: Notice, entry: str | None) -> bool:
        """Record a refusal, and tell whether it should be logged."""
        now = round(time.time(), 3)
        records = self._records.setdefault(label, {})
        earlier = records.pop(notice.text, None)
        should_log = earlier is None or now - earlier.logged_at > _REPEAT_SEC
        logged_at = earlier.logged_at if earlier and not should_log else now
        records[notice.text] = _RefusalRecord(notice, entry, logged_at, now)

        if len(records) > _MAX_PER_SERVER:
            _drop_oldest(records)
        if len(self._records) > _MAX_SERVERS:
            _drop_oldest(self._records)
        return should_log


def _drop_oldest(table: dict[str, Any]) -> None:
    del table[next(iter(table))]


def _would_refuse(plan: Plan, entry: str | None) -> bool:
    """Whether the plan's gate would still refuse what this entry of a host list allows."""
    if not entry or plan.session.hosts is None:
        return False
    try:
        return not reaches(plan, entry)
    except ValueError:
        return False


def _make_value_hider(spec: ServerSpec) -> Callable[[str], str]:
    """Return a function that writes {NAME} in the place of each value of `env`, which no message may show.

    A host list accepts {NAME} too, so a refused host can still be copied into the spec.
    """
    names = {value.lower(): name for name, value in spec.env.items() if len(value) >= MIN_MASKED_CHARS}
    if not names:
        return lambda text: text
    longest_first = sorted(names, key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, longest_first)))
    return lambda text: pattern.sub(lambda found: "{" + names[found[0]] + "}", text)
