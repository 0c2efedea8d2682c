import asyncio

import pytest

from boxd.backends import VolumeId, volume_group
from tests.contract.driver import PRIVATE, SHARED, real_backends_only

NOTES = VolumeId(volume_group(None), "notes")
OTHER = VolumeId(volume_group(None), "other")
# A file that has only just changed has no fingerprint.
_SETTLING_SEC = 0.3


async def run_with(driver, volume, script):
    async with driver.volumes.lend(volume, PRIVATE) as loan:
        session = await driver.open(loan.plan, volume=loan)
        output = await driver.output_of(session, script, home=loan.path, volume=loan)
        await session.aclose()
    return output


async def test_a_volume_keeps_the_labels_that_it_was_last_given(driver):
    assert await driver.volumes.describe(NOTES) is None
    await driver.volumes.ensure(NOTES, {"server": "first", "claim": None})
    await driver.volumes.ensure(NOTES, {"server": "second", "claim": None})

    described = await driver.volumes.describe(NOTES)
    assert described.labels == {"server": "second", "claim": None}
    assert described.is_empty
    assert described.unused_for_sec < 60


async def test_only_a_volume_that_was_set_aside_is_deleted(driver):
    of_an_agent = VolumeId(volume_group("ann"), "notes")
    await driver.volumes.ensure(NOTES, {"server": "stays"})
    await driver.volumes.ensure(of_an_agent, {"server": "goes"})
    assert set(await driver.volumes.ids()) == {NOTES, of_an_agent}

    for _ in range(2):
        await driver.volumes.set_aside(of_an_agent)
    await driver.backend.storage.collect()

    assert await driver.volumes.ids() == [NOTES]
    assert [volume.labels for volume in await driver.volumes.delete_set_aside()] == [{"server": "goes"}]
    assert await driver.volumes.delete_set_aside() == []


async def test_a_volume_that_does_not_exist_has_the_fingerprint_of_an_empty_one(driver):
    await driver.volumes.ensure(NOTES, {})
    assert await driver.volumes.fingerprint(NOTES) == await driver.volumes.fingerprint(OTHER) is not None


@real_backends_only
async def test_a_volume_outlasts_the_daemon_at_the_same_path_until_it_is_set_aside(driver):
    await driver.volumes.ensure(NOTES, {})
    empty = await driver.volumes.fingerprint(NOTES)
    path = await run_with(driver, NOTES, "echo kept > ~/note; echo $HOME")
    await asyncio.sleep(_SETTLING_SEC)
    assert await driver.volumes.fingerprint(NOTES) != empty

    await driver.restart()
    assert not (await driver.volumes.describe(NOTES)).is_empty
    assert await run_with(driver, NOTES, "cat ~/note; echo $HOME") == f"kept\n{path}"

    await driver.volumes.set_aside(NOTES)
    await driver.volumes.ensure(NOTES, {})
    assert await run_with(driver, NOTES, "cat ~/note || echo new") == "new"


@real_backends_only
async def test_a_shared_session_serves_later_volumes_each_to_its_own_process(driver):
    if not driver.backend.capabilities.shared_sessions:
        pytest.skip("this backend has no shared sessions")
    notes = await driver.lend(NOTES, SHARED)
    session = await driver.open(notes.plan, volume=notes)
    assert await driver.output_of(session, "echo mine > ~/note; cat ~/note", home=notes.path, volume=notes) == "mine"

    other = await driver.lend(OTHER, SHARED)
    script = f"touch ~/own && echo wrote; cat {notes.path}/note || echo refused"
    assert await driver.output_of(session, script, home=other.path, volume=other) == "wrote\nrefused"
