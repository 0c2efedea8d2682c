"""A mount with other file systems mounted below it on the host."""

import contextlib
import subprocess
import sys

import pytest

from tests.support.harness import RefusedError, as_root, docker_only, write

pytestmark = as_root


@pytest.fixture
def mount():
    """Mounts something at a path, until the test ends."""
    with contextlib.ExitStack() as stack:

        def make(point, *how):
            if not point.exists():
                point.mkdir(parents=True)
            subprocess.run(["mount", *(how or ("-t", "tmpfs", "-o", "size=1m", "tmpfs")), point], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", point], check=True)
            return point

        yield make


def test_their_files_are_there_and_have_the_mounts_mode(daemon, mount):
    top = daemon.project({"single": "covered", "a b/disk/under": "covered"})
    write(mount(top / "a b/disk/gone"), {"file": "covered"})
    write(mount(top / "a b/disk"), {"file": "covered"})
    write(mount(top / "a b/disk"), {"file": "disk"})
    write(mount(top / "a b/disk/検索\\040,:/nested"), {"file": "nested"})
    elsewhere = daemon.project({"file": "bound"})
    mount(top / "single", "--bind", elsewhere / "file")
    mount(top / "bound", "--bind", elsewhere)
    files = {"a b/disk/file": "disk", "a b/disk/検索\\040,:/nested/file": "nested", "single": "bound"}
    files["bound/file"] = "bound"

    for mode, writing in ("ro", "EROFS"), ("rw", "ok"):
        peer = daemon.probe(mounts=[{"source": str(top), "target": "/data", "mode": mode}])
        assert sorted(peer.value("os.listdir('/data/a b/disk')")) == ["file", "検索\\040,:"]
        for name, content in files.items():
            assert peer.value("open(path).read()", path=f"/data/{name}") == content
            assert peer.attempt("open(path, 'a').close()", path=f"/data/{name}") == writing
        assert peer.attempt("os.mkdir('/data/a b/disk/new')") == writing


def test_one_that_the_host_mounts_later_cannot_be_written_in(daemon, mount):
    top = mount(daemon.project())
    subprocess.run(["mount", "--make-shared", top], check=True)  # As systemd makes every mount.
    (top / "late").mkdir()
    peer = daemon.probe(mounts=[str(top)])
    write(mount(top / "late"), {"hosts": "the host can write there"})
    assert peer.attempt("open(path, 'w')", path=f"{top}/late/file") == "EROFS"


def test_a_mount_that_the_spec_puts_in_the_same_place_wins(daemon, mount):
    top = daemon.project()
    write(mount(top / "disk"), {"file": "disk"})
    write(mount(top / "other"), {"file": "other"})
    named = daemon.project({"file": "named"})
    peer = daemon.probe(mounts=[str(top), {"source": str(named), "target": f"{top}/disk"}])
    assert peer.value("[open(f'{top}/{name}/file').read() for name in ('disk', 'other')]", top=str(top)) == [
        "named",
        "other",
    ]


@pytest.mark.parametrize("mode", ["ro", "rw"])
@pytest.mark.parametrize("what", ["proc", "credentials", "state"])
def test_a_protected_one_is_refused(daemon, mount, tmp_path, what, mode):
    top = daemon.project()
    name = daemon.add_probe(mounts=[f"{top}:{mode}"])
    daemon.open(name).close()
    how = {
        "proc": ("-t", "proc", "proc"),
        "credentials": ("--bind", write(tmp_path / ".ssh", {"key": "key"})),
        "state": ("--bind", daemon.home / "state/sessions"),
    }
    mount(top / "below", *how[what])
    with pytest.raises(RefusedError) as error:
        daemon.open(name)
    assert error.value.code == "mount_not_allowed"
    assert f"contains {top}/below" in error.value.message


@docker_only
@pytest.mark.parametrize("link_to", ["another source", "another target"])
def test_a_link_that_is_swapped_in_above_one_stops_the_start(start_daemon, mount, tmp_path, link_to):
    # This daemon makes the swap itself, at the worst moment: after its checks, and before the engine's lookups.
    swapping = """
        import os, boxd.cli
        from boxd.backends.docker.session import DockerSession
        start = DockerSession.open
        async def swapped(*args):
            folder = os.environ["SWAPPED"]
            os.rename(folder, f"{folder}-moved")
            os.symlink(os.environ["LINK_TO"], folder)
            try:
                await start(*args)
            finally:
                os.remove(folder)
                os.rename(f"{folder}-moved", folder)
        DockerSession.open = swapped
        boxd.cli.main()
    """
    top = tmp_path / "root/top"
    write(mount(top / "folder/disk"), {"file": "inside"})
    outside = write(tmp_path / "outside", {"disk/file": "outside"})
    # The second leads to the right source on the host, but in the container it leads out of /data.
    env = {
        "SWAPPED": f"{top}/folder",
        "LINK_TO": str(outside) if link_to == "another source" else f"{top}/folder-moved",
    }
    program = [sys.executable, write(tmp_path, {"swapping.py": swapping}) / "swapping.py"]
    daemon = start_daemon({"allowed_mount_roots": [str(top.parent)]}, env, program=program)
    spec = {"command": "cat", "box": {"mounts": [{"source": str(top), "target": "/data"}]}}
    with pytest.raises(RefusedError) as error:
        daemon.open(daemon.add(spec))
    assert error.value.code == "mount_not_allowed"
    assert "was replaced" in error.value.message
