"""The figures that /metrics gives Prometheus."""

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
from boxd.telemetry.loop_holds import LoopHolds

# In seconds, from a quick start to a long first install.
_START_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600)


class Metrics:
    """The daemon's gauges, counters and histograms. They have a registry of their own, not the library's global one."""

    def __init__(self, backend: str) -> None:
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

        # The lives of processes.
        self.starts = Counter("boxd_process_starts", "Processes that were started.", ["server"], registry=registry)
        self.warm_starts = Counter(
            "boxd_warm_starts", "Clients that got a warm process.", ["server"], registry=registry
        )
        self.ends = Counter(
            "boxd_process_ends", "Processes that ended or failed to start.", ["server", "code"], registry=registry
        )
        self.start_seconds = Histogram(
            "boxd_start_seconds", "From a connection until its process runs.", buckets=_START_BUCKETS, registry=registry
        )

        # Traffic. The relay counts every frame, so the two series for that are looked up once, here.
        self.refusals = Counter("boxd_refusals", "Refused requests, messages and hosts.", ["code"], registry=registry)
        messages = Counter("boxd_messages", "Frames that the relay delivered.", ["to"], registry=registry)
        self.to_client = messages.labels("client")
        self.to_server = messages.labels("server")

    def render(self) -> bytes:
        """Write all the figures in Prometheus's text format."""
        return generate_latest(self._registry)
