import asyncio
import contextlib
import sqlite3

import pytest

from boxd.store.catalog import CatalogTables
from tests.unit.catalog.asking import everything_of, offers, tool_names

pytestmark = pytest.mark.anyio


def watch(rig, agent):
    told = []
    rig.services.catalog.watch(everything_of(agent), told.append)
    return told


async def test_one_edit_of_an_agent_tells_each_of_its_clients_once_for_each_capability(rig):
    servers = [f"s{number}" for number in range(20)]
    for server in servers:
        await rig.save(server)
    await rig.save_agent("bot", **{server: {} for server in servers[:15]})
    await rig.save_agent("other", **{server: {} for server in servers})
    await offers(rig, "bot")
    clients = [watch(rig, "bot") for _ in range(3)]
    bystanders = [watch(rig, "other"), watch(rig, None)]

    # It loses five servers, gains five, and gets keys for the rest.
    await rig.save_agent("bot", **{server: {"env": {"KEY": "new"}} for server in servers[5:]})
    await asyncio.sleep(60)
    assert [sorted(told) for told in clients] == [["prompts", "resources", "tools"]] * 3
    assert bystanders == [[], []]


async def test_a_client_is_not_told_of_a_server_that_it_never_had(rig):
    await rig.save("a")
    await rig.save("b")
    await rig.save_agent("bot", a={})
    told = watch(rig, "bot")
    await rig.save("b", env={"EDITED": "1"})
    assert told == []


async def test_a_list_that_is_read_again_unchanged_keeps_its_offer_and_tells_nobody(rig):
    await rig.save("a", sharing="shared")
    await rig.open("a")
    before = await offers(rig)
    told = watch(rig, None)

    await asyncio.sleep(1)
    await rig.reload(limits={"list_cache_sec": 0.5})
    assert (await offers(rig))["a"].entries is before["a"].entries
    assert [request["method"] for request in rig.backend.running[0].received].count("tools/list") == 2
    assert told == []


@pytest.fixture
def flushes(monkeypatch):
    """Makes each flush of the names take a second, and gives a list that gets an item for each."""
    flush_names = CatalogTables.flush_names
    begun = []

    async def flush_slowly(tables):
        begun.append(tables)
        await asyncio.sleep(1)
        await flush_names(tables)

    monkeypatch.setattr(CatalogTables, "flush_names", flush_slowly)
    return begun


async def test_a_listing_waits_for_the_disk_only_if_a_name_is_new(rig, flushes, tmp_path):
    await rig.save("a")
    names = await tool_names(rig)
    with contextlib.closing(sqlite3.connect(tmp_path / "state" / "boxd.db")) as database:
        assert {name for (name,) in database.execute("SELECT name FROM names")} == set(names)

    assert await tool_names(rig) == names
    assert len(flushes) == 1


async def test_a_server_that_is_removed_while_its_names_are_written_is_not_offered(rig, flushes):
    await rig.save("a")
    await rig.save("b")
    listing = asyncio.create_task(offers(rig))
    await asyncio.sleep(0.5)
    assert flushes

    await rig.remove("a")
    assert list(await listing) == ["b"]
