import pytest

from boxd.backends import ArtifactId, ArtifactKind, DirectoryEntry
from boxd.backends.inline_files import InlineFiles
from tests.contract.driver import real_backends_only

ENVIRONMENT = ArtifactId(ArtifactKind.ENVIRONMENT, "one")


async def test_a_put_leaves_exactly_the_files_of_its_source(driver):
    artifact = await driver.put({"gone": b"", "edited": b"1", "was-a-directory/file": b"", "was-a-file": b""})
    await driver.artifacts.put(artifact, InlineFiles({"edited": b"2", "was-a-directory": b"", "was-a-file/file": b"3"}))

    assert await driver.names(artifact) == ["edited", "was-a-directory", "was-a-file"]
    assert await driver.read(artifact, "edited") == b"2"
    assert await driver.read(artifact, "was-a-file/file") == b"3"
    assert await driver.names(artifact, "was-a-directory") == []


async def test_what_a_source_raises_is_passed_on_and_the_next_put_works(driver):
    class Failing:
        def write_to(self, directory):
            directory.add_file("half", b"")
            raise LookupError

    artifact = ArtifactId.new_temporary()
    with pytest.raises(LookupError):
        await driver.artifacts.put(artifact, Failing())
    await driver.artifacts.put(artifact, InlineFiles({"whole": b""}))
    assert await driver.names(artifact) == ["whole"]


async def test_listing_and_reading_follow_no_link(driver):
    artifact = await driver.put({"real/file": b"content"}, links={"directory": "real", "file": "real/file"})

    assert set(await driver.artifacts.list_directories(artifact, [".", "real", "directory", "missing"])) == {
        DirectoryEntry("real", is_directory=True, is_link=False),
        DirectoryEntry("real/file", is_directory=False, is_link=False),
        DirectoryEntry("directory", is_directory=False, is_link=True),
        DirectoryEntry("file", is_directory=False, is_link=True),
    }
    assert await driver.artifacts.read_file(artifact, "real/file", 4) == b"cont"
    for path in ("file", "directory/file", "real", "missing"):
        assert await driver.read(artifact, path) is None


async def test_a_move_replaces_what_is_in_its_way_and_skips_what_is_missing(driver):
    source = await driver.put({"moved/file": b"new", "stays": b""})
    destination = await driver.put({"real/old": b""}, links={"link": "real"})

    await driver.artifacts.move(source, destination, {"moved": "link/inner", "missing": "nowhere"})

    assert await driver.read(destination, "link/inner/file") == b"new"
    assert await driver.names(destination, "real") == ["real/old"]
    assert await driver.names(destination) == ["link", "real"]
    assert await driver.names(source) == ["stays"]


async def test_a_whole_artifact_can_be_moved_into_another(driver):
    source = await driver.put({"file": b"content"})
    destination = await driver.put()
    await driver.artifacts.move(source, destination, {".": "inner"})
    await driver.artifacts.delete(source)
    assert await driver.read(destination, "inner/file") == b"content"


async def test_an_environment_is_there_from_its_publishing_until_it_is_deleted(driver):
    draft = await driver.put({"file": b"x" * 5000})
    assert await driver.artifacts.metadata(ENVIRONMENT) is None

    await driver.artifacts.publish(draft, ENVIRONMENT, {"bins": ["a"]})
    assert await driver.artifacts.environments() == {ENVIRONMENT}
    assert await driver.artifacts.metadata(ENVIRONMENT) == {"bins": ["a"]}
    assert await driver.artifacts.size(ENVIRONMENT) >= 5000
    assert await driver.read(draft, "file") is None

    for _ in range(2):
        await driver.artifacts.delete(ENVIRONMENT)
    assert await driver.artifacts.environments() == set()
    assert await driver.artifacts.metadata(ENVIRONMENT) is None


@real_backends_only
async def test_an_environment_outlasts_the_daemon_and_a_temporary_artifact_does_not(driver):
    temporary = await driver.put({"file": b""})
    await driver.artifacts.publish(await driver.put({"file": b"kept"}), ENVIRONMENT, {"a": 1})
    await driver.artifacts.flush()

    await driver.restart()

    assert await driver.artifacts.metadata(ENVIRONMENT) == {"a": 1}
    assert await driver.read(ENVIRONMENT, "file") == b"kept"
    assert await driver.read(temporary, "file") is None
