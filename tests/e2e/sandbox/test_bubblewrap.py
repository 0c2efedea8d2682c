"""What is particular to a sandbox that is made of the host's own programs."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from uv import find_uv_bin

from tests.support.harness import REPOSITORY, RefusedError, as_root, bubblewrap_only, eventually, write

pytestmark = bubblewrap_only

CALL = """
    import ctypes, errno
    libc = ctypes.CDLL(None, use_errno=True)
    def call(name, *args):
        return "ok" if getattr(libc, name)(*args) >= 0 else errno.errorcode[ctypes.get_errno()]
"""


def test_nothing_of_the_users_home_is_there_unless_it_is_mounted(start_daemon, tmp_path):
    user = write(tmp_path / "user", {"notes/private.txt": "mine", ".ssh/id_test": "key"})
    daemon = start_daemon({"allowed_mount_roots": [str(tmp_path.parent)]}, env={"HOME": str(user)})
    read, path = "open(path).read()", str(user / "notes/private.txt")
    peer = daemon.probe()
    for hidden in (path, user, daemon.home, daemon.socket, "/etc/shadow", "/var", "/run", "/sys"):
        assert peer.attempt("os.stat(path)", path=str(hidden)) == "ENOENT", hidden
    allowed = daemon.probe(mounts=[str(user / "notes")])
    assert allowed.value(read, path=path) == "mine"
    assert allowed.value("os.listdir(path)", path=str(user)) == ["notes"]


def test_of_the_real_home_only_the_way_to_the_runtimes_is_there(daemon):
    peer, home = daemon.probe(), Path.home()
    runtimes = peer.value("[sys.base_prefix, sh('node -p process.execPath')]")
    ways = {Path(path).relative_to(home).parts[0] for path in runtimes if Path(path).is_relative_to(home)}
    assert set(peer.value("os.listdir(path) if os.path.exists(path) else []", path=str(home))) == ways


def test_the_python_in_use_is_there_read_only(daemon):
    # With a live mount a process is the user's own, who may well own this Python.
    peer = daemon.probe(daemon.project({"requirements.txt": "six"}), mounts=[f"{daemon.project()}:rw"])
    assert peer.value("sys.prefix != sys.base_prefix")  # The installer chose it too.
    assert peer.value("[sys.version, sys.base_prefix]") == [sys.version, os.path.realpath(sys.base_prefix)]
    assert peer.value("bool(os.statvfs(os.__file__).f_flag & os.ST_RDONLY)")
    assert peer.value("[bool(__import__(name)) for name in ('ssl', 'sqlite3', 'zlib')]") == [True] * 3


def test_a_python_that_uv_manages_is_used_and_the_rest_of_uvs_directory_is_hidden(start_daemon, tmp_path):
    # uv fetches its builds from the web, so the system's Python stands in one's place.
    system = Path("/usr/bin/python3").resolve()
    version = subprocess.check_output([system, "-V"], text=True).split()[1]
    share = write(tmp_path / ".local/share/uv", {"credentials/credentials.toml": "", "tools/other/file": ""})
    prefix = share / f"python/cpython-{version}-linux-{os.uname().machine}-gnu"
    shutil.copytree(f"/usr/lib/{system.name}", prefix / "lib" / system.name, ignore_dangling_symlinks=True)
    (prefix / "bin").mkdir()
    (prefix / "bin/python3").symlink_to(Path(shutil.copy(system, prefix / "bin")).name)
    env, venv = os.environ | {"UV_PYTHON_INSTALL_DIR": str(prefix.parent)}, share / "tools/boxd"
    subprocess.run([find_uv_bin(), "venv", "--managed-python", "--no-python-downloads", venv], env=env, check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "--python", venv, REPOSITORY], env=env, check=True)

    daemon = start_daemon(program=[venv / "bin/boxd"])
    peer = daemon.probe(daemon.project({"requirements.txt": "six"}))
    assert peer.value("[sys.base_prefix, __import__('six').__name__]") == [str(prefix), "six"]
    assert peer.value("bool(os.statvfs(os.__file__).f_flag & os.ST_RDONLY)")
    assert peer.value("os.listdir(path)", path=str(share)) == ["python"]


def test_nvms_default_node_is_used_even_with_a_bare_path_and_the_rest_of_nvm_is_hidden(start_daemon, tmp_path):
    nvm = write(tmp_path / ".nvm", {"alias/default": "lts/*", "alias/lts/*": "v20.1.0", "private": ""})
    for version in ("v20.1.0", "v22.0.0"):
        (nvm / f"versions/node/{version}/bin").mkdir(parents=True)
    node = shutil.copy(shutil.which("node"), nvm / "versions/node/v20.1.0/bin")
    (nvm / "versions/node/v22.0.0/bin/node").touch()
    peer = start_daemon(env={"NVM_DIR": str(nvm), "PATH": "/usr/bin:/bin"}).probe()
    assert peer.value("sh('node -p process.execPath')") == f"{node}\n"
    assert peer.value("[os.listdir(path), os.listdir(path + '/versions/node')]", path=str(nvm)) == [
        ["versions"],
        ["v20.1.0"],
    ]


@pytest.mark.parametrize(
    ("action", "refusal"),
    [
        ("call('ptrace', 0, 0, 0, 0)", "EPERM"),
        ("call('process_vm_readv', os.getpid(), 0, 0, 0, 0, 0)", "EPERM"),
        ("call('unshare', 0)", "EPERM"),
        ("call('socket', 38, 5, 0)", "EAFNOSUPPORT"),
        ("call('ioctl', 0, 0x5412, 0)", "EPERM"),
        ("call('ioctl', 0, ctypes.c_ulong(0x1_0000_5412), 0)", "EPERM"),
    ],
    ids=["ptrace", "process_vm_readv", "unshare", "AF_ALG", "TIOCSTI", "TIOCSTI with high bits"],
)
def test_the_seccomp_filter_refuses_what_the_kernel_would_not(daemon, action, refusal):
    code = f"if 1:{CALL}\nimport os\nprint({action})"
    outside = subprocess.check_output([sys.executable, "-c", code], stdin=subprocess.DEVNULL, text=True).strip()
    if outside == refusal:
        pytest.skip("this kernel refuses it anyway")
    peer = daemon.probe()
    peer.run(CALL)
    assert peer.value(action) == refusal


def test_a_servers_loader_variables_do_not_reach_what_sets_the_sandbox_up(daemon):
    name = daemon.add_probe(env={"LD_PRELOAD": "/missing.so"})
    assert daemon.open(name).value("os.environ['LD_PRELOAD']") == "/missing.so"
    assert daemon.log(name).count("cannot be preloaded") == 1  # By the server, and by nothing before it.


def test_the_hosts_abstract_sockets_are_out_of_reach_or_the_daemon_says_that_they_are_not(daemon):
    connect = "__import__('socket').socket(1).connect(address)"
    reported = "abstract" in daemon.request("GET", "/v1/daemon")["backend"]["network"]
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as control:
        listener.bind(address := f"\0boxd-test-{secrets.token_hex()}")
        listener.listen()
        control.connect(address)
        assert daemon.probe().attempt(connect, address=address) == "ECONNREFUSED"
        assert daemon.probe(network="on").attempt(connect, address=address) == ("ok" if reported else "EPERM")


def test_each_process_is_alone(daemon):
    name = daemon.add_probe()
    first, second = daemon.open(name), daemon.open(name)
    first.value("open('/tmp/note', 'w').close()")
    assert [peer.attempt("open('/tmp/note')") for peer in (first, second)] == ["ok", "ENOENT"]
    assert second.value("sorted(filter(str.isdigit, os.listdir('/proc')))") == ["1", "2"]


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"command": "python3", "box": {"image": "python:3.11-slim"}}, "Docker"),
        ({"command": "python3", "box": {"image": "foo"}}, 'If boxd.toml has backend = "bubblewrap"'),
        ({"command": "docker", "args": ["run", "-i", "mcp/time"]}, "Docker"),
        ({"command": "python3", "box": {"read_only_rootfs": False}}, "Docker"),
        ({"command": "no-such-runtime", "args": ["-jar", "x"]}, "no `no-such-runtime`. Install it"),
    ],
    ids=["image", "chosen backend", "docker run", "writable root", "runtime"],
)
def test_what_the_host_cannot_give_is_refused_with_what_to_install(daemon, spec, said):
    with pytest.raises(RefusedError) as error:
        daemon.prepare(daemon.add(spec))
    assert said in f"{error.value.message} {error.value.hint}"
    eventually(lambda: not daemon.sandboxes())


def test_auto_takes_bubblewrap_without_an_engine_but_never_after_it_has_used_docker(start_daemon, tmp_path):
    daemon = start_daemon({"backend": "auto"}, env={"DOCKER_HOST": f"unix://{tmp_path}/none.sock"})
    backend = daemon.request("GET", "/v1/daemon")["backend"]
    assert backend["name"] == "bubblewrap"
    assert "No Docker engine answers" in backend["why_not_docker"]["message"]
    assert daemon.probe().value("1 + 1") == 2
    daemon.stop()
    (daemon.home / "state/used-docker").touch()
    with pytest.raises(RefusedError) as error:
        daemon.start().probe()
    assert error.value.code == "backend_unavailable"
    assert 'backend = "bubblewrap"' in error.value.hint


def test_the_limits_are_enforced_by_what_the_daemon_reports(daemon):
    enforcer = daemon.request("GET", "/v1/daemon")["backend"]["limits"]
    daemon.probe()
    groups = [
        Path(f"/proc/{each.pid}/cgroup").read_text() for each in psutil.Process(daemon.process.pid).children(True)
    ]
    assert any("/boxd-" in text for text in groups) == enforcer.startswith("cgroups")
    assert enforcer in ("cgroups v1", "cgroups v2", "watchdog")


@as_root
def test_where_user_namespaces_are_forbidden_doctor_names_the_setting(home):
    # Root of a user namespace can forbid further ones in it, which leaves the host's setting alone.
    forbid = 'echo 1 >/proc/sys/user/max_user_namespaces && exec unshare --map-user=4343 --map-group=4343 "$@"'
    argv = ["unshare", "--map-root-user", "sh", "-c", forbid, "sh", *home.program, "doctor", "--json"]
    done = subprocess.run(argv, env=home.env, capture_output=True, text=True)
    (problem,) = [each for each in json.loads(done.stdout) if each["verdict"] == "problem"]
    assert "ser namespaces" in problem["detail"]
    assert "sysctl" in problem["fix"]
    assert done.returncode == 1


def test_of_a_general_directory_that_holds_node_only_node_is_there(start_daemon, tmp_path):
    dev = write(tmp_path / "dev", {"bin/deploy.sh": "", "ssl/key.pem": "", "lib/mine": ""})
    node = shutil.copy(shutil.which("node"), dev / "bin")
    peer = start_daemon(env={"PATH": f"{dev}/bin:/usr/bin:/bin"}).probe()
    assert peer.value("sh('node -p process.execPath')") == f"{node}\n"
    assert peer.value("[os.listdir(path), os.listdir(path + '/bin')]", path=str(dev)) == [["bin"], ["node"]]
