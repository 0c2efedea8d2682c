import contextlib
import sqlite3
from dataclasses import replace

import pytest

from boxd.store import Binding, Store
from boxd.store.schema import MIGRATIONS

OLD = Binding("a", "request", "recipe", "image", "01", 1.0)


@pytest.mark.anyio
async def test_a_binding_of_schema_4_is_kept_and_can_be_amended_until_its_server_has_answered(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db:
        row = "INSERT INTO bindings VALUES ('a', 'request', 'recipe', 'image', '01', 1.0);"
        db.executescript(f"{''.join(MIGRATIONS[:4])} {row} PRAGMA user_version = 4;")

    with contextlib.closing(Store(tmp_path / "db")) as store:
        store.bindings.amend(replace(OLD, environment="02", try_failure="of another environment"))
        assert store.bindings.for_saved_server("a") == OLD
        store.bindings.amend(replace(OLD, has_answered=True))
        store.bindings.amend(replace(OLD, try_failure="of a start that came late"))
    with contextlib.closing(Store(tmp_path / "db")) as store:
        assert store.bindings.for_saved_server("a") == replace(OLD, has_answered=True)
