"""Turns what happens into lines of the audit log, and into metrics."""

import time

from boxd.errors import BoxdError
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan
from boxd.telemetry.audit import Audit
from boxd.telemetry.history import History
from boxd.telemetry.metrics import Metrics


class Monitor:
    def __init__(self, audit: Audit, metrics: Metrics, history: History) -> None:
        self.history = history
        self.audit = audit
        self.metrics = metrics

    def changed(self, event: str, **details: str | int | None) -> None:
        self.audit.record("change", event, **details)

    def saved(self, previous: ServerSpec | None, spec: ServerSpec, plan: Plan | RemotePlan) -> None:
        keys = ", ".join(spec.differences(previous)) if previous else None
        self.changed("server_edited" if previous else "server_added", server=plan.name, keys=keys, **_reach(plan))

    def defined_unsaved(self, plan: Plan | RemotePlan) -> None:
        # An editor does this at every start, so it is kept with the starts.
        self.audit.record("process", "server_defined", server=plan.name, **_reach(plan))

    def refused(self, code: str, message: str, **details: str | None) -> None:
        self.metrics.refusals.labels(code).inc()
        self.audit.record("refusal", code, message=message, **details)

    def watch(self, server: str, *, saved: bool) -> "ProcessWatch":
        return ProcessWatch(self, server, saved=saved)


class ProcessWatch:
    def __init__(self, monitor: Monitor, server: str, *, saved: bool) -> None:
        self.metrics = monitor.metrics
        self.history = monitor.history
        self._monitor = monitor
        self._server = server
        # Unsaved servers have names without end, and each would be a series for ever.
        self._label = server if saved else "(unsaved)"
        self._asked_at = time.monotonic()
        self._started = False

    def started(self, process: str, session: str | None, agent: str | None) -> None:
        self._started = True
        self.metrics.starts.labels(self._label).inc()
        self.metrics.start_seconds.observe(time.monotonic() - self._asked_at)
        self._monitor.audit.record(
            "process", "process_started", server=self._server, process=process, session=session, agent=agent
        )

    def taken(self, process: str) -> None:
        self.metrics.warm_starts.labels(self._label).inc()
        self._monitor.audit.record("process", "process_taken", server=self._server, process=process)

    def ended(self, process: str, error: BoxdError) -> None:
        self.metrics.ends.labels(self._label, error.code).inc()
        if error.is_refusal and not self._started:
            self.refused(error.code, error.message)
            return
        event = "process_ended" if self._started else "process_not_started"
        self._monitor.audit.record(
            "process", event, server=self._server, process=process, code=error.code, message=error.message
        )

    def refused(self, code: str, message: str) -> None:
        self._monitor.refused(code, message, server=self._server)


def _reach(plan: Plan | RemotePlan) -> dict[str, str | None]:
    """What an auditor wants to know of a spec. Its arguments are left out, since people put keys there."""
    if isinstance(plan, RemotePlan):
        return {"host": plan.host}
    network = plan.session.network_setting
    return {
        "program": plan.command.argv[0] if plan.command else plan.session.image,
        "network": network if isinstance(network, str) else ", ".join(network),
        "project": plan.project.source.written if plan.project else None,
        "mounts": ", ".join(mount.source.written + ":rw" * mount.writable for mount in plan.session.mounts) or None,
    }
