import asyncio
import os
import tempfile
import time
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from boxd.backends import ArtifactId, ArtifactKind, Layer, Tree
from boxd.backends.local import files
from boxd.backends.local.artifacts import LocalArtifacts
from boxd.policy.paths import PathPolicy
from boxd.policy.plan import Project
from boxd.provision.staging import Stage
from tests.support.harness import write

# A file's content, a link, or a directory.
trees = st.recursive(
    st.binary(max_size=2) | st.sampled_from(["../../outside", "a", "/etc"]),
    lambda inner: st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)
projects = st.dictionaries(st.sampled_from("abc"), trees)


def lay_out(path, tree):
    if not (isinstance(tree, dict) and path.is_dir() and not path.is_symlink()):
        files.remove(path)
    if isinstance(tree, dict):
        path.mkdir(exist_ok=True)
        for name in set(os.listdir(path)) - tree.keys():
            files.remove(path / name)
        for name, inner in tree.items():
            lay_out(path / name, inner)
    else:
        path.write_bytes(tree) if isinstance(tree, bytes) else path.symlink_to(tree)


def read(path):
    if path.is_symlink():
        return os.readlink(path)
    return {child.name: read(child) for child in path.iterdir()} if path.is_dir() else path.read_bytes()


class LocalStage:
    """A stage in the local storage, and the directory that it has there."""

    def __init__(self, state):
        state.mkdir()
        self._artifacts = LocalArtifacts(state)
        self._stage = Stage(self._artifacts, "name")
        self.directory = state / "stages/name"

    @property
    def version(self):
        (tree,) = self._artifacts.locate([Tree("/project", (Layer(ArtifactId(ArtifactKind.STAGE, "name")),))])
        return tree.versions

    def refresh(self, path):
        source = PathPolicy([str(path)], []).check(str(path), "field")
        asyncio.run(self._stage.refresh(Project(source, live=False, manifest_directory=".", script=None), (), 1))


@settings(max_examples=60)
@given(st.lists(projects, max_size=4))
def test_the_copy_and_its_mirror_follow_any_changes_and_write_through_no_link(versions):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        for folder in ("outside", "mirror"):
            (top / folder).mkdir()
        stage = LocalStage(top / "state")
        for tree in versions:
            lay_out(top / "project", tree)
            stage.refresh(top / "project")
            files.mirror([stage.directory], top / "mirror")
            assert read(stage.directory) == read(top / "mirror") == tree
        assert read(top / "outside") == {}


def test_only_what_changed_is_copied_even_if_its_size_and_time_did_not(tmp_path):
    project, stage = write(tmp_path / "project", {"same": "1", "edited": "1"}), LocalStage(tmp_path / "state")
    time.sleep(0.2)
    stage.refresh(project)
    version, kept, times = stage.version, (stage.directory / "same").stat().st_ctime_ns, (project / "edited").stat()
    stage.refresh(project)
    assert stage.version == version
    (project / "edited").write_text("2")
    os.utime(project / "edited", ns=(times.st_atime_ns, times.st_mtime_ns))
    stage.refresh(project)
    assert stage.version > version
    assert (stage.directory / "edited").read_text() == "2"
    assert (stage.directory / "same").stat().st_ctime_ns == kept


def test_a_pipe_is_skipped_and_a_setuid_bit_dropped(tmp_path):
    project, stage = write(tmp_path / "project", {"run": ""}), LocalStage(tmp_path / "state")
    os.mkfifo(project / "pipe")
    (project / "run").chmod(0o4700)
    stage.refresh(project)
    assert {path.name: path.stat().st_mode & 0o7777 for path in stage.directory.iterdir()} == {"run": 0o755}


def test_sealing_follows_no_link(tmp_path):
    outside = write(tmp_path, {"secret": "", "built/locked/file": ""}) / "secret"
    outside.chmod(0o600)
    (tmp_path / "built/link").symlink_to(outside)
    (tmp_path / "built/locked/file").chmod(0o6777)
    (tmp_path / "built/locked").chmod(0)
    files.seal(tmp_path / "built")
    assert [path.stat().st_mode & 0o7777 for path in (outside, tmp_path / "built/locked/file")] == [0o600, 0o755]
