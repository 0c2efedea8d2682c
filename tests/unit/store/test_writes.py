"""Writes happen off the event loop, whole or not at all, and are there when the store opens again."""

import asyncio
import contextlib
import json
import sqlite3
import threading

import pytest

from boxd.errors import DiskFullError
from boxd.model.agent import AgentSpec
from boxd.model.server import ServerSpec
from boxd.store import UNCLAIMED, UNSAVED, Binding, Store, Token
from boxd.store.catalog import GivenName, KeptList
from boxd.store.database import Database
from boxd.tasks import in_background

pytestmark = pytest.mark.anyio

SPEC = ServerSpec(command="server")
LISTING = KeptList('[{"name": "add"}]', None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "db"


@pytest.fixture
def store(path):
    with contextlib.closing(Store(path)) as store:
        yield store


@pytest.fixture
def slow_disk(monkeypatch):
    """Holds every transaction until `may_finish` is set."""
    commit = Database.commit
    has_begun = threading.Event()
    may_finish = threading.Event()

    def slow_commit(self, statements):
        has_begun.set()
        may_finish.wait(30)
        commit(self, statements)

    monkeypatch.setattr(Database, "commit", slow_commit)
    yield has_begun, may_finish
    may_finish.set()


def on_disk(path, query):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(query).fetchall()


def refuse_writes(self, statements):
    raise DiskFullError()


async def test_the_loop_runs_during_a_write_and_reads_the_old_snapshot(store, slow_disk):
    has_begun, may_finish = slow_disk
    saving = asyncio.create_task(store.put_server("a", SPEC))
    await asyncio.to_thread(has_begun.wait)
    assert not saving.done()
    assert store.snapshot.servers == {}
    may_finish.set()
    await saving
    assert store.snapshot.servers == {"a": SPEC}


async def test_an_edit_that_fails_halfway_changes_nothing(store, path):
    await store.put_server("a", SPEC)
    await store.put_agent("bot", AgentSpec.model_validate({"servers": {"a": {}}}))
    store.catalog.put_pins("a", json.dumps([{"tool": {}}]), "{}")
    await store.catalog.flush_pins()
    before = store.snapshot
    # Removing the server changes the agent last.
    on_disk(path, "CREATE TRIGGER no BEFORE INSERT ON agents BEGIN SELECT RAISE(ABORT, 'no'); END")
    with pytest.raises(sqlite3.IntegrityError):
        await store.remove_server("a")
    assert store.snapshot is before
    assert store.catalog.pins("a") == [{"tool": {}}]
    assert on_disk(path, "SELECT name FROM servers JOIN pins ON name = server") == [("a",)]

    on_disk(path, "DROP TRIGGER no")
    await store.remove_server("a")
    assert store.snapshot.agents["bot"].servers == {}
    assert store.catalog.pins("a") == on_disk(path, "SELECT * FROM pins") == []


async def test_a_row_that_changes_during_its_write_is_written_again(store, path, slow_disk):
    has_begun, may_finish = slow_disk
    store.catalog.put_pins("a", json.dumps([{"tool": "old"}]), "{}")
    flushing = asyncio.create_task(store.catalog.flush_pins())
    await asyncio.to_thread(has_begun.wait)
    store.catalog.put_pins("a", json.dumps([{"tool": "new"}]), "{}")
    may_finish.set()
    await flushing
    await store.catalog.flush_pins()
    assert on_disk(path, "SELECT tools FROM pins") == [('[{"tool": "new"}]',)]


async def test_rows_reach_the_disk_without_anyone_asking(store, path):
    async with in_background(store.write_in_background()), asyncio.timeout(30):
        store.catalog.put_listing("a", None, "tools", LISTING)
        while not on_disk(path, "SELECT * FROM listings"):
            await asyncio.sleep(0.01)
    assert on_disk(path, "SELECT server, agent, kind FROM listings") == [("a", "", "tools")]


async def test_what_a_full_disk_refused_still_holds_and_is_written_later(path, monkeypatch):
    name = GivenName("mcp__a__add", "a", "add")
    with contextlib.closing(Store(path)) as store, monkeypatch.context() as patch:
        patch.setattr(Database, "commit", refuse_writes)
        store.catalog.add_name("tools", name)
        for _ in range(2):
            with pytest.raises(DiskFullError):
                await store.catalog.flush_names()
        assert store.catalog.names("tools") == [name]
    with contextlib.closing(Store(path)) as store:
        assert store.catalog.names("tools") == [name]


async def test_a_new_server_gets_nothing_that_an_earlier_one_left(path):
    with contextlib.closing(Store(path)) as store:
        store.catalog.put_pins("a", json.dumps([{"tool": {}}]), "{}")
        store.catalog.put_listing("a", "bot", "tools", LISTING)
        await store.bindings.put(Binding("a", "request", "recipe", "image", "01", 1.0))
    for is_first_opening in (True, False):
        with contextlib.closing(Store(path)) as store:
            if is_first_opening:
                assert store.catalog.pins("a")
                await store.put_server("a", SPEC)
            assert store.catalog.pins("a") == []
            assert store.catalog.listed_agents("a") == set()
            assert store.bindings.for_saved_server("a") is None


async def test_a_token_is_refused_from_the_moment_its_removal_begins(store):
    await store.add_token(Token("t", "use", 1.0), "secret")
    assert store.snapshot.token_for("secret").name == "t"
    removing = asyncio.create_task(store.remove_token("t"))
    await asyncio.sleep(0)
    assert not removing.done()
    assert store.snapshot.token_for("secret") is None
    await removing


async def test_which_environments_are_in_use(store):
    await store.put_server("a", SPEC)
    for server, request, environment, used_at in [
        ("a", "old", "replaced", 9.0),
        ("a", "new", "saved", 1.0),
        (UNSAVED, "1", "saved", 2.0),
        (UNSAVED, "2", "recent", 9.0),
        (UNSAVED, "3", "recent", 1.0),
        (UNSAVED, "4", "stale", 1.0),
        (UNSAVED, "5", None, 9.0),
        (UNCLAIMED, "6", "unclaimed", 9.0),
    ]:
        await store.bindings.put(Binding(server, request, "recipe", "image", environment, used_at))
    assert store.bindings.environment_uses() == {"saved": None, "recent": 9.0, "stale": 1.0}
    assert store.bindings.environments_in_use(unsaved_since=5) == {"saved", "recent"}
    assert store.bindings.environments_for("recipe", "image") == ["unclaimed", "stale", "saved", "recent"]
