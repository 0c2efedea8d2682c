"""What the servers of a pasted config would be, and what the policy would let each do. Nothing is saved."""

from typing import Any

from boxd.errors import BoxdError
from boxd.policy.needs import find_needs
from boxd.policy.plan import Plan
from boxd.policy.summary import summary
from boxd.runtime.servers import Servers
from boxd.spec.clients.pasted import Pasted
from boxd.spec.docker_run import is_docker, read_docker_run
from boxd.spec.server import parse_spec
from boxd.tasks import in_thread


async def preview(servers: Servers, pasted: Pasted) -> dict[str, Any]:
    shown: dict[str, Any] = {key: getattr(pasted, key) for key in ("name", "spec", "variables", "asks", "notes")}
    shown |= {"exists": servers.saved_spec(pasted.name) is not None, "sandbox": None, "hosts": [], "error": None}
    try:
        if pasted.error:
            raise pasted.error
        assert pasted.spec
        plan = await servers.plan(pasted.name, parse_spec(pasted.spec))
        if isinstance(plan, Plan):
            # With `deny`, what it asks for is logged.
            if plan.session.network_setting == "off" and not pasted.has_box and not _chooses_a_network(pasted.spec):
                pasted.spec["box"]["network"] = "deny"
            needs = await in_thread(lambda: find_needs(plan, servers.paths()))
            shown["hosts"] = [] if plan.session.network else pasted.hosts or list(needs.hosts)
        # `hosts` stands in for the warning that it needs some.
        warnings = [text for text in plan.warnings if not (shown["hosts"] and "--network" in text)]
        return shown | {"sandbox": summary(plan), "notes": [*pasted.notes, *warnings]}
    except BoxdError as error:
        return shown | {"error": error.as_json()}


def _chooses_a_network(spec: dict[str, Any]) -> bool:
    words = [spec.get("command") or "", *spec["args"]]
    return is_docker(words) and "network" in read_docker_run(words).box
