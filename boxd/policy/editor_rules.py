"""Holds the plan of an editor's entry to the `sandbox` rules of its file."""

from boxd.editors.sandbox_rules import RuleViolationError, SandboxRules
from boxd.policy.plan import Plan


def reaches_too_much(plan: Plan, rules: SandboxRules) -> bool:
    """Return whether the plan's network is wider than the rules allow, as one that comes from a profile may be."""
    if plan.session.network:
        return bool(rules.denied_hosts) or rules.only_hosts is not None
    return not all(rules.may_reach(rule) for rule in plan.session.hosts or ())


def check_plan(plan: Plan, rules: SandboxRules) -> None:
    """Raise RuleViolationError if the server would be given a path or a host that the rules deny. This blocks."""
    if plan.project:
        rules.check_path(plan.project.source.written, writable=plan.project.live)
    for mount in plan.session.mounts:
        rules.check_path(mount.source.written, writable=mount.writable)

    if plan.session.network and rules.denied_hosts:
        raise RuleViolationError(
            f"sandbox: it has the whole network but denies {rules.denied_hosts[0]}.",
            "List only the hosts that it may reach.",
        )
    for rule in plan.session.hosts or ():
        rules.check_host(rule)
