"""The burdens of a damaged state directory."""

import asyncio
import contextlib
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

from benchmarks.contenders import Boxd
from boxd.store.database import DATABASE_NAME
from tests.support.harness import RefusedError
from tests.support.tenants.misbehaviour import UnrulyTenant

_DAMAGED_SPEC = "server20"
_DAMAGED_LIST = "server21"


def flip_bytes(daemon: Boxd) -> None:
    """Restart the daemon, with one wrong byte in a spec and one in a cached list."""
    daemon.stop()
    with contextlib.closing(sqlite3.connect(daemon.home / "state" / DATABASE_NAME)) as database, database:
        database.execute(
            "UPDATE servers SET spec = replace(spec, 'python3', 'python2') WHERE name = ?", [_DAMAGED_SPEC]
        )
        database.execute(
            "UPDATE listings SET items = replace(items, 'tool_7', 'tool_&') WHERE server = ?", [_DAMAGED_LIST]
        )
    daemon.start()


async def use_damaged_records(tenant: UnrulyTenant) -> None:
    """After a restart with a flipped byte in a spec and one in a cached list, all tools are listed"""
    async with tenant.admin.http() as admin:
        with pytest.raises(RefusedError, match=f"the server '{_DAMAGED_SPEC}' is damaged"):
            await admin.ask("GET", f"/v1/servers/{_DAMAGED_SPEC}")
        origins = (await admin.ask("GET", "/v1/tools?wait=60")).json()["origins"]
        assert f"mcp__{_DAMAGED_LIST}__tool_7" in origins
        assert f"mcp__{_DAMAGED_SPEC}__tool_7" not in origins


async def delete_the_cache(tenant: UnrulyTenant) -> None:
    """The folders of the cache are deleted, and a server is started"""
    for folder in ("stages", "environments", "work"):
        await asyncio.to_thread(_delete, tenant.state / folder)
    await _use_a_new_process(tenant)


async def delete_all_state(tenant: UnrulyTenant) -> None:
    """All state is deleted, and a server is saved and started"""
    await asyncio.to_thread(_delete, tenant.state)
    async with tenant.admin.http() as admin:
        await admin.ask("PATCH", "/v1/servers/own", {"tool_timeout_sec": 77})
        server_count = len((await admin.ask("GET", "/v1/servers")).json()["servers"])
    with contextlib.closing(sqlite3.connect(tenant.state / DATABASE_NAME)) as database:
        assert database.execute("SELECT count(*) FROM servers").fetchone()[0] >= server_count
    await _use_a_new_process(tenant)


def _delete(folder: Path) -> None:
    # It is moved first, since the daemon writes to it meanwhile.
    with tempfile.TemporaryDirectory(dir=folder.parent) as bin_folder:
        shutil.move(folder, bin_folder)


async def _use_a_new_process(tenant: UnrulyTenant) -> None:
    with await tenant.login.connect("own") as client:
        assert await client.call("use_the_sandbox") == "worked"
