import asyncio

import pytest

from boxd.model.installer_variables import CallersEnv
from boxd.provision.home_names import Origin
from boxd.registry.agents import Caller
from boxd.registry.unsaved import FIRST_CLIENT_WAIT_SEC
from boxd.telemetry.progress import ignore_event

pytestmark = pytest.mark.anyio


async def post(rig, label=None):
    origin = Origin("uid 0", None, CallersEnv({}, is_the_daemons_user=True))
    return (await rig.services.servers.add_unsaved({"command": "fake"}, label, origin)).server.name


def is_known(rig, name):
    return rig.services.servers.is_unsaved(name)


async def test_the_name_and_the_log_last_until_the_last_client_has_left(rig):
    name = await post(rig)
    first = await rig.open(name)
    second = await rig.open(name)
    await first.leave()
    await asyncio.sleep(2 * FIRST_CLIENT_WAIT_SEC)
    assert is_known(rig, name)
    assert rig.services.logs.exists(name)
    await second.leave()
    await asyncio.sleep(1)
    assert not is_known(rig, name)
    assert not rig.services.logs.exists(name)


async def test_a_name_waits_only_so_long_for_its_first_client_also_once_prepared(rig):
    name = await post(rig)
    await rig.services.upkeep.prepare(name, Caller(), ignore_event)
    await asyncio.sleep(FIRST_CLIENT_WAIT_SEC - 1)
    assert is_known(rig, name)
    await asyncio.sleep(2)
    assert not is_known(rig, name)


async def test_a_label_and_its_log_outlast_the_name_until_a_saved_server_takes_it(rig):
    name = await post(rig, "notes")
    await (await rig.open(name)).leave()
    await asyncio.sleep(1)
    assert not is_known(rig, name)
    assert is_known(rig, "notes")
    assert rig.services.logs.exists("notes")
    await rig.save("notes", env={"SAVED": "1"})
    assert (await (await rig.open("notes")).call())["env"]["SAVED"] == "1"


async def test_an_inline_spec_runs_without_becoming_known_and_leaves_no_log(rig):
    server = (await rig.services.servers.define_inline({"command": "fake"}, None)).server
    with rig.services.connector.share(server, Caller(), lists_only=True) as client:
        await client.wait_until_ready()
        assert len(rig.backend.running) == 1
        assert not is_known(rig, server.name)
        assert rig.services.logs.exists(server.name)
    await asyncio.sleep(1)
    assert not rig.backend.running
    assert not rig.services.logs.exists(server.name)
