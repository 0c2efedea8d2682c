"""While the database takes no write, only what needs one fails, and nothing is left half done."""

import asyncio
import contextlib
import sqlite3

import pytest

from boxd.errors import DiskFullError
from boxd.store import Binding
from boxd.store.database import Database
from boxd.telemetry.progress import ignore_event
from tests.unit.catalog.asking import call, tool_names

pytestmark = pytest.mark.anyio


@contextlib.contextmanager
def full_disk():
    def refuse(self, statements):
        raise DiskFullError()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Database, "commit", refuse)
        yield


async def test_an_update_that_cannot_be_recorded_leaves_the_old_environment_in_use(rig):
    async def try_out(lease):
        await lease.process.started()

    await rig.save("a")
    bindings = rig.store.bindings
    await bindings.put(Binding("a", "request", "recipe", "image", "old", 1))
    with full_disk(), pytest.raises(DiskFullError):
        await rig.services.upkeep.update("a", ignore_event, try_out)
    assert bindings.environments_in_use(unsaved_since=0) == {"old"}
    await rig.services.upkeep.update("a", ignore_event, try_out)
    assert bindings.environments_in_use(unsaved_since=0) == set()


async def test_a_name_that_cannot_be_recorded_fails_only_those_who_would_see_it(rig):
    for server, agent in (("a", "x"), ("b", "y")):
        await rig.save(server)
        await rig.save_agent(agent, **{server: {}})
    await call(rig, "mcp__a__echo", "x")
    names = await tool_names(rig, "x")
    with full_disk():
        for _ in range(2):
            with pytest.raises(DiskFullError):
                await tool_names(rig, "y")
        assert await tool_names(rig, "x") == names
        assert "process" in await call(rig, "mcp__a__echo", "x")
    assert "mcp__b__echo" in await tool_names(rig, "y")


async def test_the_removal_of_one_agent_keeps_no_other_from_starting(rig):
    await rig.save("a", box={"persist": True})
    for agent in "xy":
        await rig.save_agent(agent, a={})
        await (await rig.open("a", agent)).leave()
    with full_disk():
        await rig.services.agents.remove("x")
        assert "process" in await (await rig.open("a", "y")).call()


async def test_pins_reach_the_disk_once_it_has_room_again(rig, tmp_path):
    def pinned_servers():
        with contextlib.closing(sqlite3.connect(tmp_path / "state/boxd.db")) as db:
            return db.execute("SELECT server FROM pins").fetchall()

    await rig.save("a")
    with full_disk():
        await (await rig.open("a")).request("tools/list")
        await asyncio.sleep(60)
    assert pinned_servers() == []
    await asyncio.sleep(60)
    assert pinned_servers() == [("a",)]
