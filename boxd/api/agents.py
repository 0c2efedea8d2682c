"""The routes under /v1/agents, but for MCP."""

from typing import Any

from fastapi import APIRouter, Response

from boxd.api.context import ADMINS_ONLY, Body, Daemon, Name, TheCaller, TheRuntime, acting_as, takes

router = APIRouter(prefix="/v1/agents", tags=["agents"])
_SPEC = takes("AgentSpec")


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
async def put_agent(runtime: TheRuntime, name: Name, spec: Body, response: Response) -> dict[str, Any]:
    """Save an agent. Its processes of the servers whose bindings change are stopped."""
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
            daemon.revoke(token.name)
    await daemon.runtime.remove_agent(name)
