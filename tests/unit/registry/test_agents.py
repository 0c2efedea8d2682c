"""What an agent is told about a server that it lacks."""

import pytest

from boxd.errors import NotFoundError

pytestmark = pytest.mark.anyio


async def test_the_command_keeps_the_agents_servers_and_does_not_tell_whether_the_new_one_exists(rig):
    def refusal():
        with pytest.raises(NotFoundError) as raised:
            rig.services.agents.binding("chat", "tasks")
        return raised.value.as_json()

    await rig.save("notes")
    await rig.save("off")
    await rig.save_agent("chat", notes={}, off={"enabled": False})
    while_missing = refusal()
    await rig.save("tasks")
    assert refusal() == while_missing
    assert "`boxd agent set chat --server notes --server tasks`" in while_missing["hint"]
