"""What each server's gate has refused. Each is logged once, however many processes ask and however often."""

import contextlib
import re
import time
from collections.abc import Callable

from boxd.diagnostics import Notice
from boxd.gate import MAX_REFUSALS, Refusal, first_of_each
from boxd.model.server import ServerSpec
from boxd.policy.needs import reaches
from boxd.policy.plan import Plan
from boxd.provision.journal import Journal
from boxd.telemetry.logs import MIN_MASKED_CHARS
from boxd.telemetry.monitor import Monitor
from boxd.telemetry.rolling import LogEntry

_MAX_SERVERS = 1000
# A refusal that goes on is logged again after this, since the log may have lost the first.
_REPEAT_SEC = 86400


class Refusals:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._known: dict[str, dict[str, LogEntry]] = {}

    def shown(self, server: str) -> list[LogEntry]:
        records = self._known.get(server, {}).values()
        return [each["notice"].as_json() | {"entry": each["entry"], "time": each["time"]} for each in records]

    def forget(self, server: str) -> None:
        self._known.pop(server, None)

    def keep_those_beyond(self, plan: Plan) -> None:
        """Those that a server's new host list would refuse too. Each is logged again if it is."""

        def holds(entry: str | None) -> bool:
            with contextlib.suppress(ValueError):
                return bool(entry and plan.session.hosts is not None and not reaches(plan, entry))
            return False

        if known := self._known.get(plan.name):
            self._known[plan.name] = {
                text: each | {"logged_at": 0} for text, each in known.items() if holds(each["entry"])
            }

    def listener(self, plan: Plan, spec: ServerSpec, journal: Journal) -> Callable[[Refusal], None]:
        """For the gate of one process."""
        hide = _hider(spec, journal)

        def hear(refusal: Refusal) -> None:
            server = plan.name if journal.saved else None
            notice = refusal.explained(plan.leeway["network"], server, hide)
            if self._is_news(plan.name, notice, refusal.entry and hide(refusal.entry)):
                journal.log_warning(notice)
                # Any process in the session may have asked.
                self._monitor.refused(refusal.code, hide(refusal.message), server=plan.name, by="sandbox")
            journal.tell_refusal(notice)

        return first_of_each(hear)

    def _is_news(self, server: str, notice: Notice, entry: str | None) -> bool:
        known, now = self._known.setdefault(server, {}), round(time.time(), 3)
        record = known.pop(notice.text, None)
        is_news = record is None or now - record["logged_at"] > _REPEAT_SEC
        logged_at = record["logged_at"] if record and not is_news else now
        known[notice.text] = {"notice": notice, "entry": entry, "logged_at": logged_at, "time": now}
        for table, most in (known, MAX_REFUSALS + 1), (self._known, _MAX_SERVERS):
            if len(table) > most:
                del table[next(iter(table))]
        return is_news


def _hider(spec: ServerSpec, journal: Journal) -> Callable[[str], str]:
    """A value of `env` is in no message. In a host it is written {NAME}, which a host list takes too."""
    names = {value.lower(): name for name, value in spec.env.items() if len(value) >= MIN_MASKED_CHARS}
    values = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
    return lambda text: journal.clean_secrets(values.sub(lambda found: f"{{{names[found[0]]}}}", text))
