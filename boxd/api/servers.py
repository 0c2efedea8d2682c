"""The routes under /v1/servers, but for the relay."""

import os
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response

from boxd.api.bodies import JsonBody
from boxd.api.openapi import describe_body
from boxd.api.overview import overview
from boxd.api.parameters import (
    ADMINS_ONLY,
    CallerParam,
    NameParam,
    ServicesParam,
    UsableNameParam,
)
from boxd.api.replies import STREAMS_EVENTS, JsonLines, as_json, progress_of
from boxd.api.services import Services
from boxd.errors import NotFoundError
from boxd.model.installer_variables import CallersEnv, from_header
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan
from boxd.provision.home_names import Origin
from boxd.registry.agents import Caller
from boxd.registry.warnings import warnings_about
from boxd.relay.trial import try_out

router = APIRouter(prefix="/v1/servers", tags=["servers"])
_SPEC = describe_body(ServerSpec)
_ADMIN = Caller()


def _shown(
    daemon: Services, name: str, caller: Caller = _ADMIN, *, plan: Plan | RemotePlan | None = None
) -> dict[str, Any]:
    spec, admin = daemon.servers.get(name), caller.admin
    is_saved = daemon.servers.is_saved(name)
    of_everyone = daemon.processes.of_server(name, is_saved=is_saved)
    processes = [each for each in of_everyone if caller.agent in (None, each.server.agent)]
    status: dict[str, object] = {"processes": sum(not each.is_warm for each in processes)}
    if spec.warm and not caller.agent:
        status["warm"] = sum(each.is_warm and each.state == "starting" for each in processes)
    if plan:
        notices = warnings_about(spec, plan, daemon.secrets, is_saved=is_saved)
        status["warnings"] = [notice.text for notice in notices]
        status["notices"] = [notice.as_json() for notice in notices]
    if admin and (refused := daemon.refusals.shown(daemon.servers.label(name))):
        status["refused"] = refused
    return {"name": name, **(spec.shown() if admin else {"enabled": spec.enabled}), "status": status}


def _require_known(daemon: Services, name: str) -> None:
    """A label's log and kept HOME outlast the daemon that knew its spec, so a log is proof enough."""
    if not daemon.logs.exists(name):
        daemon.servers.get(name)


@router.get("")
async def list_servers(daemon: ServicesParam, caller: CallerParam, details: bool = False) -> Response:
    """The saved servers, or an agent's. Only an admin sees their specs, and with `details` how each stands."""
    servers = [_shown(daemon, name, caller) for name in daemon.agents.servers_of(caller.agent)]
    for server in list(servers) if details and caller.admin else ():
        try:
            server["status"] |= await overview(daemon, server["name"])
        except NotFoundError:  # It was removed meanwhile.
            servers.remove(server)
    return as_json({"servers": servers})


@router.post("", status_code=201, dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def add_unsaved_server(
    daemon: ServicesParam,
    request: Request,
    caller: CallerParam,
    spec: JsonBody,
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
    added = await daemon.servers.add_unsaved(spec, label, origin)
    return _shown(daemon, added.server.name, plan=added.plan)


@router.get("/{name}")
async def get_server(daemon: ServicesParam, name: UsableNameParam, caller: CallerParam) -> dict[str, Any]:
    """The spec, with its keys and each value of `env` and `headers` hidden. Writing it back keeps them."""
    return _shown(daemon, name, caller)


@router.put("/{name}", dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def put_server(
    daemon: ServicesParam,
    name: NameParam,
    spec: JsonBody,
    response: Response,
    if_none_match: Annotated[str, Header()] = "",
) -> dict[str, Any]:
    """Save a server. With `If-None-Match: *`, one that exists is not replaced."""
    saved = await daemon.servers.save(name, spec, only_new=if_none_match == "*")
    response.status_code = 201 if saved.is_new else 200
    return _shown(daemon, name, plan=saved.plan)


@router.patch("/{name}", dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def patch_server(daemon: ServicesParam, name: NameParam, patch: JsonBody) -> dict[str, Any]:
    """Change part of a spec, as a JSON merge patch: null removes a key."""
    saved = await daemon.servers.save(name, patch, patch=True)
    return _shown(daemon, name, plan=saved.plan)


@router.delete("/{name}", status_code=204, dependencies=ADMINS_ONLY)
async def remove_server(daemon: ServicesParam, name: NameParam) -> None:
    _require_known(daemon, name)
    await daemon.servers.remove(name)


@router.post("/{name}/prepare", responses=STREAMS_EVENTS, response_class=Response)
async def prepare_server(daemon: ServicesParam, name: UsableNameParam, caller: CallerParam) -> Response:
    """Get the image, stage, install and open a session, without starting the server."""
    daemon.connector.admit(name, _ADMIN)
    return progress_of(lambda listener: daemon.upkeep.prepare(name, caller, listener))


@router.post("/{name}/update", dependencies=ADMINS_ONLY, responses=STREAMS_EVENTS, response_class=Response)
async def update_server(daemon: ServicesParam, name: NameParam) -> Response:
    """Resolve the dependencies afresh. They replace the old ones only if the server starts on them."""
    daemon.connector.admit(name, _ADMIN)
    limits = daemon.config().limits
    return progress_of(lambda listener: daemon.upkeep.update(name, listener, lambda lease: try_out(lease, limits)))


@router.post("/{name}/restart", dependencies=ADMINS_ONLY)
async def restart_server(daemon: ServicesParam, name: NameParam) -> dict[str, int]:
    """Stop the server's processes. The next client, or the next call of a shared one, gets a new one."""
    # LangBot's servers have a label and no spec that could be asked for, so a process is proof enough.
    if not daemon.processes.of_server(name, is_saved=False):
        daemon.servers.get(name)
    return {"stopped": await daemon.servers.restart(name)}


@router.get("/{name}/logs", dependencies=ADMINS_ONLY, response_model=None)
async def server_logs(
    daemon: ServicesParam, name: NameParam, tail: Annotated[int, Query(ge=0)] = 200, follow: bool = False
) -> dict[str, Any] | Response:
    """The last lines of the log. With `follow`, a stream of one JSON object a line."""
    _require_known(daemon, name)
    name = daemon.servers.label(name)
    return JsonLines(daemon.logs.follow(name, tail)) if follow else {"logs": daemon.logs.tail(name, tail)}
