"""The routes under /v1/servers that save, show, prepare and restart servers, and read their logs."""

import os
from collections.abc import AsyncGenerator, AsyncIterator
from http import HTTPStatus
from typing import Annotated, cast

from fastapi import Header, Query, Request

from boxd.api.bodies import JsonBody
from boxd.api.log_replies import EntriesReply
from boxd.api.openapi import Router, describe_body
from boxd.api.paced_reply import PacedJsonReply
from boxd.api.parameters import ADMINS_ONLY, CallerParam, IfNoneMatchHeader, NameParam, ServicesParam, UsableNameParam
from boxd.api.replies import JsonLines, JsonReply, stream_progress
from boxd.api.schemas.diagnostics import EventJson
from boxd.api.schemas.servers import LogEntryJson, LogReply, RestartReply, ServerJson, ServersReply
from boxd.api.server_status import add_details, server_json
from boxd.api.services import Services
from boxd.catalog.pacing import Pace, json_elements
from boxd.errors import NotFoundError
from boxd.model.installer_variables import CallersEnv, from_header
from boxd.model.server import ServerSpec
from boxd.protocol.messages import dump
from boxd.provision.home_names import Origin
from boxd.registry.agents import Caller
from boxd.relay.trial import try_out
from boxd.telemetry.progress import Listener

router = Router(prefix="/v1/servers", tags=["servers"])

_ADMIN = Caller()
_MAX_PATH_CHARS = 4096


@router.get("")
async def list_servers(
    services: ServicesParam, caller: CallerParam, details: bool = False
) -> PacedJsonReply[ServersReply]:
    """List the saved servers, or an agent's. Only an admin sees their specs, and with `details` more of each status."""
    names = list(services.agents.servers_of(caller.agent))
    with_details = details and caller.admin
    if with_details:
        services.shown_plans.forget_the_oldest(services.servers.saved())

    async def texts() -> AsyncIterator[list[bytes]]:
        pace = Pace()
        for name in names:
            await pace.step()
            try:
                server = server_json(services, name, caller)
                if with_details:
                    await add_details(services, server)
            except NotFoundError:  # It was removed after the list had begun.
                continue
            yield [dump(server).encode()]

    async def pieces() -> AsyncIterator[bytes]:
        yield b'{"servers":['
        async for piece in json_elements(texts()):
            yield piece
        yield b"]}"

    return PacedJsonReply(pieces())


@router.post("", status_code=201, dependencies=ADMINS_ONLY, openapi_extra=describe_body(ServerSpec))
async def add_unsaved_server(
    services: ServicesParam,
    request: Request,
    caller: CallerParam,
    spec: JsonBody,
    label: str | None = None,
    directory: Annotated[str | None, Query(max_length=_MAX_PATH_CHARS)] = None,
    boxd_installer_env: Annotated[str, Header()] = "",
) -> JsonReply[ServerJson]:
    """Add a server that is not saved. It gets a generated `name`, and is gone after its last client.

    `label` names its log and its kept HOME. Without a label, the HOME is chosen by the command, the caller, and the
    `directory` that the caller works in.
    """
    identity = _identity_of(request, caller)
    is_the_daemons_user = identity == f"uid {os.geteuid()}"
    callers_env = CallersEnv(from_header(boxd_installer_env), is_the_daemons_user=is_the_daemons_user)

    added = await services.servers.add_unsaved(spec, label, Origin(identity, directory, callers_env))
    return JsonReply(server_json(services, added.server.name, _ADMIN, added.plan), HTTPStatus.CREATED)


@router.get("/{name}")
async def get_server(services: ServicesParam, name: UsableNameParam, caller: CallerParam) -> JsonReply[ServerJson]:
    """Show a server. Its keys and the values of `env` and `headers` are hidden, and writing them back keeps them."""
    return JsonReply(server_json(services, name, caller))


@router.put(
    "/{name}",
    dependencies=ADMINS_ONLY,
    openapi_extra=describe_body(ServerSpec),
    responses={201: {"description": "The server is new."}},
)
async def put_server(
    services: ServicesParam, name: NameParam, spec: JsonBody, if_none_match: IfNoneMatchHeader = ""
) -> JsonReply[ServerJson]:
    """Save a server, or replace its spec."""
    saved = await services.servers.save(name, spec, only_new=if_none_match == "*")
    status = HTTPStatus.CREATED if saved.is_new else HTTPStatus.OK
    return JsonReply(server_json(services, name, _ADMIN, saved.plan), status)


@router.patch("/{name}", dependencies=ADMINS_ONLY, openapi_extra=describe_body(ServerSpec))
async def patch_server(services: ServicesParam, name: NameParam, patch: JsonBody) -> JsonReply[ServerJson]:
    """Change part of a server's spec. The body is a JSON merge patch, in which null removes a key."""
    saved = await services.servers.save(name, patch, patch=True)
    return JsonReply(server_json(services, name, _ADMIN, saved.plan))


@router.delete("/{name}", status_code=204, dependencies=ADMINS_ONLY)
async def remove_server(services: ServicesParam, name: NameParam) -> None:
    """Remove a server and its log, and stop its processes."""
    _require_spec_or_log(services, name)
    await services.servers.remove(name)


@router.post("/{name}/prepare")
async def prepare_server(services: ServicesParam, name: UsableNameParam, caller: CallerParam) -> JsonLines[EventJson]:
    """Get a server's image, stage its project, install its packages and open its session, without starting it."""
    # Once the stream has begun, a refusal could no longer have its own status.
    services.connector.admit(name, _ADMIN)
    return stream_progress(lambda listener: services.upkeep.prepare(name, caller, listener))


@router.post("/{name}/update", dependencies=ADMINS_ONLY)
async def update_server(services: ServicesParam, name: NameParam) -> JsonLines[EventJson]:
    """Resolve a server's dependencies afresh. They replace the old ones only if the server starts on them."""
    services.connector.admit(name, _ADMIN)
    limits = services.config().limits

    async def update(listener: Listener) -> None:
        await services.upkeep.update(name, listener, lambda lease: try_out(lease, limits))

    return stream_progress(update)


@router.post("/{name}/restart", dependencies=ADMINS_ONLY)
async def restart_server(services: ServicesParam, name: NameParam) -> JsonReply[RestartReply]:
    """Stop a server's processes. The next client, or the next call to a shared server, gets a new one."""
    # LangBot's servers have a label but no spec that could be looked up, so a process also shows that a server exists.
    if not services.processes.of_server(name, is_saved=False):
        services.servers.get(name)
    return JsonReply({"stopped": await services.servers.restart(name)})


@router.get("/{name}/logs", dependencies=ADMINS_ONLY)
async def server_logs(
    services: ServicesParam, name: NameParam, tail: Annotated[int, Query(ge=0)] = 200, follow: bool = False
) -> EntriesReply[LogReply] | JsonLines[LogEntryJson]:
    """Read the last `tail` lines of a server's log. With `follow`, stream those and then each new one."""
    _require_spec_or_log(services, name)
    label = services.servers.label(name)
    if follow:
        return JsonLines(cast(AsyncGenerator[LogEntryJson], services.logs.follow(label, tail)))
    return EntriesReply("logs", await services.logs.read(label, tail))


def _identity_of(request: Request, caller: Caller) -> str:
    """Return who makes a request: a token, as in "token ci", or a user of the Unix socket, as in "uid 1000"."""
    if caller.token:
        return f"token {caller.token}"
    return request.client.host if request.client else ""


def _require_spec_or_log(services: Services, name: str) -> None:
    """Raise unless a server is known. A label's log and kept HOME outlast the daemon that knew its spec."""
    if not services.logs.exists(name) and not services.servers.is_damaged(name):
        services.servers.get(name)
