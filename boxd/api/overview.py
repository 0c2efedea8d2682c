"""How a saved server stands, for its operator. Nothing is started to find out."""

from typing import Any

from boxd.api.services import Services
from boxd.catalog.kinds import TOOLS
from boxd.diagnostics import Notice
from boxd.errors import BoxdError
from boxd.policy.summary import summary
from boxd.registry.agents import Caller
from boxd.registry.warnings import warnings_about


async def overview(daemon: Services, name: str) -> dict[str, Any]:
    catalog, sandbox, warnings = daemon.catalog, None, list[Notice]()
    spec, error = daemon.servers.get(name), daemon.supervisor.last_failure(name)
    offer = catalog.cached_offer(name, Caller(), TOOLS)
    tools = len(offer.entries) if offer else None
    held = sorted({each.tool for each in daemon.review.known_differences(name)})
    states = {"warm" if each.is_warm else each.state for each in daemon.processes.of_server(name, is_saved=True)}
    try:
        plan = await daemon.servers.plan(name, spec)
        sandbox, warnings = summary(plan), warnings_about(spec, plan, daemon.secrets, is_saved=True)
    except BoxdError as refusal:
        error = refusal
    candidates = {
        "disabled": not spec.enabled,
        "running": "running" in states,
        "starting": states & {"preparing", "starting"},
        "failed": error,
        "warm": "warm" in states,
    }
    return {
        "state": next((state for state, holds in candidates.items() if holds), "stopped"),
        "error": error and error.as_json(),
        "sandbox": sandbox,
        "warnings": [notice.text for notice in warnings],
        "notices": [notice.as_json() for notice in warnings],
        "tools": tools,
        "held": held,
    }
