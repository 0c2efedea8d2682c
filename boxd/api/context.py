"""What the routes are given: the daemon's parts, the caller's rights, and the request's values."""

import unicodedata
from dataclasses import replace
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request
from pydantic import ValidationError
from starlette.requests import HTTPConnection

from boxd.api.services import DaemonControls, Services
from boxd.catalog.catalog import Selection
from boxd.errors import ForbiddenError, InvalidRequestError, MessageTooLargeError
from boxd.model.base import Model, describe
from boxd.model.config import MEGABYTE
from boxd.model.raw import read_json
from boxd.registry.agents import Caller
from boxd.store import Token

M = TypeVar("M", bound=Model)
# Every model that a route takes.
BODIES: dict[str, type[Model]] = {}
AgentQuery = Annotated[list[str] | None, Query(max_length=1)]


# These are coroutines because FastAPI would run plain functions in a thread.
async def _services(connection: HTTPConnection) -> Services:
    services: Services = connection.app.state.services
    return services


async def _controls(connection: HTTPConnection) -> DaemonControls:
    controls: DaemonControls = connection.app.state.controls
    return controls


async def _is_admin(connection: HTTPConnection) -> bool:
    return bool(connection.scope["state"].get("scope") == "admin")


async def _admins_only(connection: HTTPConnection) -> None:
    if not await _is_admin(connection):
        raise ForbiddenError(
            "This token can only list and use saved servers.", "Use one made with `boxd token create NAME --admin`."
        )


async def _reads_metrics(connection: HTTPConnection) -> None:
    if connection.scope["state"].get("scope") not in ("admin", "metrics"):
        raise ForbiddenError("This token cannot read metrics.", "Use one made with `boxd token create NAME --metrics`.")


async def _name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


async def _caller(connection: HTTPConnection, agent: AgentQuery = None) -> Caller:
    token: Token | None = connection.scope["state"]["token"]
    caller = Caller(await _is_admin(connection), token.name if token else None, token.agent if token else None)
    return acting_as(await _services(connection), caller, await _name(agent[0])) if agent else caller


def acting_as(daemon: Services, caller: Caller, agent: str) -> Caller:
    if caller.agent not in (None, agent):
        raise ForbiddenError(f"This is for the agent {caller.agent!r} alone.", "Use a token of that other agent's.")
    daemon.agents.get(agent)
    return replace(caller, agent=agent)


async def _scope(
    connection: HTTPConnection,
    caller: Annotated[Caller, Depends(_caller)],
    servers: Annotated[list[str] | None, Query(description="Names, with commas between.")] = None,
) -> Selection:
    # A misspelt `agent` or `servers` would give every server.
    if unknown := connection.query_params.keys() - {"agent", "servers", "format", "wait", "token"}:
        raise InvalidRequestError(
            f"{min(unknown)[:80]!r} is not a parameter.", "They are agent, servers, format and wait."
        )
    names = [await _name(name.strip()) for value in servers or () for name in value.split(",")]
    return Selection(caller, None if servers is None else frozenset(filter(None, names)))


async def _usable_name(
    connection: HTTPConnection, name: Annotated[str, Depends(_name)], caller: Annotated[Caller, Depends(_caller)]
) -> str:
    daemon = await _services(connection)
    if caller.agent:
        daemon.agents.binding(caller.agent, name)
    elif daemon.servers.is_unsaved(name):
        await _admins_only(connection)
    return name


async def server_call(request: Request, name: str, agent: list[str] | None) -> tuple[Services, str, Caller, bytes]:
    """`Daemon`, `UsableName`, `TheCaller` and `MessageBytes`. FastAPI would take long to resolve them one by one."""
    caller = await _caller(request, agent)
    name = await _usable_name(request, await _name(name), caller)
    return await _services(request), name, caller, await _message_bytes(request)


async def _json_body(request: Request) -> object:
    return read_json(await _read(request, "max_body_mb") or b"{}")


async def _message_bytes(request: Request) -> bytes:
    return await _read(request, "max_message_mb")


async def _read(request: Request, setting: str) -> bytes:
    limit, body = getattr((await _services(request)).config().limits, setting), bytearray()

    def check(size: int) -> None:
        if size > limit * MEGABYTE:
            raise MessageTooLargeError(
                f"The request's body is larger than limits.{setting} ({limit} MB).",
                "Put large data in a file, or raise that limit in boxd.toml.",
                phase="policy",
            )

    check(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        body += chunk
        check(len(body))
    return bytes(body)


def parse_body(model: type[M], body: object) -> M:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise InvalidRequestError(describe(error), "Correct that field and send it again.") from None


Daemon = Annotated[Services, Depends(_services)]
Controls = Annotated[DaemonControls, Depends(_controls)]
Name = Annotated[str, Depends(_name)]
TheCaller = Annotated[Caller, Depends(_caller)]
TheScope = Annotated[Selection, Depends(_scope)]
MessageBytes = Annotated[bytes, Depends(_message_bytes)]
UsableName = Annotated[str, Depends(_usable_name)]
Body = Annotated[object, Depends(_json_body)]
ADMINS_ONLY = [Depends(_admins_only)]
READS_METRICS = [Depends(_reads_metrics)]


def takes(model: type[Model]) -> dict[str, object]:
    """Describes a `Body` in OpenAPI. Bodies are read by hand so that they are bounded and never echoed in errors."""
    BODIES[model.__name__] = model
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"content": {"application/json": {"schema": schema}}}}
