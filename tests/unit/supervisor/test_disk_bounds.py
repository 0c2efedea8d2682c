"""The bounds on a kept HOME, and the reserve that all of them leave, with a disk whose figures the tests set."""

import asyncio

import pytest

from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio

MEGABYTE = 1024 * 1024


@pytest.fixture
def storage(rig):
    rig.backend.storage.total_bytes = 20_000 * MEGABYTE
    return rig.backend.storage


async def start(rig, name, agent=None, **box):
    """A client of a new server, and that server's HOME."""
    await rig.save(name, box=box)
    if agent:
        await rig.save_agent(agent, **{name: {}})
    client = await rig.open(name, agent)
    return client, rig.backend.running[-1].launch.volume.id


async def write(storage, place, megabytes):
    storage.written[place] = storage.written.get(place, 0) + megabytes * MEGABYTE
    await asyncio.sleep(1)


async def test_only_the_server_that_passes_its_bound_is_stopped_and_a_higher_bound_lets_it_start(rig, storage):
    hog, hogs_home = await start(rig, "hog")
    quiet, quiet_home = await start(rig, "quiet")
    await write(storage, quiet_home, 2000)
    await write(storage, hogs_home, 2048)
    await hog.call()

    await write(storage, hogs_home, 40)
    assert (await hog.ending()).code == "disk_limit"
    await quiet.call()
    with pytest.raises(RefusedError, match=r"raise box\.disk_mb"):
        await rig.open("hog")
    await rig.save("hog", box={"disk_mb": 4096})
    await rig.open("hog")


async def test_an_idle_disk_costs_one_measurement_every_few_seconds_however_many_homes_there_are(rig, storage):
    for number in range(20):
        await start(rig, f"server{number}")
    storage.measurement_count = 0
    await write(storage, "another program", 500)
    await asyncio.sleep(19)
    assert 1 <= storage.measurement_count <= 10


async def test_growth_is_found_although_another_program_frees_as_much(rig, storage):
    storage.written["another program"] = 3000 * MEGABYTE
    hog, home = await start(rig, "hog")
    storage.written = {home: 3000 * MEGABYTE}
    await asyncio.sleep(3)
    assert hog.relaying.result().code == "disk_limit"


async def test_homes_within_their_bounds_leave_a_reserve_and_only_who_eats_into_it_is_stopped(rig, storage):
    hog, hogs_home = await start(rig, "hog", "greedy")
    quiet, quiet_home = await start(rig, "quiet", "modest")
    await write(storage, quiet_home, 500)
    await write(storage, "other homes", 18_000)
    while not hog.relaying.done():
        await write(storage, hogs_home, 20)
    assert hog.relaying.result().code == "disk_full"
    assert 950 < storage.room().free_bytes / MEGABYTE < 1024

    await write(storage, quiet_home, 10)
    await asyncio.sleep(10)
    await quiet.call()
    await rig.services.readiness.require()
    await start(rig, "new", "modest")
    # Another server would give the same agent another bite.
    with pytest.raises(RefusedError, match="disk_full"):
        await start(rig, "second", "greedy")
    await write(storage, "other homes", -1000)
    await rig.open("second", "greedy")


async def test_what_a_server_wrote_while_there_was_room_is_not_held_against_it_when_another_fills_the_disk(
    rig, storage
):
    quiet, home = await start(rig, "quiet")
    await write(storage, home, 500)
    await write(storage, "another program", 19_000)
    await asyncio.sleep(10)
    await quiet.call()

    await write(storage, home, 20)
    assert quiet.relaying.result().code == "disk_full"


async def test_a_home_that_only_root_can_measure_is_measured_soon_after_the_daemon_s_start(rig, storage):
    storage.is_closed_to_the_daemon = True
    hog, home = await start(rig, "hog")
    # An earlier daemon let it write this much, so this one has not seen the disk grow.
    storage.written[home] = 2040 * MEGABYTE
    storage.written["another program"] = -2040 * MEGABYTE
    await write(storage, home, 40)
    assert hog.relaying.result().code == "disk_limit"


async def test_what_a_first_whole_measurement_finds_does_not_count_as_written_into_the_reserve(rig, storage):
    storage.is_closed_to_the_daemon = True
    storage.written["another program"] = 19_200 * MEGABYTE
    quiet, home = await start(rig, "quiet")
    storage.written = {home: 500 * MEGABYTE, "another program": 18_700 * MEGABYTE}
    await write(storage, "another program", 100)
    await quiet.call()


async def test_a_lowered_ceiling_stops_the_processes_that_had_more(rig):
    large, _ = await start(rig, "large")
    small, _ = await start(rig, "small", disk_mb=100)
    await rig.reload(profiles={"default": {"defaults": {"disk_mb": 100}, "ceilings": {"disk_mb": 100}}})
    assert "disk_mb" in (await large.ending()).message
    await small.call()


@pytest.mark.parametrize(("most_areas", "measurements"), [(10, 0), (1, 1)])
async def test_only_so_many_sizes_of_unused_homes_are_remembered(rig, storage, monkeypatch, most_areas, measurements):
    monkeypatch.setattr("boxd.supervisor.disk_bounds._MOST_AREAS", most_areas)
    for name in ("first", "second"):
        client, _ = await start(rig, name)
        await client.leave()
        await rig.restart(name)
        await asyncio.sleep(10)

    storage.measurement_count = 0
    await rig.open("first")
    assert storage.measurement_count == measurements
