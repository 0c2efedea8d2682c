"""The figures that /metrics gives Prometheus. No label has a value that a caller can make up."""

import asyncio
import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from boxd import __version__
from boxd.store import Snapshot
from boxd.telemetry.loop_holds import LoopHolds
from boxd.telemetry.series import OTHER, SeriesTable, family_text, label_text
from boxd.tenants import Tenant

# Unsaved servers have names without end, and each would be a series for ever. So in the metrics they share this one.
UNSAVED_LABEL = "(unsaved)"
# For a call with no agent, or of a tool that no server has.
_NONE_LABEL = "(none)"
# Each sign-in to the console has a token with a new name, which starts like this.
_CONSOLE_PREFIX = "console:"

# In seconds, from a quick start to a long first install.
_START_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600)
_CALL_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# How many series a metric may have, if its labels name servers, agents or tenants.
_MOST_CALL_SERIES = 2000
_MOST_SERVER_SERIES = 1000
_MOST_TENANT_SERIES = 500
_MOST_HISTOGRAMS = 200


@dataclass(frozen=True)
class _TenantGauge:
    """A gauge of how many of something each tenant has now."""

    name: str
    meaning: str
    # Gives the tenant of each one.
    holders: Callable[[], Iterable[Tenant]]

    def text(self) -> str:
        counts = collections.Counter(self.holders())
        by_label = collections.Counter[str]()
        for rank, (tenant, count) in enumerate(counts.most_common()):
            by_label[_tenant_label(tenant) if rank < _MOST_TENANT_SERIES else OTHER] += count
        lines = [f"{self.name}{{{label_text('tenant', label)}}} {count}\n" for label, count in by_label.items()]
        return family_text(self.name, "gauge", self.meaning, lines)


class Metrics:
    """The daemon's gauges, counters and histograms. They have a registry of their own, not the library's global one.

    `saved()` gives what is saved now. The series of a server, an agent or a token go when that does.
    """

    def __init__(self, backend: str, saved: Callable[[], Snapshot]) -> None:
        self._saved = saved
        # The library would otherwise add a `_created` series to each counter and histogram.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = CollectorRegistry()
        self._registry = registry

        # The daemon itself.
        ProcessCollector(registry=registry)
        about = Info("boxd", "The daemon.", registry=registry)
        about.info({"version": __version__, "backend": backend})
        self.loop_holds = LoopHolds(registry)

        # What there is now. `daemon/wiring.py` gives each gauge the function that reads it.
        self.sessions = Gauge("boxd_sessions", "Open sessions, idle ones included.", registry=registry)
        self.processes = Gauge("boxd_processes", "Processes, from their preparation until gone.", registry=registry)
        self.connections = Gauge("boxd_connections", "Relays and requests being served.", registry=registry)
        self.buffer_bytes = Gauge("boxd_buffer_bytes", "Messages that wait in the daemon.", registry=registry)
        self._tenant_gauges: list[_TenantGauge] = []

        # The lives of processes.
        self.starts = SeriesTable(("server",), _MOST_SERVER_SERIES)
        self.warm_starts = SeriesTable(("server",), _MOST_SERVER_SERIES)
        self.ends = SeriesTable(("server", "code"), _MOST_SERVER_SERIES)
        self.start_seconds = Histogram(
            "boxd_start_seconds", "From a connection until its process runs.", buckets=_START_BUCKETS, registry=registry
        )

        # Calls and refusals.
        self._calls = SeriesTable(("server", "agent", "outcome"), _MOST_CALL_SERIES)
        self._call_durations = SeriesTable(("server",), _MOST_HISTOGRAMS, _CALL_BUCKETS)
        self._tenant_calls = SeriesTable(("tenant",), _MOST_TENANT_SERIES)
        self._tenant_refusals = SeriesTable(("tenant", "code"), _MOST_TENANT_SERIES)
        self._refusals = Counter("boxd_refusals", "Refused requests, messages and hosts.", ["code"], registry=registry)

        # The relay counts every frame, so the two series for that are looked up once, here.
        messages = Counter("boxd_messages", "Frames that the relay delivered.", ["to"], registry=registry)
        self.to_client = messages.labels("client")
        self.to_server = messages.labels("server")

    def add_tenant_gauge(self, name: str, meaning: str, holders: Callable[[], Iterable[Tenant]]) -> None:
        """Add a gauge of how many of something each tenant has. `holders()` gives the tenant of each one."""
        self._tenant_gauges.append(_TenantGauge(name, meaning, holders))

    def count_calls(
        self, server: str | None, agent: str | None, tenant: Tenant, outcome: str, durations: Sequence[float]
    ) -> None:
        """Count some calls that differ only in how many seconds they took."""
        if server is None:
            server = _NONE_LABEL
        elif server not in self._saved().servers:
            server = UNSAVED_LABEL
        self._calls.observe((server, agent or _NONE_LABEL, outcome), durations)
        self._call_durations.observe((server,), durations)
        self._tenant_calls.observe((_tenant_label(tenant),), durations)

    def count_refusal(self, tenant: Tenant, code: str) -> None:
        self._refusals.labels(code).inc()
        self._tenant_refusals.count(_tenant_label(tenant), code)

    async def text(self, lost_lines: Mapping[str, int]) -> bytes:
        """Write all the figures in Prometheus's text format. Other clients have their turn after each metric."""
        self._drop_what_is_gone()
        pieces = [generate_latest(self._registry)]
        for text in self._texts(lost_lines):
            pieces.append(text.encode(errors="replace"))
            await asyncio.sleep(0)
        return b"".join(pieces)

    def _texts(self, lost_lines: Mapping[str, int]) -> Iterable[str]:
        yield self.starts.counts_text("boxd_process_starts_total", "Processes that were started.")
        yield self.warm_starts.counts_text("boxd_warm_starts_total", "Clients that got a warm process.")
        yield self.ends.counts_text("boxd_process_ends_total", "Processes that ended or failed to start.")
        yield self._calls.counts_text("boxd_calls_total", "Calls of tools.")
        yield self._calls.seconds_text("boxd_call_seconds_total", "The time that calls of tools took.")
        yield self._call_durations.histogram_text("boxd_call_duration_seconds", "How long a call of a tool took.")
        yield self._tenant_calls.counts_text("boxd_tenant_calls_total", "A tenant's calls, of all servers.")
        yield self._tenant_calls.seconds_text("boxd_tenant_call_seconds_total", "The time that those calls took.")
        yield self._tenant_refusals.counts_text("boxd_tenant_refusals_total", "What a tenant was refused.")
        for gauge in self._tenant_gauges:
            yield gauge.text()

        name = "boxd_log_lines_lost_total"
        lines = [f"{name}{{{label_text('log', log)}}} {count}\n" for log, count in lost_lines.items()]
        yield family_text(name, "counter", "Lines for which the disk was too slow or too full.", lines)

    def _drop_what_is_gone(self) -> None:
        saved = self._saved()
        tokens = {token.name for token in saved.tokens.values()}

        def is_tenant(label: str) -> bool:
            kind, _, name = label.partition(":")
            return kind == "user" or name in (saved.agents if kind == "agent" else tokens)

        of_processes = (self.starts, self.warm_starts, self.ends)
        for table in (*of_processes, self._calls, self._call_durations):
            table.keep_only("server", lambda name: name in saved.servers or name in (UNSAVED_LABEL, _NONE_LABEL))
        self._calls.keep_only("agent", lambda name: name in saved.agents or name == _NONE_LABEL)
        self._tenant_calls.keep_only("tenant", is_tenant)
        self._tenant_refusals.keep_only("tenant", is_tenant)


def _tenant_label(tenant: Tenant) -> str:
    if tenant.kind == "token" and tenant.name.startswith(_CONSOLE_PREFIX):
        return "user:console"
    return f"{tenant.kind}:{tenant.name}"
