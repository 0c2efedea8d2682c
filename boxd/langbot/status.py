"""The replies that tell LangBot how healthy and how full its runtime is."""

from collections.abc import Callable, Collection

from boxd.backends import Backend
from boxd.errors import BoxdError
from boxd.langbot.session_table import SessionTable
from boxd.langbot.sessions import MAX_EXITED_PROCESSES, LangBotSession
from boxd.langbot.wire import Payload
from boxd.model.config import Config
from boxd.supervisor.sessions import Sessions


class RuntimeStatus:
    """Describes the daemon in the terms of LangBot's own runtime."""

    def __init__(self, config: Callable[[], Config], backend: Backend, daemon_sessions: Sessions) -> None:
        self._config = config
        self._backend = backend
        self._daemon_sessions = daemon_sessions

    async def describe_backend(self) -> Payload:
        """Check the backend, and say whether it can run sandboxes now."""
        try:
            await self._backend.health()
        except BoxdError as error:
            return {"name": self._backend.name, "available": False, "error": f"{error.message} {error.hint}"}
        return {"name": self._backend.name, "available": True}

    async def describe(self, table: SessionTable) -> Payload:
        """Describe the backend, the limits, and how much of them the token that owns `table` has left."""
        backend = await self.describe_backend()
        limits = self._config().limits
        sessions = table.all()

        # `max_sessions` limits both LangBot's sessions and boxd's own, so the larger number counts.
        busy_daemon_sessions = sum(1 for slot in self._daemon_sessions.slots if slot.occupants)
        used = max(len(sessions), busy_daemon_sessions)

        return count_activity(sessions) | {
            "backend": backend,
            "session_ttl_sec": limits.session_idle_sec,
            "limits": {
                "max_sessions": limits.max_sessions,
                "max_managed_processes": min(limits.max_sessions, limits.max_processes),
                "max_completed_processes": MAX_EXITED_PROCESSES,
            },
            "capacity": {
                "limit": limits.max_sessions,
                "used": used,
                "remaining": max(limits.max_sessions - used, 0),
            },
        }


def count_activity(sessions: Collection[LangBotSession]) -> Payload:
    """Count the sessions, and the managed processes that run in them."""
    return {
        "active_sessions": len(sessions),
        "managed_processes": sum(session.running_process_count for session in sessions),
    }
