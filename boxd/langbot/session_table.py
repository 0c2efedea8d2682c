"""The sessions of one control token: finding, adding and deleting them."""

import asyncio
from collections.abc import Callable, Iterable

from boxd.errors import CapacityError, InvalidRequestError
from boxd.langbot.failures import NoSessionError
from boxd.langbot.sessions import LangBotSession
from boxd.langbot.wire import SessionSpec, WorkspaceContext
from boxd.model.config import Config
from boxd.tasks import Tasks

# Makes a session. Its third argument is what the session calls when it should be deleted.
SessionFactory = Callable[[WorkspaceContext, SessionSpec, Callable[[LangBotSession], object]], LangBotSession]

_MAX_REMEMBERED_WORKSPACES = 10_000
_MAX_SHOWN_ID_CHARS = 300


class SessionTable:
    """The sessions that one control token has made, in all of its workspaces."""

    def __init__(self, config: Callable[[], Config], new_session: SessionFactory) -> None:
        self._config = config
        self._new_session = new_session
        self._sessions_by_full_id: dict[str, LangBotSession] = {}
        self._generations_by_namespace: dict[str, int] = {}
        self._closing = Tasks()

    def all(self) -> list[LangBotSession]:
        """Return every session, including those that the policy has not admitted yet."""
        return list(self._sessions_by_full_id.values())

    def in_workspace(self, context: WorkspaceContext) -> list[LangBotSession]:
        """Return the admitted sessions of one workspace."""
        return [session for session in self.all() if session.context == context and session.is_admitted]

    def get(self, context: WorkspaceContext, session_id: str) -> LangBotSession:
        """Return an admitted session of a workspace, or raise `NoSessionError`."""
        return self._get(context.full_session_id(session_id), shown_id=session_id)

    def get_by_full_id(self, full_id: str) -> LangBotSession:
        """Like `get`, for the id in the path of a relay socket."""
        return self._get(full_id, shown_id=full_id)

    def get_or_add(self, context: WorkspaceContext, spec: SessionSpec) -> LangBotSession:
        """Return the session that a request names, and add it if it is new. It is not admitted until it is created."""
        full_id = context.full_session_id(spec.session_id)
        if full_id not in self._sessions_by_full_id:
            self._make_room_for(spec)
            self._sessions_by_full_id[full_id] = self._new_session(context, spec, self._begin_deleting)
        return self._sessions_by_full_id[full_id]

    async def follow_generation(self, context: WorkspaceContext) -> None:
        """Refuse a workspace's older generations, and delete its sessions when a newer one appears.

        LangBot counts the generation up when it moves a workspace, and nothing from before the move may run on.
        """
        namespace = context.namespace
        requested = context.placement_generation
        known = self._generations_by_namespace.get(namespace, requested)
        if requested < known:
            raise InvalidRequestError(
                f"context: this workspace is at placement generation {known}, not {requested}.", "Use the newer one."
            )

        self._generations_by_namespace[namespace] = requested
        if len(self._generations_by_namespace) > _MAX_REMEMBERED_WORKSPACES:
            oldest = next(iter(self._generations_by_namespace))
            del self._generations_by_namespace[oldest]

        if requested > known:
            await self.delete(session for session in self.all() if session.context.namespace == namespace)

    async def delete(self, sessions: Iterable[LangBotSession]) -> None:
        """Delete sessions, and wait until all that ran in them is gone. If the caller is cancelled, that goes on."""
        closings = [self._begin_deleting(session) for session in sessions]
        await asyncio.shield(asyncio.gather(*closings))

    async def close(self) -> None:
        """Delete every session, and wait also for those whose deletion began earlier."""
        await self.delete(self.all())
        await self._closing.close()

    def _get(self, full_id: str, *, shown_id: str) -> LangBotSession:
        session = self._sessions_by_full_id.get(full_id)
        if session is None or not session.is_admitted:
            raise NoSessionError(f"There is no session {shown_id[:_MAX_SHOWN_ID_CHARS]}.", "Create it first.")
        return session

    def _make_room_for(self, spec: SessionSpec) -> None:
        limit = self._config().limits.max_sessions
        # LangBot runs its servers in persistent sessions. Idle sessions of conversations must not shut them out.
        if spec.persistent and len(self._sessions_by_full_id) >= limit:
            self._evict_longest_idle()
        if len(self._sessions_by_full_id) >= limit:
            raise CapacityError(
                f"LangBot has {limit} sessions.", "Wait for one to end, or raise limits.max_sessions in boxd.toml."
            )

    def _evict_longest_idle(self) -> None:
        idle_since = {session: session.idle_since for session in self.all() if session.idle_since}
        if idle_since:
            self._begin_deleting(min(idle_since, key=lambda session: idle_since[session]))

    def _begin_deleting(self, session: LangBotSession) -> asyncio.Task[None]:
        del self._sessions_by_full_id[session.full_id]
        return session.close(self._closing)
