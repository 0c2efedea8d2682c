"""The routes under /v1/agents, apart from the one that speaks MCP."""

import itertools
from http import HTTPStatus
from typing import cast

from boxd.api.bodies import JsonBody
from boxd.api.openapi import Router, describe_body
from boxd.api.paced_reply import PacedJsonReply, object_of_arrays
from boxd.api.parameters import ADMINS_ONLY, CallerParam, IfNoneMatchHeader, NameParam, ServicesParam, act_as_agent
from boxd.api.replies import JsonReply
from boxd.api.schemas.servers import AgentJson, AgentsReply
from boxd.model.agent import AgentSpec

router = Router(prefix="/v1/agents", tags=["agents"])


@router.get("")
async def list_agents(services: ServicesParam, caller: CallerParam) -> PacedJsonReply[AgentsReply]:
    """List the agents. A token that is tied to an agent sees only that one."""
    agents = services.agents.all() if caller.agent is None else {caller.agent: services.agents.get(caller.agent)}
    return PacedJsonReply(object_of_arrays({"agents": itertools.starmap(_agent_json, agents.items())}))


@router.get("/{name}")
async def get_agent(services: ServicesParam, name: NameParam, caller: CallerParam) -> JsonReply[AgentJson]:
    """Show an agent, with its keys hidden. Writing a hidden value back keeps the stored one."""
    act_as_agent(services, caller, name)  # This refuses a token that is tied to another agent.
    return JsonReply(_agent_json(name, services.agents.get(name)))


@router.put(
    "/{name}",
    dependencies=ADMINS_ONLY,
    openapi_extra=describe_body(AgentSpec),
    responses={201: {"description": "The agent is new."}},
)
async def put_agent(
    services: ServicesParam, name: NameParam, spec: JsonBody, if_none_match: IfNoneMatchHeader = ""
) -> JsonReply[AgentJson]:
    """Save an agent. Its running calls finish, unless it loses their server or its keys for that change."""
    is_new = await services.agents.save(name, spec, only_new=if_none_match == "*")
    status = HTTPStatus.CREATED if is_new else HTTPStatus.OK
    return JsonReply(_agent_json(name, services.agents.get(name)), status)


@router.patch("/{name}", dependencies=ADMINS_ONLY, openapi_extra=describe_body(AgentSpec))
async def patch_agent(services: ServicesParam, name: NameParam, patch: JsonBody) -> JsonReply[AgentJson]:
    """Change part of an agent. The body is a JSON merge patch, in which null removes a key."""
    await services.agents.save(name, patch, patch=True)
    return JsonReply(_agent_json(name, services.agents.get(name)))


@router.delete("/{name}", status_code=204, dependencies=ADMINS_ONLY)
async def remove_agent(services: ServicesParam, name: NameParam) -> None:
    """Remove an agent, with its keys and its tokens."""
    await services.agents.remove(name)


def _agent_json(name: str, agent: AgentSpec) -> AgentJson:
    return cast(AgentJson, {"name": name, **agent.shown()})
