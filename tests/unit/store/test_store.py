import contextlib
import sqlite3
from pathlib import Path

import pytest

from boxd.errors import BoxdError
from boxd.store import Binding, Store
from boxd.store.logins import LoginKey, StoredLogin
from boxd.store.schema import MIGRATIONS


def test_a_database_of_schema_1_opens_whole(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript(Path(__file__).with_name("schema-1.sql").read_text("utf-8"))
    with contextlib.closing(Store(tmp_path / "db")) as store:
        spec = store.snapshot.servers["検索"]
        assert (spec.command, spec.env, spec.box.mounts[0].mode) == ("python", {"KEY": "value"}, "rw")
        assert store.snapshot.token_for("boxd_example").scope == "admin"
        assert store.bindings.for_saved_server("検索") == Binding("検索", "request", "recipe", "image", "01", 1.0)


@pytest.mark.anyio
@pytest.mark.parametrize("schema", [3, 6])
async def test_a_database_from_before_logins_keeps_every_row_and_takes_a_login(tmp_path, schema):
    def read(query):
        with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db:
            return db.execute(query).fetchall()

    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript((Path(__file__).parents[2] / "fixtures/schema-3/boxd.sql").read_text("utf-8"))
        db.executescript(f"{''.join(MIGRATIONS[3:schema])} PRAGMA user_version = {schema};")
    columns = "SELECT t.name, group_concat(c.name) FROM sqlite_master t, pragma_table_info(t.name) c GROUP BY t.name"
    queries = [f"SELECT {names} FROM {table}" for table, names in read(columns)]
    before = [read(query) for query in queries]
    assert any(before)

    key, login = LoginKey("remote", "ann", "digest"), StoredLogin("id", "{}", ("read",), (), None)
    with contextlib.closing(Store(tmp_path / "db")) as store:
        await store.logins.put(key, login)
    with contextlib.closing(Store(tmp_path / "db")) as store:
        assert (store.logins.get(key), store.damaged()) == (login, [])
    assert [read(query) for query in queries] == before


@pytest.mark.parametrize(("damage", "said"), [("PRAGMA user_version = 99", "Upgrade boxd"), (None, "Restore it")])
def test_a_newer_or_damaged_database_is_refused_and_left_as_it_is(tmp_path, damage, said):
    path = tmp_path / "db"
    if damage:
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute(damage)
    else:
        path.write_text("not a database " * 100)
    before = path.read_bytes()
    with pytest.raises(BoxdError) as error:
        Store(path)
    assert said in error.value.hint
    assert path.read_bytes() == before
