"""The parameters that a route can ask FastAPI for: the daemon's parts, the caller, and the names in the request.

The functions that provide them are coroutines, because FastAPI would run plain functions in a thread.
"""

import unicodedata
from dataclasses import replace
from typing import Annotated

from fastapi import Depends, Header, Query
from starlette.requests import HTTPConnection

from boxd.api.auth import granted_scope, presented_token
from boxd.api.request_tenants import socket_user
from boxd.api.services import DaemonControls, Services, services_of
from boxd.catalog.catalog import Selection
from boxd.errors import ForbiddenError, InvalidRequestError
from boxd.registry.agents import Caller

_CATALOG_PARAMETERS = frozenset({"agent", "servers", "format", "wait", "token"})
_MAX_QUOTED_CHARS = 80

# This is a list so that a repeated parameter is refused. Otherwise the last one would silently win.
AgentQuery = Annotated[list[str] | None, Query(max_length=1, description="The agent to act as.")]
TailQuery = Annotated[int, Query(ge=0, le=100_000, description="How many of the last entries to give.")]
IfNoneMatchHeader = Annotated[str, Header(description="With `*`, one that exists already is not replaced.")]


async def _get_services(connection: HTTPConnection) -> Services:
    return services_of(connection)


async def _get_controls(connection: HTTPConnection) -> DaemonControls:
    controls: DaemonControls = connection.app.state.controls
    return controls


async def _require_admin(connection: HTTPConnection) -> None:
    if granted_scope(connection) != "admin":
        raise ForbiddenError(
            "This token can only list and use saved servers.", "Use one made with `boxd token create NAME --admin`."
        )


async def _require_metrics_reader(connection: HTTPConnection) -> None:
    if granted_scope(connection) not in ("admin", "metrics"):
        raise ForbiddenError("This token cannot read metrics.", "Use one made with `boxd token create NAME --metrics`.")


def _normalize(name: str) -> str:
    """Return a name in the Unicode form in which names are stored."""
    return unicodedata.normalize("NFC", name)


async def _get_name(name: str) -> str:
    return _normalize(name)


async def get_caller(connection: HTTPConnection, agent: AgentQuery = None) -> Caller:
    """Return on whose behalf the request is made, going by its token and its `agent` parameter."""
    is_admin = granted_scope(connection) == "admin"
    token = presented_token(connection)
    caller = Caller(is_admin, token.name, token.agent) if token else Caller(is_admin, user=socket_user(connection))
    if agent:
        return act_as_agent(services_of(connection), caller, _normalize(agent[0]))
    return caller


def act_as_agent(services: Services, caller: Caller, agent: str) -> Caller:
    """Return the caller as that agent. Raises if there is no such agent, or the caller's token is another agent's."""
    if caller.agent not in (None, agent):
        raise ForbiddenError(f"This is for the agent {caller.agent!r} alone.", "Use a token of that other agent's.")
    services.agents.get(agent)
    return replace(caller, agent=agent)


CallerParam = Annotated[Caller, Depends(get_caller)]


async def get_usable_name(connection: HTTPConnection, name: str, caller: CallerParam) -> str:
    """Return the server's name in the path. Raises if the caller has no right to use that server."""
    services = services_of(connection)
    name = _normalize(name)
    if caller.agent:
        services.agents.binding(caller.agent, name)
    elif services.servers.is_unsaved(name):
        await _require_admin(connection)
    return name


async def _get_selection(
    connection: HTTPConnection,
    caller: CallerParam,
    servers: Annotated[list[str] | None, Query(description="Only these servers, with commas between them.")] = None,
) -> Selection:
    # If a misspelt `agent` or `servers` were ignored, the caller would get every server.
    unknown = connection.query_params.keys() - _CATALOG_PARAMETERS
    if unknown:
        quoted = min(unknown)[:_MAX_QUOTED_CHARS]
        raise InvalidRequestError(f"{quoted!r} is not a parameter.", "They are agent, servers, format and wait.")

    if servers is None:
        return Selection(caller)
    names = [name.strip() for name in ",".join(servers).split(",")]
    return Selection(caller, frozenset(_normalize(name) for name in names if name))


ServicesParam = Annotated[Services, Depends(_get_services)]
ControlsParam = Annotated[DaemonControls, Depends(_get_controls)]
# The part of the catalog that the request asks for.
SelectionParam = Annotated[Selection, Depends(_get_selection)]
# The `{name}` in the route's path.
NameParam = Annotated[str, Depends(_get_name)]
# The same, where it names a server that the caller must have the right to use.
UsableNameParam = Annotated[str, Depends(get_usable_name)]

# For the `dependencies` of a route that not every token may use.
ADMINS_ONLY = [Depends(_require_admin)]
METRICS_READERS_ONLY = [Depends(_require_metrics_reader)]
