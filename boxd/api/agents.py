"""The routes under /v1/agents, but for MCP."""

import contextlib
from typing import Annotated, Any

from fastapi import APIRouter, Header, Response

from boxd.api.context import ADMINS_ONLY, Body, Daemon, Name, TheCaller, TheRuntime, acting_as, takes
from boxd.errors import ConflictError, DiskFullError
from boxd.model.agent import AgentSpec

router = APIRouter(prefix="/v1/agents", tags=["agents"])
_SPEC = takes(AgentSpec)


@router.get("")
async def list_agents(runtime: TheRuntime, caller: TheCaller) -> dict[str, Any]:
    """A token that is tied to an agent sees that one alone."""
    agents = runtime.agents.all().items()
    return {"agents": [{"name": name, **agent.shown()} for name, agent in agents if caller.agent in (None, name)]}


@router.get("/{name}")
async def get_agent(runtime: TheRuntime, name: Name, caller: TheCaller) -> dict[str, Any]:
    """Its keys are hidden. Writing it back keeps them."""
    acting_as(runtime, caller, name)
    return {"name": name, **runtime.agents.get(name).shown()}


@router.put("/{name}", dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def put_agent(
    runtime: TheRuntime, name: Name, spec: Body, response: Response, if_none_match: Annotated[str, Header()] = ""
) -> dict[str, Any]:
    """Save an agent, and stop its processes whose bindings change. With `If-None-Match: *`, none is replaced."""
    if if_none_match == "*" and name in runtime.agents.all():
        raise ConflictError(f"There is already an agent named {name!r}.", "Choose another name, or change that one.")
    response.status_code = 201 if await runtime.save_agent(name, spec, patch=False) else 200
    return {"name": name, **runtime.agents.get(name).shown()}


@router.patch("/{name}", dependencies=ADMINS_ONLY, openapi_extra=_SPEC)
async def patch_agent(runtime: TheRuntime, name: Name, patch: Body) -> dict[str, Any]:
    """Change part of an agent, as a JSON merge patch: null removes a key."""
    await runtime.save_agent(name, patch, patch=True)
    return {"name": name, **runtime.agents.get(name).shown()}


@router.delete("/{name}", status_code=204, dependencies=ADMINS_ONLY)
async def remove_agent(daemon: Daemon, name: Name) -> None:
    """Remove an agent, with its keys and its tokens."""
    for token in daemon.store.tokens():
        if token.agent == name:
            # The token is refused and its connections are closed even so, and removing the agent removes it for good.
            with contextlib.suppress(DiskFullError):
                daemon.revoke(token.name)
    try:
        await daemon.runtime.remove_agent(name)
    except DiskFullError as error:
        error.advice = f"The agent stays. Its tokens are refused, but only until the daemon restarts. {error.advice}"
        raise
