"""Finds the names in `enabled_tools` and `disabled_tools` that match no tool, since a slip there leaves a tool on."""

from boxd.catalog.contents import ListContents
from boxd.catalog.pacing import Pace
from boxd.diagnostics import Notice, NoticeCode
from boxd.model.agent import AgentBinding
from boxd.model.server import ServerSpec

_MAX_NAMES_QUOTED = 5


async def switch_notices(
    server: str, tools: ListContents, switches: ServerSpec | AgentBinding, pace: Pace
) -> list[Notice]:
    """The warnings about one spec's or one binding's switches, by a list of all the server's tools."""
    if not switches.enabled_tools and not switches.disabled_tools:
        return []
    own_names = set(tools.identities)
    unmatched: dict[str, list[str]] = {
        "enabled_tools": [name for name in switches.enabled_tools or () if name not in own_names],
        "disabled_tools": [],
    }
    for name in switches.disabled_tools or ():
        await pace.step()
        if name not in own_names and not _disables_by_a_catalog_name(name, own_names):
            unmatched["disabled_tools"].append(name)

    whose = "its" if isinstance(switches, ServerSpec) else "the agent's"
    notices = []
    for key, names in unmatched.items():
        if names:
            quoted = ", ".join(map(repr, names[:_MAX_NAMES_QUOTED]))
            message = f"{server}: {whose} {key} names {quoted}, but it has no such tool."
            advice = f"`boxd discover {server}` shows the names to use."
            notices.append(Notice(NoticeCode.TOOL_NAME_MISTAKEN, f"{message} {advice}"))
    return notices


def _disables_by_a_catalog_name(name: str, own_names: set[str]) -> bool:
    allows = ServerSpec.model_construct(disabled_tools=[name]).tool_filter() if name.startswith("mcp__") else None
    return allows is not None and not all(map(allows, own_names))
