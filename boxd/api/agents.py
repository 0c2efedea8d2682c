"""The routes under /v1/agents, but for MCP."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Response

from boxd.api.bodies import JsonBody
from boxd.api.openapi import describe_body
from boxd.api.parameters import (
    ADMINS_ONLY,
    CallerParam,
    NameParam,
    ServicesParam,
    act_as_agent,
)
from boxd.model.agent import AgentSpec

router = APIRouter(prefix="/v1/agents", tags=["agents"])
_SPEC = describe_body(AgentSpec)


@router.get("")
async def list_agents(daemon: ServicesParam, caller: CallerParam) -> dict[str, Any]:
    """A token that is tied to an agent sees that one alone."""
    agents = daemon.agents.all().items()
    return {"agents": [{"name": name, **agent.shown()} for name, agent in agents if caller.agent in (None, name)]}


@router.get("/{name}")
async def get_agent(daemon: ServicesParam, name: NameParam, caller: CallerParam) -> dict[str, Any]:
    """Its keys are hidden. Writing it back keeps them."""
    act_as_agent(daemon, caller, name)
    return {"name": name, **daemon.agents.get(name).shown()}


@router.put("/{name}", dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def put_agent(
    daemon: ServicesParam,
    name: NameParam,
    spec: JsonBody,
    response: Response,
    if_none_match: Annotated[str, Header()] = "",
) -> dict[str, Any]:
    """Save an agent, and stop its processes whose bindings change. With `If-None-Match: *`, none is replaced."""
    is_new = await daemon.agents.save(name, spec, only_new=if_none_match == "*")
    response.status_code = 201 if is_new else 200
    return {"name": name, **daemon.agents.get(name).shown()}


@router.patch("/{name}", dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def patch_agent(daemon: ServicesParam, name: NameParam, patch: JsonBody) -> dict[str, Any]:
    """Change part of an agent, as a JSON merge patch: null removes a key."""
    await daemon.agents.save(name, patch, patch=True)
    return {"name": name, **daemon.agents.get(name).shown()}


@router.delete("/{name}", status_code=204, dependencies=ADMINS_ONLY)
async def remove_agent(daemon: ServicesParam, name: NameParam) -> None:
    """Remove an agent, with its keys and its tokens."""
    await daemon.agents.remove(name)
