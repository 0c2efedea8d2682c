"""What a process finds around it, seen from inside."""

import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import images
from tests.support.harness import RefusedError, as_root, docker_only, engine, eventually

SECRET = 'it\'s "$HOME" `id`\nsecond line $(id) 検索'


def test_a_process_has_no_privileges(daemon):
    peer = daemon.probe()
    status = dict(line.split(":\t", 1) for line in peer.value("open('/proc/self/status').read()").splitlines())
    assert peer.value("[os.getuid() != 0, os.getgid() != 0, os.umask(0o77)]") == [True, True, 0o77]
    assert {int(status[key], 16) for key in ("CapPrm", "CapEff", "CapBnd", "CapAmb")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


def test_the_root_is_read_only(daemon):
    peer = daemon.probe()
    for path in ("/file", "/usr/file", "/etc/file", "/dev/file"):
        assert peer.attempt("open(path, 'w')", path=path) in ("EROFS", "EACCES"), path
    assert peer.attempt("open('/tmp/file', 'w')") == "ok"


@docker_only
def test_a_spec_can_ask_for_a_writable_root(daemon):
    write = "open('/var/tmp/file', 'w')"
    assert daemon.probe().attempt(write) == "EROFS"
    assert daemon.probe(read_only_rootfs=False).attempt(write) == "ok"


def test_scratch_space_is_bounded(daemon):
    image = images.derive("boxd-test-volume", "VOLUME /data") if daemon.backend == "docker" else None
    for folder in ("/tmp", "/dev/shm", *["/data"] * bool(image)):
        peer = daemon.probe(memory_mb=128, image=image, session="private")
        fill = "os.posix_fallocate(os.open(path, os.O_CREAT | os.O_RDWR), 0, size << 20)"
        assert peer.attempt(fill, path=f"{folder}/small", size=1) == "ok"
        assert peer.attempt(fill, path=f"{folder}/large", size=65) == "ENOSPC"


def test_the_usual_things_that_programs_do_work(daemon):
    result = daemon.probe().run("""
        import getpass, grp, pathlib, pwd, tempfile
        cache = pathlib.Path.home() / ".cache/app"
        cache.mkdir(parents=True)
        for path in (cache / "run", pathlib.Path("/tmp/run-me"), pathlib.Path(tempfile.mkdtemp()) / "run"):
            path.write_text("#!/bin/sh\\necho ran")
            path.chmod(0o700)
            assert sh(str(path)) == "ran\\n"
        user = pwd.getpwuid(os.getuid())
        result = [user.pw_name == getpass.getuser(), user.pw_dir == os.environ["HOME"], bool(grp.getgrgid(os.getgid()))]
    """)
    assert result == [True, True, True]


def test_none_of_the_daemons_environment_gets_in_but_its_time_zone(start_daemon):
    daemon = start_daemon(env={"DAEMON_ONLY": "1", "TZ": "Asia/Tokyo", "HTTPS_PROXY": "http://127.0.0.1:9"})
    peer = daemon.probe()
    expected = {"HOME", "TMPDIR", "USER", "LOGNAME", "PATH", "LANG", "TZ", "PYTHONUNBUFFERED"}
    # These tell installers not to wait for a network that the sandbox lacks.
    expected |= {"npm_config_fetch_retries", "pnpm_config_fetch_retries", "YARN_HTTP_RETRY", "PIP_RETRIES"}
    expected |= {"UV_HTTP_RETRIES", "UV_OFFLINE", "HF_HUB_OFFLINE"}
    assert set(peer.value("list(os.environ)")) - {"HOSTNAME", "PWD", "OLDPWD"} == expected
    assert peer.value("sh('date +%z')") == "+0900\n"


def test_values_and_arguments_arrive_intact(daemon):
    args = ["mcp<2", "$(touch /tmp/ran)", "a b", "", "*", "$${literal}"]
    peer = daemon.probe(env={"KEY": SECRET, "PORT": 8080, "path": "mine"}, args=args)
    assert peer.value("[os.environ[name] for name in ('KEY', 'PORT', 'path')]") == [SECRET, "8080", "mine"]
    assert peer.value("sys.argv[1:]") == [*args[:-1], "${literal}"]
    assert not peer.value("os.path.exists('/tmp/ran')")


def test_env_values_show_nowhere_on_the_host(daemon):
    value = "hunter2-${b81f0c}"
    name = daemon.add_probe(env={"KEY": value.replace("$", "$$")})
    peer = daemon.open(name)
    assert peer.value("os.environ['KEY']") == value
    containers, execs = [], []
    if daemon.backend == "docker":
        with contextlib.closing(engine()) as client:
            containers = [client.api.inspect_container(each["Id"]) for each in daemon.sandboxes()]
            execs = [client.api.exec_inspect(found) for each in containers for found in each["ExecIDs"] or ()]
        assert "probe.py" in json.dumps(execs)
    command_lines = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    assert "probe.py" in json.dumps(command_lines)
    with pytest.raises(RefusedError) as crash:
        peer.run("print('banner', os.environ['KEY'], flush=True); sys.exit('the key is ' + os.environ['KEY'])")
    assert "the key is ***" in crash.value.log
    assert "banner ***" in daemon.log(name)
    replies = [daemon.request("GET", path) for path in ("/v1/servers", f"/v1/servers/{name}", "/v1/sessions")]
    seen = [containers, execs, command_lines, replies, vars(crash.value), daemon.log(name), daemon.output.read_text()]
    assert value not in json.dumps(seen)


CONNECT = "__import__('socket').create_connection((host, port), 3).close()"


def test_a_listener_is_reached_with_the_network_on_and_not_with_it_off(daemon, host_address):
    with socket.create_server((host_address, 0)) as listener:
        where = {"host": host_address, "port": listener.getsockname()[1]}
        # A sandbox has a loopback of its own, where nothing listens.
        refused = "ECONNREFUSED" if host_address == "127.0.0.1" else "ENETUNREACH"
        assert daemon.probe(network="off").attempt(CONNECT, **where) == refused
        assert daemon.probe().attempt(CONNECT, **where) == refused
        assert daemon.probe(network="on").attempt(CONNECT, **where) == "ok"


@docker_only
def test_sessions_with_the_network_on_cannot_reach_each_other(daemon):
    listening = daemon.probe(network="on", session_group="a")
    host, port = listening.run("""
        import socket
        listener = socket.create_server((socket.gethostbyname(socket.gethostname()), 0))
        result = listener.getsockname()
    """)
    assert not host.startswith("127.")
    socket.create_connection((host, port), 10).close()
    assert daemon.probe(network="on", session_group="a").attempt(CONNECT, host=host, port=port) == "ok"
    assert daemon.probe(network="on", session_group="b").attempt(CONNECT, host=host, port=port) == "TimeoutError"


def test_nodes_fetch_works_under_the_default_limits(daemon):
    peer = daemon.probe()
    script = """
        const server = require("http").createServer((_, reply) => reply.end("fetched")).listen(0, "127.0.0.1", () =>
            fetch(`http://127.0.0.1:${server.address().port}`).then(r => r.text()).then(t => {
                console.log(t);
                process.exit();
            }));
    """
    assert peer.value("subprocess.check_output(['node', '-e', script], text=True)", script=script) == "fetched\n"


def test_the_memory_limit_bites_and_the_error_names_it(daemon):
    allocate = "block = bytearray(b'x') * (200 << 20); __import__('time').sleep(1); result = len(block)"
    assert daemon.probe(memory_mb=512).run(allocate) == 200 << 20
    neighbour = daemon.probe(memory_mb=100)
    with pytest.raises(RefusedError) as error:
        daemon.probe(memory_mb=100).run(allocate)
    assert (error.value.code, error.value.phase) == ("out_of_memory", "run")
    assert "memory_mb" in error.value.message
    assert neighbour.value("1 + 1") == 2


def test_a_kill_that_is_not_for_memory_is_not_blamed_on_it(daemon):
    with pytest.raises(RefusedError) as error:
        daemon.probe().run("os.kill(os.getpid(), 9)")
    assert (error.value.code, error.value.message) == ("process_exited", "The server exited with status 137.")


def test_the_pids_limit_bites_and_the_error_names_it(daemon):
    spawn = """
        try:
            result = len([subprocess.Popen(["sleep", "600"]) for _ in range(60)])
            __import__("time").sleep(1)
        except OSError as error:
            sys.exit(str(error))
    """
    assert daemon.probe(pids_limit=128).run(spawn) == 60
    neighbour = daemon.probe(pids_limit=32)
    with pytest.raises(RefusedError) as error:
        daemon.probe(pids_limit=32).run(spawn)
    assert "pids_limit (32)" in error.value.message
    assert "sleep" not in neighbour.value("sh('cat /proc/[0-9]*/comm')")


@docker_only
def test_a_limit_that_a_server_outlives_is_in_its_log_once_its_client_has_left(daemon):
    within = daemon.add_probe(pids_limit=34)
    daemon.open(within).close()
    eventually(lambda: "The client has left." in daemon.log(within))
    assert "pids_limit" not in daemon.log(within)

    greedy = daemon.add_probe(pids_limit=34)
    peer = daemon.open(greedy)
    peer.run("""
        children = []
        while attempt(lambda: children.append(subprocess.Popen(["sleep", "600"]))) == "ok":
            pass
        for child in children:
            child.kill()
            child.wait()
    """)
    peer.close()
    eventually(lambda: "The client has left." in daemon.log(greedy))
    assert f"`boxd edit {greedy} --pids-limit 68`" in daemon.cli("logs", greedy).stdout


@docker_only
def test_a_start_beside_a_server_that_is_full_of_pids_works(daemon):
    greedy = daemon.probe(pids_limit=33)
    greedy.run("while attempt(lambda: subprocess.Popen(['sleep', '600'])) == 'ok': pass")
    neighbour = daemon.probe(pids_limit=33)
    assert neighbour.value("sh('uname -n')").strip() == greedy.value("os.uname().nodename")


def test_the_cpu_limit_holds_a_busy_process_back(daemon):
    spin = """
        import time
        began = time.monotonic()
        used = time.process_time()
        while time.monotonic() - began < 4:
            pass
        result = (time.process_time() - used) / (time.monotonic() - began)
    """
    limited = daemon.probe(cpus=0.1)
    control = daemon.probe(cpus=1)
    # A busy machine holds a loop back just as a limit does. So the two loops run together, and a small share of a
    # core counts only when the control gets clearly more.
    for _ in range(10):
        with ThreadPoolExecutor() as pool:
            limited_share, control_share = pool.map(lambda peer: peer.run(spin), [limited, control])
        assert limited_share < 0.25  # A watchdog lets it overshoot between two measurements.
        if control_share > max(0.25, 2 * limited_share):
            return
    pytest.skip(f"the machine is too busy to tell: with cpus = 1 the loop got only {control_share:.0%} of a core")


@as_root
def test_a_root_process_has_devices_of_its_own_and_not_the_hosts(daemon):
    peer = daemon.probe(mounts=[str(daemon.project())])
    assert peer.value("[os.getuid(), open('/dev/null', 'w').write('x'), open('/dev/zero').read(1)]") == [0, 1, "\0"]
    for name in ("null", "zero", "full", "random", "urandom", "tty"):
        hosts = os.stat(f"/dev/{name}")
        device, *identity = peer.value(
            "[(found := os.stat(path)).st_rdev, found.st_dev, found.st_ino]", path=f"/dev/{name}"
        )
        assert device == hosts.st_rdev
        assert identity != [hosts.st_dev, hosts.st_ino]


def test_the_filter_refuses_namespaces_and_rare_sockets(daemon):
    peer = daemon.probe()
    assert peer.value("subprocess.call(['unshare', '--version'], stdout=subprocess.DEVNULL)") == 0
    assert peer.value("subprocess.call(['unshare', '--user', 'true'])") == 1
    peer.run("import socket")
    for family in (socket.AF_UNIX, socket.AF_INET):
        assert peer.attempt("socket.socket(family).close()", family=family) == "ok"
    for family in (socket.AF_VSOCK, socket.AF_ALG):
        assert peer.attempt("socket.socket(family, socket.SOCK_SEQPACKET)", family=family) in ("EPERM", "EAFNOSUPPORT")
