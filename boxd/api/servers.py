"""The routes under /v1/servers, but for the relay."""

import os
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response

from boxd.api.context import ADMINS_ONLY, Body, Daemon, Name, TheCaller, TheRuntime, UsableName, takes
from boxd.api.replies import STREAMS_EVENTS, JsonLines, as_json, progress_of
from boxd.catalog.overview import overview
from boxd.errors import NotFoundError
from boxd.model.installer_variables import CallersEnv, from_header
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan
from boxd.provision.home_names import Origin
from boxd.registry.agents import Caller
from boxd.relay.process_relay import try_out
from boxd.supervisor.runtime import Runtime

router = APIRouter(prefix="/v1/servers", tags=["servers"])
_SPEC = takes(ServerSpec)
_ADMIN = Caller()


def _shown(
    runtime: Runtime, name: str, caller: Caller = _ADMIN, *, plan: Plan | RemotePlan | None = None
) -> dict[str, Any]:
    spec, admin = runtime.servers.get(name), caller.admin
    processes = [each for each in runtime.processes_of(name) if caller.agent in (None, each.journal.agent)]
    status: dict[str, object] = {"processes": sum(not each.is_warm for each in processes)}
    if spec.warm and not caller.agent:
        status["warm"] = sum(each.is_warm and each.state == "starting" for each in processes)
    if plan:
        notices = runtime.warnings(name, spec, plan)
        status["warnings"] = [notice.text for notice in notices]
        status["notices"] = [notice.as_json() for notice in notices]
    if admin and (refused := runtime.refusals.shown(runtime.servers.label(name))):
        status["refused"] = refused
    return {"name": name, **(spec.shown() if admin else {"enabled": spec.enabled}), "status": status}


@router.get("")
async def list_servers(daemon: Daemon, caller: TheCaller, details: bool = False) -> Response:
    """The saved servers, or an agent's. Only an admin sees their specs, and with `details` how each stands."""
    servers = [_shown(daemon.runtime, name, caller) for name in daemon.runtime.agents.servers_of(caller.agent)]
    for server in list(servers) if details and caller.admin else ():
        try:
            server["status"] |= await overview(daemon.catalog, server["name"])
        except NotFoundError:  # It was removed meanwhile.
            servers.remove(server)
    return as_json({"servers": servers})


@router.post("", status_code=201, dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def add_unsaved_server(
    runtime: TheRuntime,
    request: Request,
    caller: TheCaller,
    spec: Body,
    label: str | None = None,
    directory: Annotated[str | None, Query(max_length=4096)] = None,
    boxd_installer_env: Annotated[str, Header()] = "",
) -> dict[str, Any]:
    """A server with a generated `name`, which is gone after its last client. `label` names its log and kept HOME.

    Without one, the HOME goes by the command, the caller, and the `directory` that the caller works in.
    """
    socket_user = request.client.host if request.client else ""
    who = f"token {caller.token}" if caller.token else socket_user
    callers_env = CallersEnv(from_header(boxd_installer_env), is_the_daemons_user=who == f"uid {os.geteuid()}")
    origin = Origin(who, directory, callers_env)
    name, plan = await runtime.add_unsaved(spec, label, origin)
    return _shown(runtime, name, plan=plan)


@router.get("/{name}")
async def get_server(runtime: TheRuntime, name: UsableName, caller: TheCaller) -> dict[str, Any]:
    """The spec, with its keys and each value of `env` and `headers` hidden. Writing it back keeps them."""
    return _shown(runtime, name, caller)


@router.put("/{name}", dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def put_server(
    runtime: TheRuntime, name: Name, spec: Body, response: Response, if_none_match: Annotated[str, Header()] = ""
) -> dict[str, Any]:
    """Save a server. With `If-None-Match: *`, one that exists is not replaced."""
    is_new, plan = await runtime.save(name, spec, only_new=if_none_match == "*")
    response.status_code = 201 if is_new else 200
    return _shown(runtime, name, plan=plan)


@router.patch("/{name}", dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def patch_server(runtime: TheRuntime, name: Name, patch: Body) -> dict[str, Any]:
    """Change part of a spec, as a JSON merge patch: null removes a key."""
    _, plan = await runtime.save(name, patch, patch=True)
    return _shown(runtime, name, plan=plan)


@router.delete("/{name}", status_code=204, dependencies=ADMINS_ONLY)
async def remove_server(runtime: TheRuntime, name: Name) -> None:
    await runtime.remove(name)


@router.post("/{name}/prepare", responses=STREAMS_EVENTS, response_class=Response)
async def prepare_server(runtime: TheRuntime, name: UsableName, caller: TheCaller) -> Response:
    """Get the image, stage, install and open a session, without starting the server."""
    runtime.usable(name)
    return progress_of(lambda listener: runtime.prepare(name, listener, caller))


@router.post("/{name}/update", dependencies=ADMINS_ONLY, responses=STREAMS_EVENTS, response_class=Response)
async def update_server(runtime: TheRuntime, name: Name) -> Response:
    """Resolve the dependencies afresh. They replace the old ones only if the server starts on them."""
    runtime.usable(name)
    limits = runtime.config().limits
    return progress_of(lambda listener: runtime.update(name, listener, lambda process: try_out(process, limits)))


@router.post("/{name}/restart", dependencies=ADMINS_ONLY)
async def restart_server(runtime: TheRuntime, name: Name) -> dict[str, int]:
    """Stop the server's processes. The next client, or the next call of a shared one, gets a new one."""
    return {"stopped": await runtime.restart(name)}


@router.get("/{name}/logs", dependencies=ADMINS_ONLY, response_model=None)
async def server_logs(
    runtime: TheRuntime, name: Name, tail: Annotated[int, Query(ge=0)] = 200, follow: bool = False
) -> dict[str, Any] | Response:
    """The last lines of the log. With `follow`, a stream of one JSON object a line."""
    runtime.check_known(name)
    name = runtime.servers.label(name)
    return JsonLines(runtime.logs.follow(name, tail)) if follow else {"logs": runtime.logs.tail(name, tail)}
