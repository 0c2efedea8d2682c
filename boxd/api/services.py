"""The parts of the daemon that the routes may call."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from starlette.requests import HTTPConnection

from boxd.api.call_rates import CallRates
from boxd.api.lazy_streamable import LazyStreamable
from boxd.api.served_requests import ServedRequests
from boxd.api.shown_plans import ShownPlans
from boxd.api.sign_ins import SignIns
from boxd.backends.registry import Choice
from boxd.catalog.calling import CatalogCalls
from boxd.catalog.catalog import Catalog
from boxd.catalog.discovery import Discovery
from boxd.catalog.review import ToolReview
from boxd.logins import Logins
from boxd.marketplace.bundles.storage import Bundles
from boxd.marketplace.installs.installing import Installs
from boxd.marketplace.mcp_registry.client import RegistryClient
from boxd.marketplace.upgrades.newer_versions import NewerVersions
from boxd.marketplace.upgrades.upgrading import Upgrades
from boxd.model.config import Config
from boxd.provision.lookup import DependencyLookup
from boxd.registry.agents import Agents
from boxd.registry.apply import Applier
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.registry.tokens import Tokens
from boxd.relay.connector import Connector
from boxd.store import Bindings
from boxd.supervisor.process_table import ProcessTable
from boxd.supervisor.readiness import Readiness
from boxd.supervisor.refusals import Refusals
from boxd.supervisor.sessions import Sessions
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.upkeep import Upkeep
from boxd.telemetry.logs import Logs
from boxd.telemetry.monitor import Monitor


@dataclass(frozen=True, kw_only=True)
class Services:
    """The parts of the daemon that routes call. It is only a record: `daemon/wiring.py` makes the parts."""

    config: Callable[[], Config]
    choice: Choice
    servers: Servers
    agents: Agents
    secrets: Secrets
    tokens: Tokens
    logins: Logins
    applier: Applier
    bindings: Bindings
    bundles: Bundles
    supervisor: Supervisor
    processes: ProcessTable
    sessions: Sessions
    refusals: Refusals
    upkeep: Upkeep
    readiness: Readiness
    lookup: DependencyLookup
    connector: Connector
    catalog: Catalog
    calls: CatalogCalls
    discovery: Discovery
    review: ToolReview
    mcp_registry: RegistryClient
    installs: Installs
    upgrades: Upgrades
    newer_versions: NewerVersions
    logs: Logs
    monitor: Monitor
    served_requests: ServedRequests
    call_rates: CallRates
    sign_ins: SignIns
    streamable: LazyStreamable
    shown_plans: ShownPlans


def services_of(connection: HTTPConnection) -> Services:
    """Return the services of the app that serves this request."""
    services: Services = connection.app.state.services
    return services


class DaemonControls(Protocol):
    """What the routes under /v1/daemon may ask of the running daemon."""

    @property
    def config_file(self) -> Path:
        """Where its boxd.toml is."""

    @property
    def url(self) -> str | None:
        """The URL of its `listen` address, if it has one."""

    def local_url(self) -> str:
        """Return a plain HTTP address at which a browser on the same machine reaches it."""

    async def reload(self) -> list[str]:
        """Read boxd.toml again and enforce it. Return the keys whose change waits for a restart."""

    def take_up_restore(self) -> None:
        """Have the daemon stop its servers and start afresh from a backup. Raises if none has been made ready."""

    def shut_down(self) -> None:
        """Have the daemon stop, without waiting for the calls that are running."""
