"""Turns what happens into lines of the audit log, and into metrics."""

import time

from boxd.errors import BoxdError
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan
from boxd.telemetry.audit import Audit
from boxd.telemetry.history import History
from boxd.telemetry.logs import Logs
from boxd.telemetry.metrics import UNSAVED_LABEL, Metrics
from boxd.telemetry.refusal_floods import RefusalFloods
from boxd.tenants import Tenant, current_tenant


class Monitor:
    """The place to which the daemon's parts report an event. It knows the audit entry and the metric for each."""

    def __init__(self, audit: Audit, metrics: Metrics, history: History) -> None:
        self.audit = audit
        self.metrics = metrics
        self.history = history
        self._floods = RefusalFloods(self._record_skipped_refusals)

    async def metrics_text(self, logs: Logs) -> bytes:
        """Write the metrics for Prometheus, with every call that has ended so far."""
        self.history.flush()
        writers = {"servers": logs.writer, "audit": self.audit.writer, "calls": self.history.writer}
        return await self.metrics.text({log: writer.lost_lines for log, writer in writers.items()})

    async def close(self) -> None:
        """Write all that is still waiting."""
        self._floods.end_period()
        await self.history.close()
        await self.audit.writer.close()

    def record_change(self, event: str, **details: str | int | None) -> None:
        """Record a change that an operator has made."""
        self.audit.record("change", event, **details)

    def record_save(
        self, name: str, previous: ServerSpec | None, spec: ServerSpec, plan: Plan | RemotePlan | None
    ) -> None:
        """Record that a server was added, or which of its keys were edited."""
        details = _audit_details(plan) if plan else {}
        if previous is None:
            self.record_change("server_added", server=name, **details)
        else:
            edited_keys = ", ".join(spec.differences(previous))
            self.record_change("server_edited", server=name, keys=edited_keys, **details)

    def record_inline_server(self, plan: Plan | RemotePlan) -> None:
        """Record a spec that is run without being saved."""
        # An editor does this at every start, so it is kept with the starts, where it cannot push out a real change.
        self.audit.record("process", "server_defined", server=plan.name, **_audit_details(plan))

    def record_refusal(self, code: str, message: str, **details: str | None) -> None:
        """Record that a request, a message or a host was refused."""
        tenant = current_tenant.get()
        self.metrics.count_refusal(tenant, code)
        if self._floods.admits(tenant, code):
            self.audit.record("refusal", code, **{"message": message, "agent": _agent_of(tenant), **details})

    def watch(self, server: str, *, saved: bool) -> "ProcessWatch":
        """Begin to record the life of a process that has just been asked for."""
        return ProcessWatch(self, server, saved=saved)

    def _record_skipped_refusals(self, tenant: Tenant, code: str, count: int) -> None:
        message = f"{count} more refusals with this code have no entry of their own."
        self.audit.record("refusal", code, message=message, agent=_agent_of(tenant), skipped=count)


class ProcessWatch:
    """Records the events in the life of one process. In its methods, `process` and `session` are ids."""

    def __init__(self, monitor: Monitor, server: str, *, saved: bool) -> None:
        # The relay counts the process's frames in the one, and records its calls in the other.
        self.metrics = monitor.metrics
        self.history = monitor.history
        self._monitor = monitor
        self._server = server
        self._metrics_label = server if saved else UNSAVED_LABEL
        self._asked_at = time.monotonic()
        self._has_started = False
        self._agent: str | None = None

    def record_start(self, process: str, session: str | None, agent: str | None) -> None:
        """Record that the process runs, and how long that took."""
        self._has_started = True
        self._agent = agent
        self.metrics.starts.count(self._metrics_label)
        self.metrics.start_seconds.observe(time.monotonic() - self._asked_at)
        self._record("process_started", process=process, session=session)

    def record_warm_start(self, process: str) -> None:
        """Record that the process was warm, and has been given to a client."""
        self.metrics.warm_starts.count(self._metrics_label)
        self._record("process_taken", process=process)

    def record_end(self, process: str, error: BoxdError) -> None:
        """Record why the process is gone, or why it never ran."""
        self.metrics.ends.count(self._metrics_label, error.code)
        if self._has_started:
            self._record("process_ended", process=process, code=error.code, message=error.message)
        elif error.is_refusal:
            self.record_refusal(error.code, error.message)
        else:
            self._record("process_not_started", process=process, code=error.code, message=error.message)

    def record_refusal(self, code: str, message: str) -> None:
        """Record that the process's start, or one of its messages, was refused."""
        self._monitor.record_refusal(code, message, server=self._server)

    def _record(self, event: str, **details: str | None) -> None:
        agent = self._agent if self._has_started else _agent_of(current_tenant.get())
        self._monitor.audit.record("process", event, server=self._server, agent=agent, **details)


def _agent_of(tenant: Tenant) -> str | None:
    return tenant.name if tenant.kind == "agent" else None


def _audit_details(plan: Plan | RemotePlan) -> dict[str, str | None]:
    """What a server runs and what it can reach. Its arguments are left out, since people put keys there."""
    if isinstance(plan, RemotePlan):
        return {"host": plan.host}

    mounts = []
    for mount in plan.session.mounts:
        path = mount.source.written
        mounts.append(f"{path}:rw" if mount.writable else path)

    network = plan.session.network_setting
    return {
        "program": plan.command.argv[0] if plan.command else plan.session.image,
        "network": network if isinstance(network, str) else ", ".join(network),
        "ports": ", ".join(map(str, plan.session.ports)) or None,
        "project": plan.project.source.written if plan.project else None,
        "mounts": ", ".join(mounts) or None,
    }
