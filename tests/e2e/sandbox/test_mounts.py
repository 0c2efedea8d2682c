"""What a server sees of the host's files."""

import contextlib
import ctypes
import os
import shutil
import threading
from collections import Counter

import pytest

from boxd.policy import acl
from tests.support.harness import PROBE, RefusedError, as_root, eventually, write

OWNER = os.geteuid() or 4242


def give(path, uid=OWNER):
    if os.geteuid() == 0:
        for each in (path, *path.rglob("*")):
            os.lchown(each, uid, uid)
    return path


@pytest.fixture
def outside(daemon, tmp_path):
    shutil.copy(PROBE, tmp_path)
    return write(tmp_path, {"which": "outside"})


def test_a_path_outside_the_roots_is_refused_before_anything_starts(start_daemon):
    daemon = start_daemon()
    sibling = write(daemon.root.with_name("root-sibling"), {"probe.py": PROBE.read_bytes()})
    (daemon.root / "link").symlink_to(sibling)
    for path in (f"{daemon.root}/../root-sibling", f"{daemon.root}/link", str(sibling)):
        for spec in (
            {"command": "python3", "args": ["probe.py"], "box": {"host_path": path}},
            {"command": "python3", "args": [f"{path}/probe.py"]},
            {"command": "uv", "args": ["--directory", path, "run", "probe.py"]},
            {"command": "python3", "args": ["probe.py"], "cwd": path},
            {"command": "python3", "box": {"mounts": [path]}},
        ):
            for method, route in ("PUT", "/v1/servers/refused"), ("POST", "/v1/servers"):
                with pytest.raises(RefusedError) as error:
                    daemon.request(method, route, spec)
                assert (error.value.code, error.value.phase) == ("mount_not_allowed", "policy")
                assert f"boxd allow {sibling}" in error.value.hint
    assert daemon.request("GET", "/v1/servers") == {"servers": []}
    assert daemon.sandboxes() == []

    daemon.cli("allow", sibling)
    assert daemon.open(daemon.add({"command": "python3", "args": [f"{sibling}/probe.py"]})).value("1 + 1") == 2


def test_the_roots_are_checked_again_at_each_start(daemon, outside):
    project = daemon.project()
    name = daemon.add_probe(project)
    daemon.open(name)
    shutil.rmtree(project)
    project.symlink_to(outside)
    with pytest.raises(RefusedError) as error:
        daemon.open(name)
    assert error.value.code == "mount_not_allowed"


@contextlib.contextmanager
def swapping(first, second, pause_sec):
    """Exchanges two names atomically, again and again. `pause_sec()` gives the time between two exchanges."""
    rename, done = ctypes.CDLL(None).renameat2, threading.Event()

    def swap():
        while not done.wait(pause_sec()):
            assert rename(-100, bytes(first), -100, bytes(second), 2) == 0

    thread = threading.Thread(target=swap)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("how", ["staged", "staged subdirectory", "rw", "mount"])
def test_a_link_that_is_swapped_in_continuously_never_lets_a_server_out(daemon, outside, how):
    project = daemon.project({"which": "inside", "sub/which": "inside"})
    swapped = project / "sub" if how in ("staged subdirectory", "mount") else project
    link = daemon.root / f"{project.name}-link"
    link.symlink_to(outside)
    box = {"rw": {"host_path_mode": "rw"}, "mount": {"mounts": [{"source": str(swapped), "target": "/data"}]}}
    name = daemon.add_probe(daemon.project() if how == "mount" else project, **box.get(how, {}))
    path = {"mount": "/data/which", "staged subdirectory": "sub/which"}.get(how, "which")
    seen = Counter()
    start_count = 0
    # A start looks at the path many times, and few get through the fastest race. So it slows down after every 40.
    with swapping(swapped, link, lambda: 0.0005 * 2 ** (start_count // 40)):
        # The control: the race is really run, so some starts get through and others are stopped.
        while not (seen["inside"] >= 2 and seen["stopped"] >= 2 and seen.total() >= 20):
            assert seen.total() < 400, seen
            start_count += 1
            try:
                peer = daemon.open(name)
                seen[peer.value("open(path).read() if os.path.exists(path) else 'stopped'", path=path)] += 1
            except RefusedError as error:
                is_caught = error.code in ("mount_not_allowed", "session_failed") or "leads out" in error.message
                seen["stopped" if is_caught else error.message] += 1
            daemon.close_peers()
    assert set(seen) == {"inside", "stopped"}


def test_under_ro_a_write_fails_and_the_original_is_unchanged(daemon):
    project = daemon.project({"data.txt": "original"})
    peer = daemon.probe(project)
    assert peer.value("open('data.txt').read()") == "original"
    for action in ("open('data.txt', 'w')", "open('new.txt', 'w')", "os.remove('data.txt')", "os.chmod('.', 0o777)"):
        assert peer.attempt(action) in ("EROFS", "EACCES"), action
    assert peer.attempt("open(path, 'w')", path=str(project / "data.txt")) == "ENOENT"
    assert sorted(os.listdir(project)) == ["data.txt", "probe.py"]
    assert (project / "data.txt").read_text() == "original"


def test_a_staged_copy_leaves_out_history_and_caches_and_keeps_links_as_links(daemon, outside):
    left_out = {".git/config": "", ".venv/x": "", "node_modules/x": "", "pkg/__pycache__/x": "", "env/pyvenv.cfg": ""}
    project = daemon.project({**left_out, ".env": "A=1", "pkg/mod.py": ""})
    (project / "out").symlink_to(outside / "which")
    (project / "in").symlink_to("pkg/mod.py")
    peer = daemon.probe(project)
    assert sorted(peer.value("sh('find . ! -type d').split()")) == [
        "./.env",
        "./in",
        "./out",
        "./pkg/mod.py",
        "./probe.py",
    ]
    assert (peer.attempt("open('in')"), peer.attempt("open('out')")) == ("ok", "ENOENT")


def test_project_paths_in_the_command_and_env_point_at_the_copy(daemon):
    project = daemon.project({"conf/app.ini": "setting"})
    spec = {
        "command": "/usr/bin/python3",
        "args": [f"{project}/probe.py", f"--config={project}/conf/app.ini", f"{project}-other/file"],
        "env": {"CONFIG": f"{project}/conf/app.ini"},
        "cwd": f"{project}/conf",
        "box": {"host_path": str(project)},
    }
    peer = daemon.open(daemon.add(spec))
    paths = "(sys.argv[1].removeprefix('--config='), os.environ['CONFIG'], 'app.ini')"
    assert peer.value(f"[open(path).read() for path in {paths}]") == ["setting"] * 3
    assert peer.value("sys.argv[2]") == f"{project}-other/file"


def test_under_rw_a_file_appears_with_the_directorys_owner(daemon):
    project = give(daemon.project())
    name = daemon.add_probe(project, host_path_mode="rw")
    peer = daemon.open(name)
    peer.run("with open('new.txt', 'w') as file: file.write(os.getcwd())")
    peer.close()
    eventually(lambda: not daemon.processes(name))
    made, folder = (project / "new.txt").stat(), project.stat()
    assert (made.st_uid, made.st_gid, made.st_mode & 0o777) == (OWNER, folder.st_gid, 0o644)
    assert (project / "new.txt").read_text() == str(project)


@pytest.mark.parametrize("owner", [OWNER, pytest.param(0, marks=as_root)])
def test_mounts_have_their_modes_and_their_parents_are_read_only(daemon, owner):
    docs, out = give(daemon.project(), owner), give(daemon.project(), owner)
    peer = daemon.probe(mounts=[str(docs), f"{out}:rw"])
    create = "open(folder + '/new', 'w').close()"
    assert peer.attempt(create, folder=str(out)) == "ok"
    assert (out / "new").exists()
    for folder in (docs, out.parent, out.parent.parent):
        assert peer.attempt(create, folder=str(folder)) in ("EROFS", "EACCES"), folder
    (docs / "late").write_text("live")
    assert peer.value("open(path).read()", path=str(docs / "late")) == "live"


@as_root
def test_a_root_owned_mount_runs_as_root_without_capabilities_and_warns(daemon):
    name = daemon.add_probe(mounts=[str(daemon.project())])
    (warning,) = [event["message"] for event in daemon.prepare(name) if event["event"] == "warning"]
    assert warning.startswith("This server runs as root")
    peer = daemon.open(name)
    assert peer.value("[os.getuid(), sh('grep CapEff /proc/self/status').split()[1]]") == [0, "0" * 16]


def test_private_files_odd_names_and_a_linked_root_all_work(start_daemon, tmp_path):
    real = write(tmp_path / "real", {"a b, c:d 検索/key": "private", "pro ject,:天気/probe.py": PROBE.read_bytes()})
    (real / "a b, c:d 検索/key").chmod(0o600)
    (real / "a b, c:d 検索").chmod(0o700)
    give(real)
    (tmp_path / "linked").symlink_to(real)
    daemon = start_daemon({"allowed_mount_roots": [str(tmp_path / "linked")]})
    folder, project = tmp_path / "linked/a b, c:d 検索", tmp_path / "linked/pro ject,:天気"
    for mode in ("ro", "rw"):
        mounts = [f"{folder}:rw", {"source": str(folder / "key"), "target": "/etc/app/key"}]
        peer = daemon.probe(project, host_path_mode=mode, mounts=mounts)
        assert (
            peer.value("[open(path).read() for path in paths]", paths=[f"{folder}/key", "/etc/app/key"])
            == ["private"] * 2
        )


@as_root
def test_mounts_with_different_owners_need_the_fix_that_the_refusal_gives(daemon):
    mine, theirs = give(daemon.project()), give(daemon.project(), OWNER + 1)
    theirs.chmod(0o700)
    mounts = [str(theirs), f"{mine}:rw"]
    with pytest.raises(RefusedError) as error:
        daemon.add_probe(mounts=mounts)
    assert f"setfacl -R -m u:{OWNER}:rX {theirs}" in error.value.hint
    acl.admit_only(theirs, [OWNER])
    assert daemon.probe(mounts=mounts).value("[os.getuid(), os.listdir(path)]", path=str(theirs)) == [
        OWNER,
        ["probe.py"],
    ]


def test_git_accepts_a_mounted_repository(daemon):
    repository = give(daemon.project())
    peer = daemon.probe(mounts=[f"{repository}:rw"])
    assert peer.value("sh('git config --get-all safe.directory').split()")[0] == str(repository)


def test_a_project_past_the_size_limit_is_refused(daemon):
    project = daemon.project()
    with (project / "huge").open("wb") as file:
        file.truncate(100 << 30)
    with pytest.raises(RefusedError) as error:
        daemon.probe(project)
    assert (error.value.code, error.value.phase) == ("stage_failed", "stage")
    assert "max_project_mb" in error.value.message
