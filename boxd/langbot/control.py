"""The actions of LangBot's control socket, and the sessions of one control token."""

import asyncio
from collections.abc import Callable
from typing import Any

from boxd.errors import BoxdError, CapacityError, InvalidRequestError
from boxd.langbot import workspace
from boxd.langbot.failures import CloudOnlyError, NoSessionError
from boxd.langbot.services import LangBotServices
from boxd.langbot.sessions import MAX_EXITED, LangBotSession
from boxd.langbot.shells import Shells
from boxd.langbot.wire import Context, Naming, SessionSpec, Start, read
from boxd.protocol.messages import get_object
from boxd.tasks import Tasks, in_thread

Data = dict[str, Any]

_CLOUD_ONLY = (
    "box_upsert_sandbox_admission_grant",
    "box_revoke_sandbox_admission_grant",
    "box_verify_shared_workspace",
)
_MAX_WORKSPACES = 10_000


class Control:
    """No token reaches another's sessions, whatever ids it gives."""

    def __init__(self, services: LangBotServices, shells: Shells) -> None:
        # The actions that are under way. They go on when their socket closes.
        self.actions = Tasks()
        self.is_closed = asyncio.Event()
        self._services = services
        self._shells = shells
        self._closing = Tasks()
        self._sessions: dict[str, LangBotSession] = {}
        self._generations: dict[str, int] = {}

    async def act(self, instance: str, action: object, data: Data, context: object) -> Data:
        match action:
            case "__ping":
                return {}
            case "box_init":  # The rest is LangBot's wishes for a policy, and boxd has its own.
                if get_object(data, "admission").get("required"):
                    raise CloudOnlyError("Sandbox admission")
                return {"initialized": True}
            case "box_health" | "box_get_backend_info":
                return await self._backend()
            case "box_status":
                return await self._status()
            case "box_shutdown":
                await self._delete(lambda session: session.context.instance_uuid == instance)
                return {}
            case _ if action in _CLOUD_ONLY:
                raise CloudOnlyError(str(action))
        if not isinstance(action, str) or action not in _IN_A_WORKSPACE:
            raise InvalidRequestError(f"There is no action {str(action)[:80]!r}.", "boxd serves LangBot 4.11.")
        if not isinstance(context, dict) or context.get("instance_uuid") != instance:
            raise InvalidRequestError("context: it must name this connection's instance.", "Send LangBot's own.")
        await self._follow_generation(where := read(Context, context))
        return await _IN_A_WORKSPACE[action](self, where, data)

    def session(self, physical_id: str, shown: str) -> LangBotSession:
        if (session := self._sessions.get(physical_id)) is None or not session.is_admitted:
            raise NoSessionError(f"There is no session {shown[:300]}.", "Create it first.")
        return session

    async def close(self) -> None:
        self.is_closed.set()
        await self.actions.close()
        await self._delete(lambda session: True)
        await self._closing.close()

    async def _create_session(self, context: Context, data: Data) -> Data:
        await (session := self._find_or_add(context, spec := read(SessionSpec, data))).create(spec)
        return session.info()

    async def _exec(self, context: Context, data: Data) -> Data:
        if not (spec := read(SessionSpec, data)).cmd:
            raise InvalidRequestError("cmd: there is nothing to run.", "Give a command.")
        return await self._find_or_add(context, spec).execute(spec)

    async def _get_sessions(self, context: Context, data: Data) -> Data:
        return {"sessions": [session.info() for session in self._of(context)]}

    async def _get_session(self, context: Context, data: Data) -> Data:
        session = self._named(context, read(Naming, data))
        processes = {name: managed.info() for name, managed in session.processes().items()}
        return session.info() | ({"managed_processes": processes} if processes else {})

    async def _delete_session(self, context: Context, data: Data) -> Data:
        session = self._named(context, read(Naming, data))
        await self._delete(lambda each: each is session)
        return {"deleted": session.id}

    async def _start_process(self, context: Context, data: Data) -> Data:
        start = read(Start, data)
        return (await self._named(context, start).start(start.spec)).info()

    async def _get_process(self, context: Context, data: Data) -> Data:
        naming = read(Naming, data)
        return self._named(context, naming).process(naming.process_id).info()

    async def _stop_process(self, context: Context, data: Data) -> Data:
        naming = read(Naming, data)
        await self._named(context, naming).stop(naming.process_id)
        return {"stopped": naming.process_id}

    async def _get_storage(self, context: Context, data: Data) -> Data:
        sessions, directories = self._of(context), []
        for path in sorted({session.spec.workspace for session in sessions if session.spec.workspace}):
            directories += await in_thread(workspace.measure, await in_thread(self._services.servers.paths), path)
        size = sum(each["size_bytes"] for each in directories if each["kind"] == "root")
        return {"size_bytes": size, "directories": directories, **_counts(sessions)}

    async def _backend(self) -> Data:
        try:
            await self._services.backend.check()
        except BoxdError as error:
            return {"name": self._services.backend.name, "available": False, "error": f"{error.message} {error.hint}"}
        return {"name": self._services.backend.name, "available": True}

    async def _status(self) -> Data:
        backend, limits = await self._backend(), self._services.config().limits
        used = max(len(self._sessions), sum(bool(slot.leases) for slot in self._services.sessions.slots))
        return _counts(list(self._sessions.values())) | {
            "backend": backend,
            "session_ttl_sec": limits.session_idle_sec,
            "limits": {
                "max_sessions": limits.max_sessions,
                "max_managed_processes": min(limits.max_sessions, limits.max_processes),
                "max_completed_processes": MAX_EXITED,
            },
            "capacity": {"limit": limits.max_sessions, "used": used, "remaining": max(limits.max_sessions - used, 0)},
        }

    def _of(self, context: Context) -> list[LangBotSession]:
        return [session for session in self._sessions.values() if session.context == context and session.is_admitted]

    def _named(self, context: Context, naming: Naming) -> LangBotSession:
        return self.session(context.prefix + naming.session_id, naming.session_id)

    def _find_or_add(self, context: Context, spec: SessionSpec) -> LangBotSession:
        if (key := context.prefix + spec.session_id) not in self._sessions:
            limit, idle = (
                self._services.config().limits.max_sessions,
                [each for each in self._sessions.values() if each.idle_since],
            )
            if (
                len(self._sessions) >= limit and idle and spec.persistent
            ):  # Conversations must not shut out the servers.
                self._drop(min(idle, key=lambda each: each.idle_since or 0))
            if len(self._sessions) >= limit:
                raise CapacityError(
                    f"LangBot has {limit} sessions.", "Wait for one to end, or raise limits.max_sessions in boxd.toml."
                )
            self._sessions[key] = LangBotSession(self._services, self._shells, context, spec, self._drop)
        return self._sessions[key]

    async def _follow_generation(self, context: Context) -> None:
        """When LangBot moves a workspace it counts up, and what the older placement had must go."""
        namespace, generation = context.namespace, context.placement_generation
        if generation < (known := self._generations.get(namespace, generation)):
            raise InvalidRequestError(
                f"context: this workspace is at placement generation {known}, not {generation}.", "Use the newer one."
            )
        self._generations[namespace] = generation
        if len(self._generations) > _MAX_WORKSPACES:
            del self._generations[next(iter(self._generations))]
        if generation > known:
            await self._delete(lambda each: each.context.namespace == namespace)

    def _drop(self, session: LangBotSession) -> asyncio.Task[None]:
        del self._sessions[session.context.prefix + session.id]
        return session.close(self._closing)

    async def _delete(self, is_chosen: Callable[[LangBotSession], bool]) -> None:
        await asyncio.shield(asyncio.gather(*map(self._drop, list(filter(is_chosen, self._sessions.values())))))


def _counts(sessions: list[LangBotSession]) -> Data:
    return {"active_sessions": len(sessions), "managed_processes": sum(session.running for session in sessions)}


_IN_A_WORKSPACE = {
    "box_create_session": Control._create_session,
    "box_exec": Control._exec,
    "box_get_sessions": Control._get_sessions,
    "box_get_session": Control._get_session,
    "box_delete_session": Control._delete_session,
    "box_start_managed_process": Control._start_process,
    "box_get_managed_process": Control._get_process,
    "box_stop_managed_process": Control._stop_process,
    "box_get_storage_analysis": Control._get_storage,
}
