"""What the servers of a pasted config would be, and what the policy would let each do. Nothing is saved."""

from typing import Any

from boxd.commandline.docker_run import is_docker, read_docker_run
from boxd.diagnostics import Notice, NoticeCode
from boxd.editors.pasted import Pasted
from boxd.editors.sandbox_rules import RuleViolationError, SandboxRules
from boxd.errors import BoxdError
from boxd.model.hosts import parse_rule
from boxd.model.server import parse_spec
from boxd.policy.advising import path_warning
from boxd.policy.editor_rules import check_plan, reaches_too_much
from boxd.policy.needs import Needs, find_needs
from boxd.policy.paths import PathPolicy
from boxd.policy.plan import Plan
from boxd.policy.summary import summary
from boxd.registry.servers import Servers
from boxd.tasks import in_thread


async def preview(servers: Servers, pasted: Pasted) -> dict[str, Any]:
    shown: dict[str, Any] = {key: getattr(pasted, key) for key in ("name", "spec", "variables", "asks", "notes")}
    shown |= {"exists": servers.saved_spec(pasted.name) is not None, "sandbox": None, "hosts": [], "error": None}
    try:
        if pasted.error:
            raise pasted.error
        assert pasted.spec
        rules = pasted.rules
        plan = await servers.plan(pasted.name, parse_spec(pasted.spec))
        if isinstance(plan, Plan) and "network" not in pasted.spec["box"] and reaches_too_much(plan, rules):
            pasted.spec["box"]["network"] = "deny"
            plan = await servers.plan(pasted.name, parse_spec(pasted.spec))
        ruled_out: list[Notice] = []
        if isinstance(plan, Plan):
            await in_thread(check_plan, plan, rules)
            # With `deny`, what it asks for is logged.
            if plan.session.network_setting == "off" and not pasted.has_box and not _chooses_a_network(pasted.spec):
                pasted.spec["box"]["network"] = "deny"
            needs = await in_thread(lambda: find_needs(plan, servers.paths()))
            guessed = [host for host in needs.hosts if rules.may_reach(parse_rule(host))]
            shown["hosts"] = [] if plan.session.network else list(map(str, rules.granted_hosts)) or guessed
            ruled_out = await in_thread(lambda: _advice_against(rules, plan, needs, servers.paths()))
        notices = [notice for notice in plan.warnings if notice not in ruled_out]
        if shown["hosts"]:  # They stand in for the warning that it needs some.
            notices = [notice for notice in notices if notice.code != NoticeCode.NEEDS_NETWORK]
        notes = [notice.text for notice in notices]
        if ruled_out:
            notes.append(
                "It seems to need a path or a host that its `sandbox` rules do not allow, and is not given that."
            )
        return shown | {"sandbox": summary(plan), "notes": [*pasted.notes, *notes]}
    except RuleViolationError as error:
        return shown | {"spec": None, "error": error.as_json()}  # The daemon would save it, not knowing the rules.
    except BoxdError as error:
        return shown | {"error": error.as_json()}


def _advice_against(rules: SandboxRules, plan: Plan, needs: Needs, paths: PathPolicy) -> list[Notice]:
    """Those of a plan's warnings that tell the user to grant what the rules withhold."""
    denied = [
        each
        for each in needs.paths
        if rules.denied_path(each.source, writable=False) or (each.writable and not rules.may_write(each.source))
    ]
    has_denied_host = not all(rules.may_reach(parse_rule(host)) for host in needs.hint.hosts)
    withheld = [path_warning(each, paths) for each in denied]
    if has_denied_host:
        withheld += [notice for notice in plan.warnings if notice.code == NoticeCode.NEEDS_NETWORK]
    return withheld


def _chooses_a_network(spec: dict[str, Any]) -> bool:
    words = [spec.get("command") or "", *spec["args"]]
    return is_docker(words) and "network" in read_docker_run(words).box
