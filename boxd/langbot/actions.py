"""The actions that LangBot can send on its control socket, with a method for each."""

from collections.abc import Awaitable, Callable

from boxd.errors import InvalidRequestError
from boxd.langbot.failures import CloudOnlyError
from boxd.langbot.session_table import SessionTable
from boxd.langbot.status import RuntimeStatus, count_activity
from boxd.langbot.storage import measure_workspace
from boxd.langbot.wire import ActionTarget, Payload, SessionSpec, StartProcessAction, WorkspaceContext, parse_payload
from boxd.policy.paths import PathPolicy
from boxd.protocol.messages import get_object
from boxd.tasks import in_thread

PING = "__ping"

_CLOUD_ONLY_ACTIONS = (
    "box_upsert_sandbox_admission_grant",
    "box_revoke_sandbox_admission_grant",
    "box_verify_shared_workspace",
)
_MAX_SHOWN_ACTION_CHARS = 80


class Actions:
    """Performs the actions of one control token, on that token's sessions."""

    def __init__(self, sessions: SessionTable, status: RuntimeStatus, paths: Callable[[], PathPolicy]) -> None:
        self._sessions = sessions
        self._status = status
        self._paths = paths
        self._workspace_actions: dict[str, Callable[[WorkspaceContext, Payload], Awaitable[Payload]]] = {
            "box_create_session": self._create_session,
            "box_exec": self._execute,
            "box_get_sessions": self._list_sessions,
            "box_get_session": self._get_session,
            "box_delete_session": self._delete_session,
            "box_start_managed_process": self._start_process,
            "box_get_managed_process": self._get_process,
            "box_stop_managed_process": self._stop_process,
            "box_get_storage_analysis": self._analyze_storage,
        }

    async def perform(self, request: Payload, instance_id: str) -> Payload:
        """Perform a request's action, and return the data of its reply. `instance_id` is that of its socket."""
        action = request.get("action")
        data = get_object(request, "data")

        if action == PING:
            return {}
        if action == "box_init":
            return _initialize(data)
        if action in ("box_health", "box_get_backend_info"):
            return await self._status.describe_backend()
        if action == "box_status":
            return await self._status.describe(self._sessions)
        if action == "box_shutdown":
            return await self._shut_down(instance_id)
        if action in _CLOUD_ONLY_ACTIONS:
            raise CloudOnlyError(str(action))
        if not isinstance(action, str) or action not in self._workspace_actions:
            raise InvalidRequestError(f"There is no action {action_name(request)!r}.", "boxd serves LangBot 4.11.")

        context = _parse_context(request.get("context"), instance_id)
        await self._sessions.follow_generation(context)
        return await self._workspace_actions[action](context, data)

    async def _shut_down(self, instance_id: str) -> Payload:
        """Delete the sessions of a LangBot that is exiting. The daemon has other users, and runs on."""
        its_sessions = [session for session in self._sessions.all() if session.context.instance_uuid == instance_id]
        await self._sessions.delete(its_sessions)
        return {}

    async def _create_session(self, context: WorkspaceContext, data: Payload) -> Payload:
        spec = parse_payload(SessionSpec, data)
        session = self._sessions.get_or_add(context, spec)
        await session.create(spec)
        return session.describe()

    async def _execute(self, context: WorkspaceContext, data: Payload) -> Payload:
        spec = parse_payload(SessionSpec, data)
        if not spec.cmd:
            raise InvalidRequestError("cmd: there is nothing to run.", "Give a command.")
        session = self._sessions.get_or_add(context, spec)
        return await session.execute(spec)

    async def _list_sessions(self, context: WorkspaceContext, data: Payload) -> Payload:
        return {"sessions": [session.describe() for session in self._sessions.in_workspace(context)]}

    async def _get_session(self, context: WorkspaceContext, data: Payload) -> Payload:
        target = parse_payload(ActionTarget, data)
        session = self._sessions.get(context, target.session_id)

        reply = session.describe()
        processes = session.processes()
        if processes:
            reply["managed_processes"] = {process_id: process.describe() for process_id, process in processes.items()}
        return reply

    async def _delete_session(self, context: WorkspaceContext, data: Payload) -> Payload:
        target = parse_payload(ActionTarget, data)
        session = self._sessions.get(context, target.session_id)
        await self._sessions.delete([session])
        return {"deleted": session.id}

    async def _start_process(self, context: WorkspaceContext, data: Payload) -> Payload:
        start = parse_payload(StartProcessAction, data)
        session = self._sessions.get(context, start.session_id)
        process = await session.start_process(start.spec)
        return process.describe()

    async def _get_process(self, context: WorkspaceContext, data: Payload) -> Payload:
        target = parse_payload(ActionTarget, data)
        session = self._sessions.get(context, target.session_id)
        return session.get_process(target.process_id).describe()

    async def _stop_process(self, context: WorkspaceContext, data: Payload) -> Payload:
        target = parse_payload(ActionTarget, data)
        session = self._sessions.get(context, target.session_id)
        await session.stop_process(target.process_id)
        return {"stopped": target.process_id}

    async def _analyze_storage(self, context: WorkspaceContext, data: Payload) -> Payload:
        sessions = self._sessions.in_workspace(context)
        workspaces = {session.spec.workspace for session in sessions if session.spec.workspace}

        directories = []
        for workspace in sorted(workspaces):
            paths = await in_thread(self._paths)
            directories += await in_thread(measure_workspace, paths, workspace)

        size_bytes = sum(directory["size_bytes"] for directory in directories if directory["kind"] == "root")
        return {"size_bytes": size_bytes, "directories": directories} | count_activity(sessions)


def action_name(request: Payload) -> str:
    """Return a request's action for a message or a log, whatever its type and its length."""
    return str(request.get("action"))[:_MAX_SHOWN_ACTION_CHARS]


def _initialize(data: Payload) -> Payload:
    # The rest of the data is the policy that LangBot would like. It is ignored, since boxd has its own.
    if get_object(data, "admission").get("required"):
        raise CloudOnlyError("Sandbox admission")
    return {"initialized": True}


def _parse_context(context: object, instance_id: str) -> WorkspaceContext:
    if not isinstance(context, dict) or context.get("instance_uuid") != instance_id:
        raise InvalidRequestError("context: it must name this connection's instance.", "Send LangBot's own.")
    return parse_payload(WorkspaceContext, context)
