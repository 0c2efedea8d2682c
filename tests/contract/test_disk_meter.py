"""The container that measures kept HOMEs for a daemon that is not root."""

import asyncio
import contextlib
import math
import os

import pytest

from boxd.backends import VolumeId, volume_group
from boxd.backends.docker.attached_stream import AttachedStream
from boxd.backends.docker.one_shot import OneShotRunner
from boxd.backends.local.disk_usage import Place
from tests.contract.driver import SHARED, read_line
from tests.support.harness import engine

pytestmark = [pytest.mark.parametrize("backend", ["docker"], indirect=True), pytest.mark.integration]

MEGABYTE = 1024 * 1024
NOTES = VolumeId(volume_group(None), "notes")
# It keeps 1 MB in a closed directory and 2 MB in a deleted file, and has links to far more.
HIDE = """
cd && mkdir closed && head -c 1048576 /dev/urandom >closed/data && chmod 0 closed
exec 3>deleted && rm deleted && head -c 2097152 /dev/urandom >&3
ln -s /kit kit && ln -s /proc/1/root host && echo done && read _
"""


async def megabytes_in(driver, loan):
    place = Place(str(driver.volumes.files_of(loan.id)), loan.path)
    return await driver.backend._meter.measure([place], math.inf) // MEGABYTE


async def test_it_counts_what_a_server_hides_follows_no_link_and_sees_a_new_folder_of_homes(driver, tmp_path):
    loan = await driver.lend(NOTES, SHARED)
    session = await driver.open(loan.plan, volume=loan)
    process = await driver.exec(session, "sh", "-c", HIDE, home=loan.path, volume=loan)
    assert await read_line(process.stdout) == b"done\n"
    assert await megabytes_in(driver, loan) == 3
    await process.stop(0)

    (tmp_path / "state/homes").rename(tmp_path / "deleted")
    home = driver.volumes.files_of(NOTES)
    home.mkdir(parents=True)
    (home / "data").write_bytes(os.urandom(5 * MEGABYTE))
    assert await megabytes_in(driver, loan) == 5


async def test_it_ends_once_the_daemon_s_connection_does(driver, monkeypatch):
    monkeypatch.setattr("boxd.backends.docker.disk_meter._IDLE_SEC", 3600)
    streams_by_name: dict[str, AttachedStream] = {}
    start = OneShotRunner.start

    @contextlib.asynccontextmanager
    async def start_and_never_remove(runner, job):
        async with start(runner, job) as stream:
            streams_by_name[job.name] = stream
            yield stream
            await asyncio.Event().wait()

    loan = await driver.lend(NOTES, SHARED)
    monkeypatch.setattr(OneShotRunner, "start", start_and_never_remove)
    assert await megabytes_in(driver, loan) == 0
    [(name, stream)] = streams_by_name.items()
    with contextlib.closing(engine()) as client:
        assert client.api.containers(filters={"name": name})
        # This is all that the engine sees of a daemon's death.
        stream.close()
        async with asyncio.timeout(60):
            while client.api.containers(all=True, filters={"name": name}):
                await asyncio.sleep(0.1)
