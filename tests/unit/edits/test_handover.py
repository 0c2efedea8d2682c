import asyncio
import json

import pytest

from boxd import clock
from boxd.protocol.versions import LISTEN, SUBSCRIPTION_KEY
from boxd.supervisor.process import FINISHING_SEC
from tests.unit.edits.peers import TOOLS_CHANGED, error_of

pytestmark = pytest.mark.anyio


def running(rig):
    return [process.number for process in rig.backend.running]


def methods(process):
    return [message.get("method") for message in process.received]


async def begin_a_call(client, **arguments):
    call = client.call(**{"seconds": 100, **arguments})
    await asyncio.sleep(1)
    return call


@pytest.mark.parametrize("patch", [{"args": ["--new"]}, {"box": {"memory_mb": 700, "network": "on"}}])
async def test_a_call_finishes_on_the_old_process_while_the_next_goes_to_the_new(rig, connect, edit, sharing, patch):
    await rig.save("a", sharing=sharing, env={"A": "1"}, box={"memory_mb": 600, "network": "off"})
    client = await connect()
    call = await begin_a_call(client)
    began = clock.now()
    await edit(**patch)
    assert await client.process() == 1
    assert clock.now() - began < 1

    assert (await call)["result"]["process"] == 0
    await asyncio.sleep(1)
    assert running(rig) == [1]
    assert not [message for message in client.unasked if message.get("method") != TOOLS_CHANGED]


@pytest.mark.parametrize("patch", [{"env": {"A": "2"}}, {"box": {"network": "off"}}, {"enabled": False}])
async def test_a_narrowing_edit_also_stops_a_process_that_is_finishing(rig, connect, edit, sharing, patch):
    await rig.save("a", sharing=sharing, env={"A": "1"}, box={"network": "on"})
    client = await connect()
    old_call = await begin_a_call(client)
    await edit(env={"B": "2"})
    new_call = await begin_a_call(client)
    assert running(rig) == [0, 1]

    await edit(**patch)
    assert not running(rig)
    assert [error_of(await call)["code"] for call in (old_call, new_call)] == ["stopped", "stopped"]
    assert (await client.relaying).code == "stopped"


@pytest.mark.parametrize("change", ["secret", "binding", "key", "agent", "server", "restart"])
async def test_whatever_else_takes_something_away_stops_a_process_that_is_finishing(
    rig, connect, edit, sharing, change
):
    await rig.set_secret("s", "first")
    await rig.save("a", sharing=sharing, env={"A": "${secret:s}"})
    await rig.save_agent("bot", a={"env": {"OWN": "1"}})
    call = await begin_a_call(await connect("bot"))
    await edit(args=["--new"])
    assert running(rig) == [0]

    await {
        "secret": lambda: rig.set_secret("s", "second"),
        "binding": lambda: rig.save_agent("bot"),
        "key": lambda: rig.save_agent("bot", a={"env": {"OWN": "2"}}),
        "agent": lambda: rig.services.agents.remove("bot"),
        "server": lambda: rig.remove("a"),
        "restart": lambda: rig.restart("a"),
    }[change]()
    assert 0 not in running(rig)
    assert error_of(await call)["code"] == "stopped"


async def test_taking_back_a_wider_policy_stops_only_the_process_that_had_it(rig, connect, edit):
    await rig.save("a", box={"network": "off"})
    client = await connect()
    old_call = await begin_a_call(client)
    await edit(box={"network": "on"})
    new_call = await begin_a_call(client)
    await edit(box={"network": "off"})
    assert error_of(await new_call)["code"] == "stopped"
    assert (await old_call)["result"]["process"] == 0


async def test_an_old_process_does_not_live_for_ever(rig, connect, edit, sharing):
    await rig.save("a", sharing=sharing)
    client = await connect()
    call = await begin_a_call(client, seconds=10 * FINISHING_SEC)
    await edit(args=["--new"])
    began = clock.now()
    assert "had not finished" in error_of(await call)["message"]
    assert clock.now() - began == pytest.approx(FINISHING_SEC, abs=5)
    assert await client.process() == 1


@pytest.mark.parametrize("how", ["cancels", "leaves"])
async def test_an_old_process_ends_when_nobody_waits_for_it(rig, connect, edit, sharing, how):
    await rig.save("a", sharing=sharing)
    client = await connect()
    await begin_a_call(client)
    await edit(args=["--new"])
    if how == "cancels":
        client.write(method="notifications/cancelled", params={"requestId": client.last_id})
    else:
        await client.leave()
    await asyncio.sleep(1)
    assert 0 not in running(rig)


async def test_a_start_in_flight_is_made_again_under_the_new_spec(rig, connect, edit, sharing):
    rig.backend.opening_sec = 10
    await rig.save("a", sharing=sharing)
    client = await connect(greets=False)
    greeting = client.request("initialize", protocolVersion="2025-11-25")
    call = client.call()
    for number in range(3):
        await asyncio.sleep(1)
        await edit(args=[f"--new-{number}"])
    assert "result" in await greeting
    assert "result" in await call
    (process,) = rig.backend.processes
    assert process.argv[-1] == "--new-2"
    assert methods(process).count("tools/call") == 1


async def test_a_new_process_that_the_old_one_locks_out_starts_after_it(rig, connect, edit, sharing):
    await rig.save("a", "--lock", sharing=sharing)
    client = await connect()
    call = await begin_a_call(client)
    await edit(env={"B": "2"})
    assert "result" in await client.call()
    assert call.result()["result"]["process"] == 0


async def test_a_new_process_waits_for_an_idle_old_one_to_leave_their_home(rig, connect, edit, sharing):
    await rig.save("a", "--lock", sharing=sharing)
    client = await connect()
    await edit(env={"B": "2"})
    assert await client.process() == 1


async def test_a_new_process_is_set_up_as_the_client_has_set_up_the_old(rig, connect, edit):
    await rig.save("a")
    client = await connect()
    await client.request("logging/setLevel", level="debug")
    for uri in ("file:///kept", "file:///dropped"):
        await client.request("resources/subscribe", uri=uri)
    await client.request("resources/unsubscribe", uri="file:///dropped")
    await client.tools()

    for number in (1, 2):
        await edit(args=[f"--new-{number}"])
        received = rig.backend.processes[number].received
        assert [(message["method"], message.get("params")) for message in received] == [
            ("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}}),
            ("notifications/initialized", None),
            ("logging/setLevel", {"level": "debug"}),
            ("resources/subscribe", {"uri": "file:///kept"}),
        ]
        assert client.unasked == client.changes
        assert len(client.changes) == number


async def test_two_processes_that_ask_under_one_id_each_get_their_own_answer(rig, connect, edit):
    await rig.save("a")
    client = await connect()
    calls = [await begin_a_call(client, ask=True)]
    for number in (1, 2):
        await edit(args=[f"--new-{number}"])
        calls.append(await begin_a_call(client, ask=True))
    assert len({question["id"] for question in client.unasked}) == 3

    for question in reversed(client.unasked):
        client.write(id=question["id"], result=question["params"])
    assert [(await call)["result"]["answer"] for call in calls] == [{"from": 0}, {"from": 1}, {"from": 2}]


async def test_a_modern_subscription_goes_on_with_the_new_process(rig, connect, edit, sharing):
    await rig.save("a", "--modern", sharing=sharing)
    client = await connect(is_modern=True)
    listening = client.request(LISTEN, notifications={"toolsListChanged": True})
    await client.process()
    await edit(env={"B": "2"})
    assert running(rig) == [1]
    assert LISTEN in methods(rig.backend.processes[1])

    client.unasked.clear()
    await edit(disabled_tools=["other"])
    assert [message["params"]["_meta"] for message in client.unasked] == [{SUBSCRIPTION_KEY: 1}]
    assert not listening.done()


@pytest.mark.parametrize("patch", [{"args": ["--old"]}, {"sharing": "shared"}])
async def test_a_client_that_cannot_go_on_is_closed_once_its_calls_have_finished(rig, connect, edit, patch):
    await rig.save("a")
    client = await connect()
    call = await begin_a_call(client)
    await edit(**patch)
    assert "was edited" in error_of(await client.call())["message"]
    assert (await call)["result"]["process"] == 0
    assert "was edited" in (await client.relaying).message
    assert not running(rig)


async def test_a_client_whose_input_has_ended_gets_its_replies_and_no_new_process(rig, connect, edit):
    await rig.save("a")
    client = await connect()
    call = await begin_a_call(client)
    await edit(args=["--new"])
    client.connection.end_input()
    assert "result" in await call
    assert client.connection.exit_status(await client.relaying) == 0
    assert len(rig.backend.processes) == 1


@pytest.mark.parametrize("change", ["argument", "profile"])
async def test_what_an_argument_or_a_profile_gave_is_taken_at_once(rig, connect, edit, tmp_path, change):
    folder = tmp_path / "notes"
    folder.mkdir()
    await rig.reload(allowed_mount_roots=[str(folder)], profiles={"own": {"defaults": {"network": "on"}}})
    line = ["run", "-i", "-v", f"{folder}:/notes", "image", "fake"]
    await rig.save("a", *line, command="docker", box={"profile": "own"})
    call = await begin_a_call(await connect())
    await edit(env={"B": "2"})
    assert running(rig) == [0]

    if change == "argument":
        await edit(args=["run", "-i", "image", "fake"])
    else:
        await rig.reload(allowed_mount_roots=[str(folder)], profiles={"own": {"defaults": {"network": "off"}}})
    assert error_of(await call)["code"] == "stopped"


async def test_a_list_that_is_applied_narrows_at_once(rig, connect, sharing):
    await rig.save("a", sharing=sharing, box={"network": "on"})
    call = await begin_a_call(await connect())
    listed = {"a": {"command": "fake", "args": ["--new"], "sharing": sharing, "box": {"network": "off"}}}
    await rig.services.applier.apply(json.dumps({"servers": listed}).encode())
    assert error_of(await call)["code"] == "stopped"
