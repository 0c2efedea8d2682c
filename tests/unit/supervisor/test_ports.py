"""Which process gets a connection to a port of the host, and for how long. The host's sockets are real."""

import asyncio
import errno
import json
import os
import socket

import pytest

from boxd.errors import SessionFailedError
from boxd.model.config import Config
from boxd.model.home import Home
from boxd.supervisor.ports import host_ports
from tests.support.ports import free_port

pytestmark = pytest.mark.anyio


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
async def rig(rig, port):
    await rig.save("mail", box={"ports": [port]})
    return rig


def listen(process, port, reply):
    """Have a process's sandbox answer each connection. Its ends of them stay open until the client's have ended."""

    def answer(connection):
        loop = asyncio.get_running_loop()

        def close():
            loop.remove_reader(connection)
            connection.close()

        connection.sendall(reply.encode() + b"\n")
        loop.add_reader(connection, close)

    process.session.listeners[port] = answer


async def open_listening(rig, port, reply, name="mail", agent=None):
    client = await rig.open(name, agent)
    listen(rig.backend.processes[-1], port, reply)
    return client


async def next_line(reader):
    try:
        return (await reader.readline()).decode().strip() or "reset"
    except ConnectionResetError:
        return "reset"


async def knock(port, host="127.0.0.1"):
    try:
        reader, writer = await asyncio.open_connection(host, port)
    except ConnectionRefusedError:
        return "refused"
    try:
        return await next_line(reader)
    finally:
        writer.close()


async def warnings(rig, name="mail"):
    entries = map(json.loads, await rig.services.logs.read(name, 100))
    return [entry["notice"]["code"] for entry in entries if "notice" in entry]


async def leave(client):
    await client.leave()
    await asyncio.sleep(10)


async def test_a_port_is_held_from_the_first_process_to_the_last(rig, port):
    assert await knock(port) == "refused"
    first = await open_listening(rig, port, "first")
    assert [await knock(port), await knock(port, "::1")] == ["first", "first"]
    second = await open_listening(rig, port, "second")
    assert await knock(port) == "second"
    await leave(second)
    assert await knock(port) == "first"
    await leave(first)
    assert [await knock(port), await knock(port, "::1")] == ["refused", "refused"]


async def test_a_process_that_does_not_listen_yet_is_passed_over(rig, port):
    await rig.open("mail")
    await rig.open("mail")
    assert [await knock(port), await knock(port)] == ["reset", "reset"]
    assert await warnings(rig) == ["callback_refused"] * 2  # Each process says it once.
    listen(rig.backend.processes[0], port, "late")
    assert await knock(port) == "late"


async def test_what_a_browser_asks_for_after_the_callback_is_no_cause_for_a_warning(rig, port):
    await rig.open("mail")
    await open_listening(rig, port, "done")
    assert await knock(port) == "done"
    rig.backend.processes[-1].session.listeners.clear()
    assert await knock(port) == "reset"
    assert await warnings(rig) == []


async def test_a_warm_process_comes_last(rig, port):
    await rig.save("mail", box={"ports": [port]}, warm=1)
    await asyncio.sleep(10)
    await rig.open("mail")
    await asyncio.sleep(10)
    used, warm = rig.backend.running
    listen(warm, port, "warm")
    assert await knock(port) == "warm"
    listen(used, port, "used")
    assert await knock(port) == "used"


@pytest.mark.parametrize("rival", [{"name": "calendar"}, {"agent": "ann"}])
async def test_two_logins_share_a_port_while_only_one_listens(rig, port, rival):
    await rig.save("calendar", box={"ports": [port]})
    await rig.save_agent("ann", mail={})
    await open_listening(rig, port, "mine")
    other = await rig.open(**{"name": "mail"} | rival)
    assert await knock(port) == "mine"
    listen(rig.backend.processes[-1], port, "other")
    assert await knock(port) == "reset"
    assert "callback_refused" in await warnings(rig)
    await leave(other)
    assert await knock(port) == "mine"


async def test_an_agent_never_gets_what_may_be_another_agents_callback(rig, port):
    await rig.save_agent("ann", mail={})
    await rig.save_agent("bob", mail={})
    await open_listening(rig, port, "ann", agent="ann")
    assert await knock(port) == "ann"
    bob = await rig.open("mail", "bob")
    assert await knock(port) == "reset"
    # Bob may still be in his browser.
    await leave(bob)
    assert await knock(port) == "reset"
    assert b"`boxd restart mail`" in b"".join(await rig.services.logs.read("mail", 100))

    await rig.restart("mail")
    await open_listening(rig, port, "bob", agent="bob")
    assert await knock(port) == "bob"


async def test_nobody_gets_it_if_a_rival_cannot_be_asked(rig, port):
    def fail(connection):
        connection.close()
        raise SessionFailedError("The helper failed.")

    await rig.save("calendar", box={"ports": [port]})
    await rig.open("calendar")
    await open_listening(rig, port, "mine")
    assert await knock(port) == "mine"
    rig.backend.processes[0].session.listeners[port] = fail
    assert await knock(port) == "reset"


@pytest.mark.parametrize(
    ("family", "taken", "other"), [(socket.AF_INET, "127.0.0.1", "::1"), (socket.AF_INET6, "::1", "127.0.0.1")]
)
async def test_a_busy_port_is_a_warning_and_only_a_new_start_takes_it(rig, port, family, taken, other):
    with socket.create_server((taken, port), family=family):
        client = await open_listening(rig, port, "mine")
        assert await client.call()
        assert await warnings(rig) == ["port_unavailable"]
        assert await knock(port, other) == "refused"
    # The program that had it may only be restarting, and a sandbox must not get its visitors meanwhile.
    await asyncio.sleep(60)
    assert await knock(port, taken) == "refused"
    await open_listening(rig, port, "mine")
    assert [await knock(port, taken), await knock(port, other)] == ["mine", "mine"]


async def test_a_connection_waits_while_the_daemon_is_out_of_descriptors(rig, port, monkeypatch):
    attempts = []

    def fail(listener):
        attempts.append(listener)
        raise OSError(errno.EMFILE, "Too many open files")

    await open_listening(rig, port, "mine")
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "accept", fail)
        knocking = asyncio.create_task(knock(port))
        await asyncio.sleep(2.5)
    assert await knocking == "mine"
    assert 0 < len(attempts) <= 3


async def test_an_edit_that_takes_the_port_cuts_its_connections_at_once(rig, port):
    await open_listening(rig, port, "mine")
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    assert await next_line(reader) == "mine"
    began = asyncio.get_running_loop().time()
    await rig.save("mail")
    assert [await next_line(reader), await knock(port)] == ["reset", "refused"]
    assert asyncio.get_running_loop().time() == began
    writer.close()


async def test_idle_connections_give_way_to_a_new_one(rig, port):
    await open_listening(rig, port, "mine")
    idle = []
    for _ in range(host_ports.MAX_CONNECTIONS):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        assert await next_line(reader) == "mine"
        idle.append((reader, writer))
    assert await knock(port) == "mine"
    assert await next_line(idle[0][0]) == "reset"
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(next_line(idle[1][0]), 600)
    for _, writer in idle:
        writer.close()


async def test_a_personal_daemon_admits_only_its_own_user(rig, port, monkeypatch):
    monkeypatch.setattr(Home, "serves_one_user", lambda home, config: True)
    await open_listening(rig, port, "mine")
    assert [await knock(port), await knock(port, "::1")] == ["mine", "mine"]
    monkeypatch.setattr(host_ports, "find_peer_uid", lambda peer, own: os.geteuid() + 1)
    assert await knock(port) == "reset"


async def test_a_daemon_that_others_use_is_not_personal(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert Home.find().serves_one_user(Config())
    assert not Home.system().serves_one_user(Config())
    assert not Home.find().serves_one_user(Config(socket_group="boxd"))
    assert not Home.find().serves_one_user(Config(listen="127.0.0.1:5410"))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert not Home.find().serves_one_user(Config())
