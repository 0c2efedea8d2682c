"""Finds the tenant of a request before it is routed, since one over its share must not get as far as a route."""

import re
import unicodedata

from starlette.requests import HTTPConnection

from boxd.registry.agents import Agents
from boxd.store import Token
from boxd.tenants import Tenant, tenant_of

_AGENTS_ENDPOINT = re.compile(r"/v1/agents/([^/]+)/mcp")
_USES_A_SERVER = re.compile(r"/v1/((agents/[^/]+/)?mcp|tools(/call)?|servers/[^/]+/(ws|mcp|discover|prepare))")


def find_tenant(connection: HTTPConnection, token: Token | None, agents: Agents, *, is_admin: bool) -> Tenant:
    """Return the tenant of a request that has been let in. Its route still checks its right to act as an agent."""
    agent = token.agent if token else None
    if agent is None:
        named = _named_agent(connection, is_admin=is_admin)
        agent = named if named in agents.all() else None
    return tenant_of(agent, token.name if token else None, socket_user(connection))


def uses_a_server(connection: HTTPConnection) -> bool:
    """Tell whether a request is a client's of some server, rather than one that runs the daemon."""
    return _USES_A_SERVER.fullmatch(connection.scope["path"]) is not None


def socket_user(connection: HTTPConnection) -> str | None:
    """Return who is behind the Unix socket, as in "uid 1000". It is None over TCP."""
    _, port = connection.scope["server"]
    client = connection.scope["client"]
    return str(client[0]) if client and port is None else None


def _named_agent(connection: HTTPConnection, *, is_admin: bool) -> str:
    in_path = _AGENTS_ENDPOINT.fullmatch(connection.scope["path"])
    if in_path:
        return unicodedata.normalize("NFC", in_path[1])
    # An admin must be able to look at an agent that is at its limit, as with `/v1/calls?agent=NAME`.
    if not connection.scope["query_string"] or (is_admin and not uses_a_server(connection)):
        return ""
    return unicodedata.normalize("NFC", connection.query_params.get("agent", ""))
