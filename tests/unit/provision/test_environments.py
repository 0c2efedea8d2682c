"""Installs and their results on the fake backend, whose storage is not a disk."""

import json

import pytest

from boxd.backends import ArtifactId, ArtifactKind
from boxd.backends.inline_files import InlineFiles
from boxd.provision.environments import Environments
from tests.support.fake_storage import FakeArtifacts
from tests.support.harness import RefusedError, write
from tests.support.rig import open_rig

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rig(tmp_path):
    project = write(tmp_path / "project", {"package.json": json.dumps({"dependencies": {"a": "1"}}), "main.js": ""})
    async with open_rig(tmp_path, {"allowed_mount_roots": [str(project)]}) as rig:
        await rig.save("a", f"{project}/main.js", command="node", box={"install_network": "off"})
        yield rig


def kinds_of_artifacts(rig):
    return sorted(each.kind.name for each in rig.backend.storage.artifacts.contents if each.name != "tools")


async def test_of_what_an_install_wrote_in_the_project_only_node_modules_is_kept(rig):
    def npm(session, launch, report):
        project = session.workspaces[launch.cwd.removesuffix("/.")]
        project.update({"node_modules": {"a": {"index.js": b"code"}}, "stray": b""})
        return 0

    rig.backend.install_step = npm
    await rig.open("a")

    artifacts = rig.backend.storage.artifacts
    (environment,) = await artifacts.environments()
    assert artifacts.contents[environment]["additions"] == {"node_modules": {"a": {"index.js": b"code"}}}
    metadata = await artifacts.metadata(environment)
    assert metadata["node_modules"] == ["node_modules"]
    assert metadata["linked_node_modules"] == []
    assert kinds_of_artifacts(rig) == ["ENVIRONMENT", "STAGE"]


async def test_an_install_that_fails_leaves_no_artifact(rig):
    rig.backend.install_step = lambda session, launch, report: 1
    with pytest.raises(RefusedError, match="npm exited with status 1"):
        await rig.open("a")
    assert kinds_of_artifacts(rig) == ["STAGE"]


async def test_what_an_earlier_release_did_not_record_is_found_out_through_the_storage():
    artifacts = FakeArtifacts()
    draft = ArtifactId.new_temporary()
    files = {"environment/venv/pyvenv.cfg": b"version_info = 3.12.1\n", "additions/plain/node_modules/a/index.js": b""}
    await artifacts.put(draft, InlineFiles(files, links={"additions/node_modules/@scope/local": "../../local"}))
    stored = {"node_modules": ["node_modules", "plain/node_modules"], "python_release": "3.12"}
    await artifacts.publish(draft, ArtifactId(ArtifactKind.ENVIRONMENT, "old"), stored)

    environment = await Environments(artifacts).find("old")

    assert environment.suits("3.12")
    assert not environment.suits("3.11")
    assert environment.layout.linked_node_modules == ["node_modules"]
