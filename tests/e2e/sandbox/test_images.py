"""Getting images: the default one, and pulls from a registry that the test runs."""

import contextlib
import json
import os

import pytest

from tests.support import images
from tests.support.harness import PROBE, RefusedError, as_root, docker_only, engine
from tests.support.registry import running_registry

pytestmark = docker_only


@pytest.fixture
def registry():
    """Serves one image, `tiny`, which holds a single file."""
    with running_registry() as server:
        server.publish()
        yield server
    remove(server.name)


def remove(tag):
    with contextlib.closing(engine()) as client:
        if images.exists(tag):
            client.images.remove(tag)


def test_the_default_image_has_python_uv_node_and_git(daemon):
    peer = daemon.probe()
    for program in ("python", "uv", "uvx", "node", "npm", "npx", "git"):
        assert peer.value("subprocess.call([program, '--version'], stdout=subprocess.DEVNULL)", program=program) == 0


def test_a_pull_shows_progress_and_a_command_in_an_image_without_a_shell_is_explained(daemon, registry):
    name = daemon.add({"command": "server", "box": {"image": registry.name}})
    tested = daemon.cli("test", name, check=False)
    assert tested.returncode == 1
    assert "Pull complete" in tested.stderr
    assert "has `sh`" in tested.stderr


def test_an_image_that_does_not_exist_is_explained(daemon, registry):
    with pytest.raises(RefusedError) as error:
        daemon.prepare(daemon.add({"command": "server", "box": {"image": f"{registry.address}/missing:1"}}))
    assert (error.value.code, error.value.phase) == ("image_unavailable", "image")
    assert "missing:1" in error.value.message


def test_getting_the_image_has_its_own_deadline(start_daemon, registry):
    daemon = start_daemon({"limits": {"image_timeout_sec": 3}})
    registry.flowing.clear()
    spec = {"command": "server", "box": {"image": registry.name, "startup_timeout_sec": 0.1}}
    with pytest.raises(RefusedError) as error:
        daemon.prepare(daemon.add(spec))
    assert error.value.phase == "image"
    assert "image_timeout_sec" in error.value.message
    daemon.stop()  # A pull that hangs does not hold up the daemon's exit.


def test_image_build_takes_a_base_and_a_failure_names_the_way_out(start_daemon, registry):
    daemon = start_daemon({"base_image": f"{registry.address}/missing"})
    name = daemon.add_probe()
    with pytest.raises(RefusedError) as error:
        daemon.prepare(name)
    assert error.value.code == "image_unavailable"
    assert "debian-base" in error.value.hint
    built = daemon.cli("image", "build", "--base", images.BASE_IMAGE).stderr
    assert "Step 3/4" in built
    assert daemon.open(name).value("1 + 1") == 2
    daemon.stop()
    remove(built.split()[-1])


def test_without_a_command_the_images_entry_point_is_the_server(start_daemon):
    entry_point = json.dumps(["python3", "-c", PROBE.read_text()])
    image = images.derive("boxd-test-entry", f'WORKDIR /srv\nENV OWN=1\nENTRYPOINT {entry_point}\nCMD ["usual"]')
    daemon = start_daemon()
    seen = "[sys.argv[1:], os.getcwd(), os.environ['OWN']]"
    assert daemon.open(daemon.add({"box": {"image": image}})).value(seen) == [["usual"], "/srv", "1"]
    assert daemon.open(daemon.add({"args": ["given"], "box": {"image": image}})).value(seen)[0] == ["given"]


def test_the_operators_image_replaces_the_default(start_daemon):
    daemon = start_daemon({"image": images.PYTHON_IMAGE})
    assert daemon.probe().value("sh('command -v node || echo none')") == "none\n"
    assert daemon.request("GET", "/readyz") == {"status": "ok", "backend": "docker"}


def test_docker_run_becomes_a_hardened_session_even_of_an_image_with_no_shell(daemon, tmp_path):
    entry_point = json.dumps(["/usr/bin/python3", "-c", PROBE.read_text()])
    bare = "RUN cd /usr/bin && rm sh dash bash stat mkdir cat chmod sleep kill env; rm -f /usr/bin/rm"
    image = images.derive("boxd-test-no-shell", f"{bare}\nENTRYPOINT {entry_point}")
    docs, out = daemon.project(), daemon.project()
    words = ["run", "-i", "--rm", "-e", "KEY", "-e", "A=1", "-v", f"{docs}:/docs:ro", "-v", f"{out}:/out", image, "arg"]
    peer = daemon.open(daemon.add({"command": "docker", "args": words, "env": {"KEY": "value"}}))
    assert peer.value("[sys.argv[1:], os.environ['KEY'], os.environ['A']]") == [["arg"], "value", "1"]
    assert peer.attempt("os.stat('/bin/sh')") == "ENOENT"
    written = [peer.attempt("open(folder + '/new', 'w')", folder=folder) for folder in ("/out", "/docs", "/usr")]
    assert written == ["ok", "EROFS", "EROFS"]
    assert (out / "new").exists()
    status = peer.value("open('/proc/self/status').read()")
    assert all(line in status for line in ("CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"))
    assert peer.value("len(__import__('socket').if_nameindex())") == 1

    with pytest.raises(RefusedError) as error:
        daemon.add({"command": "docker", "args": ["run", "-i", "-v", f"{tmp_path}:/data", image]})
    assert error.value.code == "mount_not_allowed"

    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "run",
        "params": {"code": "result = os.listdir('/in')", "variables": {}},
    }
    done = daemon.cli("run", "--", "docker", "run", "-iv", ".:/in", image, cwd=docs, input=json.dumps(call))
    assert json.loads(done.stdout)["result"] == ["probe.py"]


@as_root
def test_docker_run_with_a_user_never_runs_as_root_instead(daemon):
    data = daemon.project()
    spec = {"command": "docker", "args": ["run", "-i", "-u", "1000:1000", "-v", f"{data}:/data:ro", "image"]}
    with pytest.raises(RefusedError, match="chown -R 1000:1000"):
        daemon.add(spec)
    os.chown(data, 1000, 1000)
    assert daemon.add(spec)


def test_auto_takes_docker_where_it_answers_and_remembers_that(start_daemon):
    daemon = start_daemon({"backend": "auto"})
    assert daemon.probe().value("os.path.exists('/.dockerenv')")
    assert (daemon.home / "state/used-docker").exists()
