"""What to warn of when a server is saved or shown."""

from boxd.diagnostics import Notice, NoticeCode, SetSecret
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan
from boxd.registry.secrets import Secrets


def warnings_about(spec: ServerSpec, plan: Plan | RemotePlan, secrets: Secrets, *, is_saved: bool) -> list[Notice]:
    """The plan's own warnings, and those that need more than a plan."""
    notices = list(plan.warnings)

    for secret in secrets.missing(spec):
        message = f"There is no secret named {secret} yet."
        notices.append(Notice(NoticeCode.SECRET_MISSING, message, (SetSecret(secret),)))

    for tool in spec.enabled_tools or ():
        if tool.startswith("mcp__"):
            message = f"{tool} looks like a name in the catalog, and then matches nothing."
            notices.append(Notice(NoticeCode.TOOL_NAME_MISTAKEN, f"{message} Use the server's own name for it."))

    if is_saved:
        return [notice.for_saved_server(plan.name) for notice in notices]
    return notices
