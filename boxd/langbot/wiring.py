"""Makes the parts of this package, and hands each one those parts of the daemon that it uses."""

from collections.abc import Callable
from dataclasses import dataclass

from boxd.backends import Backend
from boxd.langbot.actions import Actions
from boxd.langbot.session_table import SessionTable
from boxd.langbot.sessions import LangBotSession
from boxd.langbot.shells import Shell
from boxd.langbot.specs import SpecTranslator
from boxd.langbot.status import RuntimeStatus
from boxd.langbot.token_state import TokenState
from boxd.langbot.wire import SessionSpec, WorkspaceContext, label_for
from boxd.model.config import Config
from boxd.registry.servers import Servers
from boxd.relay.connector import Connector
from boxd.supervisor.sessions import Sessions
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.upkeep import Upkeep
from boxd.telemetry.monitor import Monitor


@dataclass(frozen=True, kw_only=True)
class LangBotServices:
    """The parts of the daemon that this package uses."""

    config: Callable[[], Config]
    backend: Backend
    servers: Servers
    supervisor: Supervisor
    sessions: Sessions
    upkeep: Upkeep
    connector: Connector
    monitor: Monitor


class TokenStateFactory:
    """Makes the state of each control token, and later the sessions and shells in it."""

    def __init__(self, services: LangBotServices) -> None:
        self._services = services
        self._translator = SpecTranslator(services.config, services.backend)
        self._status = RuntimeStatus(services.config, services.backend, services.sessions)

    def new_state(self) -> TokenState:
        """Return the state of a token that has no sessions yet."""
        sessions = SessionTable(self._services.config, self._new_session)
        actions = Actions(sessions, self._status, self._services.servers.paths)
        return TokenState(sessions, actions)

    def _new_session(
        self, context: WorkspaceContext, spec: SessionSpec, on_unused: Callable[[LangBotSession], object]
    ) -> LangBotSession:
        services = self._services
        return LangBotSession(
            context,
            spec,
            on_unused,
            shell=self._new_shell(label_for(spec.session_id)),
            backend_name=services.backend.name,
            config=services.config,
            paths=services.servers.paths,
            translator=self._translator,
            upkeep=services.upkeep,
            connector=services.connector,
        )

    def _new_shell(self, label: str) -> Shell:
        services = self._services
        return Shell(
            label,
            config=services.config,
            backend=services.backend,
            servers=services.servers,
            supervisor=services.supervisor,
            sessions=services.sessions,
        )
