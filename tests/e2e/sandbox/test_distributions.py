"""boxd as users get it: installed outside the checkout, and run by a user who is not root."""

import contextlib
import grp
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from boxd.backends.docker import engine_socket
from tests.support import langbot
from tests.support.harness import REPOSITORY, Daemon, RefusedError, docker_only, eventually, write
from tests.support.images import PYTHON_IMAGE
from tests.support.ports import LISTEN, free_port, knock

USER = os.geteuid() or 4343
# Root's own Python may be where no other user can run it.
PYTHON = "/usr/bin/python3" if os.geteuid() == 0 else sys.executable

pytestmark = [docker_only, pytest.mark.timeout(600), pytest.mark.integration]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(folder, *requirements):
    run(find_uv_bin(), "venv", "--python", PYTHON, folder)
    options = ("--python", folder, "--link-mode=copy", "--compile-bytecode")
    run(find_uv_bin(), "pip", "install", *options, *requirements, cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def public():
    """Unlike pytest's own directories, other users can enter it."""
    with tempfile.TemporaryDirectory(prefix="boxd-test-") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def clone(public):
    """A repository of the files as they stand, committed or not."""
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY).splitlines()
    folder = write(public / "clone", {n: (REPOSITORY / n).read_bytes() for n in names if (REPOSITORY / n).is_file()})
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for args in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run("git", *identity, *args, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(public, clone):
    run(find_uv_bin(), "build", "--python", PYTHON, "--out-dir", public / "dist", clone)  # By way of the sdist.
    return install(public / "from-wheel", *(public / "dist").glob("*.whl"))


@pytest.fixture(scope="module")
def module_daemon(public, from_wheel, backend):
    """The wheel's daemon, as a plain member of the docker group."""
    daemon = Daemon(Path(tempfile.mkdtemp(dir=public)), langbot.CONFIG, program=[from_wheel / "boxd"], **plain_user())
    daemon.env["HOME"] = str(daemon.home.parent / "user")
    shutil.copytree(REPOSITORY / "examples", daemon.root / "examples")
    give(daemon.home.parent)
    yield daemon.start()
    daemon.stop()


def plain_user():
    return {} if os.geteuid() else {"user": USER, "group": USER, "extra_groups": [engine_socket().stat().st_gid]}


def give(folder, uid=USER):
    if os.geteuid() == 0:
        run("chown", "-R", f"{uid}:{uid}", folder)
    return folder


def use_the_four_servers(daemon, python, module):
    examples = daemon.root / "examples"
    box = {"host_path_mode": "ro", "network": "on", "startup_timeout_sec": 240, "image": PYTHON_IMAGE}
    notes = {"command": "python", "args": ["server.py"], "env": {}, "box": {"host_path": f"{examples}/notes", **box}}
    patient = {"box": {"startup_timeout_sec": 240}}
    everything = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-everything"], **patient}
    calls = [
        [notes, "add_note", {"text": "hello"}],
        [{"command": "uvx", "args": ["mcp-server-time"], **patient}, "get_current_time", {"timezone": "Asia/Tokyo"}],
        [everything, "echo", {"message": "hello"}],
        [{"command": "node", "args": [f"{examples}/dice/index.js"], **patient}, "roll", {"sides": 1}],
    ]
    script = REPOSITORY / "tests/support/use_servers.py"
    used = json.loads(run(python, "-I", script, module, json.dumps(calls), env=daemon.env, cwd="/"))
    noted, time, *others = used["results"]
    assert (noted, json.loads(time)["datetime"][-6:]) == ("Noted: hello", "+09:00")
    assert others == ["Echo: hello", "1", "not_found"]
    assert Path(used["client"]).is_relative_to(python.parents[1])
    return used["mcp"]


def test_the_wheel_has_the_whole_console(daemon):
    page = REPOSITORY / "boxd/console/page"
    files = [file for file in page.rglob("*") if file.suffix in (".html", ".css", ".js", ".json", ".svg")]
    assert len(files) > 20
    for file in files:
        assert daemon.http.get(f"/console/{file.relative_to(page)}").content == file.read_bytes()


def test_the_wheel_runs_real_servers(daemon, from_wheel):
    assert use_the_four_servers(daemon, from_wheel / "python", "boxd.client").startswith("2.")


def test_the_light_client_runs_them_on_mcp_1(daemon, public, clone):
    programs = install(public / "light", f"git+{clone.as_uri()}#subdirectory=packaging/client", "mcp<2")
    assert use_the_four_servers(daemon, programs / "python", "boxd_client").startswith("1.")
    installed = run(find_uv_bin(), "pip", "freeze", "--python", programs / "python")
    assert not [line for line in installed.splitlines() if line.startswith(("docker=", "fastapi=", "mcp-boxd ", "uv="))]


def test_an_install_from_a_git_url_runs_real_servers(start_daemon, public, clone):
    programs = install(public / "from-git", f"git+{clone.as_uri()}")
    daemon = start_daemon(program=[programs / "boxd"])
    shutil.copytree(REPOSITORY / "examples", daemon.root / "examples")
    assert use_the_four_servers(daemon, programs / "python", "boxd.client").startswith("2.")


def test_a_daemon_that_is_not_root_keeps_neighbours_apart(daemon):
    first, second = daemon.probe(), daemon.probe()
    assert first.value("os.uname().nodename") == second.value("os.uname().nodename")
    path = first.value("os.path.abspath('probe.py')")
    assert [peer.attempt("open(path)", path=path) for peer in (first, second)] == ["ok", "EACCES"]


def test_a_daemon_that_is_not_root_carries_a_callback(daemon):
    port = free_port()
    peer = daemon.probe(ports=[port])
    peer.run(LISTEN)
    peer.run("listen('127.0.0.1', port, 'server')", port=port)
    assert knock(port) == "server got code"


def test_a_daemon_that_is_not_root_gives_live_mounts_and_a_kept_home(daemon):
    project = give(daemon.project({"requirements.txt": "six"}))
    name = daemon.add_probe(project, host_path_mode="rw", persist=True)
    peer = daemon.open(name)
    peer.value("sh('touch made; mkdir ~/locked; touch ~/locked/file; chmod 0 ~/locked')")
    assert (project / "made").stat().st_uid == USER
    # It has the daemon's own uid, and so only the mount's being read-only protects the environment.
    assert peer.attempt("open(__import__('six').__file__, 'a')") == "EROFS"
    assert daemon.open(name).value("os.listdir(os.environ['HOME'])") == ["locked"]
    daemon.request("DELETE", f"/v1/servers/{name}")
    assert name in daemon.request("POST", "/v1/daemon/gc")["homes_of"]
    assert not list(daemon.home.glob("state/homes/set-aside-*"))


def test_a_daemon_that_is_not_root_shares_moves_and_deletes_kept_homes(daemon):
    name = daemon.add_probe()
    first, neighbour = daemon.open(name), daemon.probe()
    first.value("sh('mkdir -m 700 ~/closed; echo kept > ~/closed/file; chmod 600 ~/closed/file')")
    read, file = "open(file).read()", first.value("os.path.expanduser('~/closed/file')")
    assert first.value("os.uname().nodename") == neighbour.value("os.uname().nodename")
    assert [peer.attempt(read, file=file) for peer in (first, neighbour)] == ["ok", "EACCES"]

    for mounts in ([str(give(daemon.project()))], None):  # Each gives the process another uid.
        daemon.request("PATCH", f"/v1/servers/{name}", {"box": {"mounts": mounts}})
        assert daemon.open(name).value(read, file=file) == "kept\n"
    daemon.request("DELETE", f"/v1/servers/{name}")
    assert name in daemon.request("POST", "/v1/daemon/gc")["homes_of"]
    assert not list(daemon.home.glob("state/homes/set-aside-*"))


def test_a_daemon_that_is_not_root_sees_that_a_warm_process_read_its_home_too_early(daemon):
    script = "import builtins, pathlib\nbuiltins.FILE = pathlib.Path.home() / 'data/count'\n"
    script += "FILE.parent.mkdir(exist_ok=True)\nbuiltins.READ = FILE.exists() and FILE.read_text()\nimport probe"
    project = daemon.project({"main.py": script})
    name = daemon.add({"command": "python3", "args": ["main.py"], "warm": 1, "box": {"host_path": str(project)}})

    def open_warm():
        eventually(lambda: daemon.request("GET", f"/v1/servers/{name}")["status"]["warm"])
        return daemon.open(name)

    first = open_warm()
    eventually(lambda: open_warm() and daemon.metrics()[f"boxd_warm_starts_total {name}"] >= 2)
    first.value("FILE.write_text('written')")
    assert open_warm().value("READ") == "written"
    daemon.request("DELETE", f"/v1/servers/{name}")


@pytest.mark.skipif(os.geteuid() != 0, reason="giving files to another user takes root")
def test_a_daemon_that_is_not_root_acts_as_another_owner_and_says_what_it_cannot_read(daemon):
    theirs = give(daemon.project(), USER + 1)
    daemon.probe(mounts=[f"{theirs}:rw"]).run("open(path, 'w').close()", path=f"{theirs}/made")
    assert (theirs / "made").stat().st_uid == USER + 1
    (theirs / "made").chmod(0o600)
    with pytest.raises(RefusedError) as error:
        daemon.probe(theirs)
    assert f"setfacl -R -m u:{USER}:rX" in error.value.hint


@pytest.mark.skipif(os.geteuid() != 0, reason="giving files to another user takes root")
def test_a_daemon_that_is_not_root_makes_the_workspace_of_a_langbot_that_is_another_user(daemon):
    with contextlib.closing(langbot.Box(daemon)) as box:
        (host_root := daemon.root / box.name).mkdir()
        give(host_root, USER + 1)
        assert box.run("touch made; id -u")["stdout"] == str(USER + 1)
    assert (box.workspace / "made").exists()
    assert {path.stat().st_uid for path in host_root.rglob("*")} == {USER + 1}


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users takes root")
def test_another_user_can_open_the_socket_only_as_a_member_of_its_group(start_daemon, public, from_wheel):
    group, folder = grp.getgrgid(65534), Path(tempfile.mkdtemp(dir=public))
    folder.chmod(0o755)
    daemon = start_daemon({"socket_group": group.gr_name}, folder=folder, program=[from_wheel / "boxd"])
    assert daemon.cli("ls", "--json", user=USER, group=USER, extra_groups=[group.gr_gid]).stdout == "[]\n"
    assert "Permission denied" in daemon.cli("ls", user=USER, group=USER, extra_groups=[], check=False).stderr
