"""What takes something from a process fails its calls at once, though the process has seconds left to exit."""

import asyncio

import pytest

from boxd import clock
from boxd.errors import StoppedError
from tests.support.harness import RefusedError
from tests.unit.catalog.asking import call

pytestmark = pytest.mark.anyio

EDITS = {
    "secret": lambda rig: rig.set_secret("s", "another"),
    "restart": lambda rig: rig.restart("a"),
    "key": lambda rig: rig.save("a", "--stubborn", env={"KEY": "another"}),
    "removal": lambda rig: rig.remove("a"),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("route", ["own", "shared", "catalog"])
async def test_a_call_that_would_end_within_those_seconds_fails(rig, edit, route):
    await rig.set_secret("s", "hunter22")
    sharing = "shared" if route == "shared" else "per_client"
    await rig.save("a", "--stubborn", env={"KEY": "${secret:s}"}, sharing=sharing)
    if route == "catalog":
        calling = asyncio.create_task(call(rig, "mcp__a__sleep", seconds=2))
    else:
        calling = asyncio.create_task((await rig.open("a")).call("sleep", seconds=2))
    await asyncio.sleep(1)

    edited_at = clock.now()
    editing = asyncio.create_task(EDITS[edit](rig))
    with pytest.raises((RefusedError, StoppedError)) as failure:
        await calling
    assert failure.value.code == "stopped"
    assert clock.now() - edited_at < 0.1
    await editing


async def test_a_handshake_that_the_server_has_not_answered_yet_fails_at_once_too(rig):
    await rig.save("a", "--stubborn", "--silent")
    opening = asyncio.create_task(rig.open("a"))
    await asyncio.sleep(1)

    restarted_at = clock.now()
    restarting = asyncio.create_task(rig.restart("a"))
    with pytest.raises(RefusedError, match="restarted"):
        await opening
    assert clock.now() - restarted_at < 0.1
    await restarting


async def test_a_client_that_reads_slowly_is_told_of_every_call_though_the_process_is_gone_by_then(rig):
    await rig.save("a")
    client = await rig.open("a")
    calls = asyncio.gather(*(client.call("sleep", seconds=60) for _ in range(20)), return_exceptions=True)
    await asyncio.sleep(1)

    send = client.send
    told = []

    async def send_slowly(frame):
        await asyncio.sleep(1)
        told.append(frame)
        await send(frame)

    client.send = send_slowly
    await rig.restart("a")
    assert {failure.code for failure in await calls} == {"stopped"}
    assert len(told) == 20
