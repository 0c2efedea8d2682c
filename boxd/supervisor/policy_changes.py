"""Holds what is running to a policy that has just been made stricter."""

from boxd.errors import BoxdError, StoppedError
from boxd.policy.narrowing import excess
from boxd.policy.plan import Plan
from boxd.registry.servers import Servers
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable
from boxd.supervisor.sessions import Sessions


async def enforce_policy(servers: Servers, processes: ProcessTable, sessions: Sessions) -> None:
    """Stop each process that the policy now refuses, or would give less. They may still be ending after this."""
    # There is no process to tell whether an idle session would still be allowed.
    outdated = [slot.plan for slot in sessions.slots if not slot.occupants]
    for process in processes:
        plan = process.plan
        # A process that has no plan yet will get it under the new policy.
        if plan is None and not process.server.spec.url:
            continue
        reason = await _reason_to_stop(servers, process, plan)
        if reason:
            process.revoke(reason)
            if plan:
                outdated.append(plan.session)

    # An image's own code, or what a shell's command has left running, could go on using such a session.
    at_risk = [plan for plan in outdated if plan.network_setting != "off" or plan.kept_for]
    sessions.expire(lambda slot: slot.plan in at_risk)


async def _reason_to_stop(servers: Servers, process: ServerProcess, old_plan: Plan | None) -> StoppedError | None:
    try:
        new_plan = await servers.plan(process.server.label, process.server.spec, advise=False)
    except BoxdError as error:
        return StoppedError(f"The policy has changed. {error.message}", error.hint)
    if old_plan is None or not isinstance(new_plan, Plan):
        return None
    option = excess(old_plan, new_plan)
    if not option:
        return None
    return StoppedError(f"The policy has changed. Its profile now gives it less: {option}.", "Connect again.")
