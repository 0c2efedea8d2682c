"""Builds the JSON of a server, with its spec and its status. Nothing is started to find anything out."""

import contextlib
from typing import cast

from boxd.api.schemas.diagnostics import RefusalJson, error_json, notice_json
from boxd.api.schemas.servers import SandboxJson, ServerJson, ServerState, ServerStatusJson
from boxd.api.services import Services
from boxd.catalog.kinds import TOOLS
from boxd.diagnostics import Notice
from boxd.errors import BoxdError
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan
from boxd.policy.summary import summary
from boxd.provision.drift import held_back_notice
from boxd.registry.agents import Caller
from boxd.registry.warnings import warnings_about
from boxd.supervisor.process import ServerProcess


def server_json(services: Services, name: str, caller: Caller, plan: Plan | RemotePlan | None = None) -> ServerJson:
    """Return what a caller may see of a server. With the `plan` of a spec that was just saved, it has the warnings."""
    spec = services.servers.get(name)
    is_saved = services.servers.is_saved(name)
    all_processes = services.processes.of_server(name, is_saved=is_saved)
    processes = [process for process in all_processes if caller.agent in (None, process.server.agent)]

    status: ServerStatusJson = {"processes": sum(not process.is_warm for process in processes)}
    if spec.warm and not caller.agent:
        status["warm"] = sum(process.is_warm and process.state == "starting" for process in processes)
    if spec.url:
        _add_login(status, services, name, caller)
    if plan:
        _add_warnings(status, warnings_about(spec, plan, services.secrets, is_saved=is_saved))
    if not caller.admin:
        return {"name": name, "enabled": spec.enabled, "status": status}

    binding = services.bindings.for_saved_server(name)
    if binding and binding.held_back_to:
        status["held_back_to"] = binding.held_back_to
    newer_version = services.newer_versions.known_for(spec.origin)
    if newer_version:
        status["newer_version"] = newer_version
    registry_warning = services.newer_versions.warning_for(spec.origin)
    if registry_warning:
        status["registry_notice"] = notice_json(registry_warning)
    refusals = services.refusals.as_json(services.servers.label(name))
    if refusals:
        status["refused"] = cast(list[RefusalJson], refusals)
    return cast(ServerJson, {"name": name, **spec.shown(), "status": status})


async def add_details(services: Services, server: ServerJson) -> None:
    """Add to a saved server's status what an admin gets with `details`. Raises NotFoundError if it has been removed."""
    name = server["name"]
    spec = services.servers.get(name)
    error = services.supervisor.last_failure(name)
    processes = list(services.processes.of_server(name, is_saved=True))
    offer = await services.catalog.cached_offer(name, Caller(), TOOLS)
    held_tools = {difference.tool for difference in services.review.known_differences(name)}

    sandbox = None
    notices = []
    plan = await services.shown_plans.get(services.servers, name, services.config())
    if isinstance(plan, BoxdError):
        error = plan
    else:
        sandbox = cast(SandboxJson, summary(plan))
        notices = warnings_about(spec, plan, services.secrets, is_saved=True)

    status = server["status"]
    if "held_back_to" in status:
        notices.append(held_back_notice(status["held_back_to"], name))
    registry_warning = services.newer_versions.warning_for(spec.origin)
    if registry_warning:
        notices.append(registry_warning)
    status["state"] = _state_of(spec, processes, has_failed=error is not None)
    status["error"] = error_json(error) if error else None
    status["sandbox"] = sandbox
    _add_warnings(status, notices)
    status["tools"] = len(offer.entries) if offer else None
    status["held"] = sorted(held_tools)


def _add_login(status: ServerStatusJson, services: Services, name: str, caller: Caller) -> None:
    # An agent's keys may no longer suit a server that was edited, which must not keep the others from being listed.
    with contextlib.suppress(BoxdError):
        state = services.logins.status(name, caller.agent).state
        if state != "none":
            status["login"] = state


def _add_warnings(status: ServerStatusJson, notices: list[Notice]) -> None:
    status["warnings"] = [notice.text for notice in notices]
    status["notices"] = [notice_json(notice) for notice in notices]


def _state_of(spec: ServerSpec, processes: list[ServerProcess], *, has_failed: bool) -> ServerState:
    """Sum a server up in one word. Where several are true, the one that matters most to an operator wins."""
    states_in_use = {process.state for process in processes if not process.is_warm}
    if not spec.enabled:
        return "disabled"
    if "running" in states_in_use:
        return "running"
    if states_in_use & {"preparing", "starting"}:
        return "starting"
    if has_failed:
        return "failed"
    if any(process.is_warm for process in processes):
        return "warm"
    return "stopped"
