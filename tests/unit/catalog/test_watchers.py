import pytest

from tests.unit.catalog.asking import everything_of

pytestmark = pytest.mark.anyio


async def test_a_switch_is_announced_only_to_the_agents_whose_tools_it_changes(rig):
    await rig.save("a")
    await rig.save_agent("with", a={})
    await rig.save_agent("without", a={"disabled_tools": ["exit"]})
    told = {"with": [], "without": []}
    for agent, capabilities in told.items():
        rig.services.catalog.watch(everything_of(agent), capabilities.append)

    await rig.save("a", disabled_tools=["exit"])
    await rig.save("a", disabled_tools=["exit"], tool_timeout_sec=7)
    await rig.services.agents.save("without", {"limits": {"max_processes": 3}}, patch=True)
    assert told == {"with": ["tools"], "without": []}
