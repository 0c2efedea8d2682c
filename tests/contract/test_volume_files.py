"""What `Volumes.walk` and `Volumes.read_file` promise, of files that a real sandbox has written."""

import pytest

from boxd.backends import FileKind
from boxd.backends.local import volume_reading
from boxd.errors import BoxdError, NotFoundError
from boxd.files import MAX_DEPTH
from tests.contract.driver import real_backends_only
from tests.contract.test_volumes import NOTES, run_with

pytestmark = real_backends_only


async def walk(driver, path="."):
    return [entry async for entry in driver.volumes.walk(NOTES, path)]


async def read(driver, path):
    return b"".join([piece async for piece in driver.volumes.read_file(NOTES, path)])


async def test_plain_files_are_read_and_no_link_or_fifo_is_opened(driver, tmp_path):
    (tmp_path / "outside").write_text("not the server's")
    await driver.volumes.ensure(NOTES, {})
    script = f"""cd; mkdir a; head -c 600000 /dev/zero > a/large; printf odd > "$(printf 'b\\377')"; mkfifo fifo
        ln -s {tmp_path} folder; ln -s {tmp_path}/outside link; echo $HOME"""
    assert await run_with(driver, NOTES, script) == (await driver.volumes.describe(NOTES)).path

    assert [(entry.path, entry.kind, entry.size) for entry in await walk(driver)] == [
        (".", FileKind.DIRECTORY, 0),
        ("a", FileKind.DIRECTORY, 0),
        ("a/large", FileKind.FILE, 600000),
        ("b\udcff", FileKind.FILE, 3),
        ("fifo", FileKind.SPECIAL, 0),
        ("folder", FileKind.LINK, 0),
        ("link", FileKind.LINK, 0),
    ]
    assert [entry.path for entry in await walk(driver, "a")] == ["a", "a/large"]
    assert await read(driver, "a/large") == bytes(600000)
    assert await read(driver, "b\udcff") == b"odd"

    for path in ("link", "folder/outside", "fifo", "a", "missing", "../record.json", f"{tmp_path}/outside"):
        with pytest.raises(BoxdError):
            await read(driver, path)
    with pytest.raises(NotFoundError):
        await walk(driver, "folder/outside")


async def test_a_walk_says_where_it_has_reached_a_bound(driver, monkeypatch):
    await driver.volumes.ensure(NOTES, {})
    await run_with(driver, NOTES, f"cd; mkdir -p deep{'/d' * 2 * MAX_DEPTH} wide; cd wide; touch 1 2 3")

    deepest = (await walk(driver, "deep"))[-1]
    assert (deepest.path.count("/"), deepest.why_not_listed) == (MAX_DEPTH, "It lies too deep.")
    assert len(await walk(driver, "wide")) == 4
    monkeypatch.setattr(volume_reading, "MAX_ENTRIES", 2)
    assert [entry.why_not_listed for entry in await walk(driver, "wide")] == ["There are more than 2 entries."]
