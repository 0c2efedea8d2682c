"""What the LangBot bridge is given of the daemon."""

from collections.abc import Callable
from dataclasses import dataclass

from boxd.backends import Backend
from boxd.model.config import Config
from boxd.registry.servers import Servers
from boxd.relay.connector import Connector
from boxd.supervisor.sessions import Sessions
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.upkeep import Upkeep
from boxd.telemetry.monitor import Monitor


@dataclass(frozen=True, kw_only=True)
class LangBotServices:
    """The parts of the daemon that LangBot's actions call."""

    config: Callable[[], Config]
    backend: Backend
    servers: Servers
    supervisor: Supervisor
    sessions: Sessions
    upkeep: Upkeep
    connector: Connector
    monitor: Monitor
