"""The store survives deleted files and flipped bytes, and never acknowledges a save that is lost."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from boxd.errors import ConflictError, DamagedError, DiskFullError
from boxd.model.agent import AgentSpec
from boxd.model.home import Home
from boxd.model.server import ServerSpec
from boxd.store import DamagedRecord, Store, Token
from boxd.store.catalog import KeptList
from boxd.store.database import Database
from boxd.store.home_lock import HomeLock
from boxd.store.rows import checksum_of

pytestmark = pytest.mark.anyio

SPEC = ServerSpec(command="server")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state/boxd.db"


def opened(path, *more):
    return contextlib.closing(Store(path, *more))


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def overwrite(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))


@pytest.fixture
async def filled(path):
    with opened(path) as store:
        for name in ("a", "b"):
            await store.put_server(name, ServerSpec(command=f"program-{name}"))
            agent = {"servers": {"a": {"env": {"K": f"agents-key-{name}"}}, "b": {}}}
            await store.put_agent(name, AgentSpec.model_validate(agent))
            await store.put_secret(name, f"value-{name}")
            await store.add_token(Token(name, "metrics" if name == "a" else "use", 1.0), f"token-{name}")
            store.catalog.put_listing(name, None, "tools", KeptList(f'[{{"name": "listed-{name}"}}]', None))
            store.catalog.put_pins(name, json.dumps([{"tool": {"name": f"pinned-{name}"}}]), json.dumps({"updates": 0}))
    return path


@pytest.mark.parametrize("deleted", ["", "boxd.db", "boxd.db-wal"])
async def test_deleted_files_are_written_again_by_the_next_save(filled, tmp_path, deleted):
    with opened(filled) as store:
        await store.put_server("before", SPEC)
        if deleted:
            filled.with_name(deleted).unlink()
        else:
            shutil.rmtree(filled.parent)
        await store.put_server("after", SPEC)
        await store.put_secret("later", "x")
        # A copy shows what a crash would leave.
        shutil.copytree(filled.parent, tmp_path / "crashed")
    assert filled.stat().st_mode & 0o077 == 0
    for each in (filled, tmp_path / "crashed/boxd.db"):
        with opened(each) as store:
            assert list(store.snapshot.servers) == ["a", "after", "b", "before"]
            assert list(store.snapshot.secrets) == ["a", "b", "later"]
            assert store.catalog.pins("a")


async def test_the_check_of_readiness_writes_deleted_state_again_and_stopping_does_not(filled):
    with opened(filled) as store:
        shutil.rmtree(filled.parent)
        await store.check_writable()
        assert filled.exists()
        shutil.rmtree(filled.parent)
        store.catalog.drop_pins("a")
    assert not filled.parent.exists()


@pytest.mark.parametrize("has_database", [True, False])
async def test_a_home_that_another_daemon_has_taken_is_left_alone(filled, tmp_path, has_database):
    home = Home(tmp_path / "boxd.toml", tmp_path / "boxd.sock", filled.parent)
    with HomeLock(home) as lock, opened(filled, lock.take) as store:
        shutil.rmtree(filled.parent)
        with HomeLock(home):
            if has_database:
                Store(filled).close()
            for attempt in (store.put_server("c", SPEC), store.remove_token("a"), store.check_writable()):
                with pytest.raises(ConflictError):
                    await attempt
            assert "c" not in store.snapshot.servers
    with opened(filled) as store:
        assert store.snapshot.servers == {}


async def test_servers_and_secrets_are_removed_while_the_database_takes_no_write(filled, monkeypatch):
    def refuse(self, statements):
        raise DiskFullError()

    def check(store):
        assert list(store.snapshot.servers) == list(store.snapshot.secrets) == ["b"]
        assert list(store.snapshot.agents["b"].servers) == ["b"]

    with monkeypatch.context() as patch:
        patch.setattr(Database, "commit", refuse)
        with opened(filled) as store:
            await store.remove_server("a")
            await store.remove_secret("a")
            check(store)
        with opened(filled) as store:
            check(store)
    assert b"value-a" in filled.read_bytes()

    with opened(filled) as store:
        check(store)
        assert store.damaged() == []
    assert b"value-a" not in filled.read_bytes()
    assert b"agents-key" not in filled.read_bytes()


@pytest.mark.parametrize("last_byte", [b"x", b"\xff", b'"'])
@pytest.mark.parametrize(
    ("kind", "text"),
    [("server", b"program-a"), ("agent", b"agents-key-a"), ("secret", b"value-a"), ("token", b"metrics")],
)
async def test_a_record_with_a_flipped_byte_is_set_apart_until_it_is_removed(filled, kind, text, last_byte):
    overwrite(filled, text, text[:-1] + last_byte)
    for _ in range(2):
        with opened(filled) as store:
            assert store.damaged() == [DamagedRecord(kind, "a")]
            assert len(getattr(store.snapshot, f"{kind}s")) == 1
            with pytest.raises(DamagedError, match=f"the {kind} 'a'"):
                store.snapshot.refuse_damaged(kind, "a")
    with opened(filled) as store:
        await getattr(store, f"remove_{kind}")("a")
        assert store.damaged() == []
    with opened(filled) as store:
        assert store.damaged() == []


@pytest.mark.parametrize(
    "spec", ["'{'", "'[]'", """'{"command": "x", "wark": 1}'""", "CAST(x'7bff7d' AS TEXT)", "x'00'"]
)
async def test_a_bad_spec_without_a_checksum_is_found_and_its_replacement_keeps_the_pins(filled, spec):
    run_sql(filled, f"UPDATE servers SET checksum = NULL; UPDATE servers SET spec = {spec} WHERE name = 'a'")
    with opened(filled) as store:
        assert store.damaged() == [DamagedRecord("server", "a")]
        assert list(store.snapshot.servers) == ["b"]
        await store.put_server("a", SPEC)
        assert store.damaged() == []
        assert store.catalog.pins("a")


async def test_pins_whose_servers_name_is_damaged_still_accept_nothing(filled):
    overwrite(filled, b'a[{"tool"', b'\xe1[{"tool"')
    with opened(filled) as store:
        assert store.damaged() == [DamagedRecord("pins", "a")]


def test_the_checksum_stays_as_it_is_stored():
    assert checksum_of(["name", 1, None, "é"]) == checksum_of(["name", 1.0, None, "é", None]) == 3650959487
    assert checksum_of(["name", 1, "é", None]) != 3650959487


async def test_removing_a_server_does_not_make_a_damaged_agent_look_sound(filled):
    overwrite(filled, b"agents-key-a", b"agents-key-x")
    with opened(filled) as store:
        await store.remove_server("b")
    with opened(filled) as store:
        assert store.damaged() == [DamagedRecord("agent", "a")]


async def test_a_name_with_a_letter_that_this_python_does_not_know_is_sound(path):
    with opened(path) as store:
        await store.put_server("new-\u0378", SPEC)
    with opened(path) as store:
        assert store.snapshot.servers == {"new-\u0378": SPEC}


@pytest.mark.parametrize("byte", [b"\xff", b"/"])
async def test_a_name_that_is_damaged_in_its_table_alone_can_still_be_removed(path, byte):
    with opened(path) as store:
        await store.put_secret("the-name", "value")
    overwrite(path, b"the-namevalue", b"the-n%bmevalue" % byte)
    with opened(path) as store:
        (record,) = store.damaged()
        assert record.name == "the-n_me-1"
        await store.remove_secret(record.name)
    assert b"mevalue" not in path.read_bytes()


@pytest.mark.parametrize("has_checksums", [True, False])
async def test_a_damaged_list_is_dropped_and_damaged_pins_accept_nothing(filled, has_checksums):
    if not has_checksums:
        run_sql(filled, "UPDATE listings SET checksum = NULL; UPDATE pins SET checksum = NULL")
    overwrite(filled, b'"name": "listed-a', b'"nbme": "listed-a')
    with opened(filled) as store:
        assert store.catalog.listing("a", None, "tools") is None
        assert store.catalog.listing("b", None, "tools")
        assert store.damaged() == []

    overwrite(filled, b'"name": "pinned-b', b'"nbme": "pinned-b')
    with opened(filled) as store:
        assert store.damaged() == [DamagedRecord("pins", "b")]
        assert [pin["tool"]["name"] for pin in store.catalog.pins("b")] == ["(damaged)"]


@pytest.mark.parametrize("kept_bytes", [0, 50, 5000, 30_000])
async def test_a_database_that_was_cut_short_is_refused_and_left_as_it_is(filled, kept_bytes):
    content = filled.read_bytes()[:kept_bytes]
    filled.write_bytes(content)
    with pytest.raises(DamagedError) as error:
        Store(filled)
    assert "boxd restore" in error.value.hint
    assert filled.read_bytes() == content
