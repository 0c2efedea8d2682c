"""The shipped units, installed by `boxd service install` and run by a real systemd."""

import contextlib
import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import GROUP, OwnEngine
from tests.support.harness import PROBE, as_root, eventually, missing, write
from tests.support.images import PYTHON_IMAGE
from tests.support.machine import Machine, lay_out

pytestmark = [as_root, pytest.mark.timeout(900), pytest.mark.integration]

SERVER = PROBE.with_name("fetching.py").read_text()
ENTRY = "api.example.test:8000=127.0.0.1"
CONFIG = "/etc/boxd/boxd.toml"
DROP_IN = """[Service]
LoadCredential=key:/etc/boxd/key
LoadCredentialEncrypted=sealed:/etc/boxd/sealed
WatchdogSec=15
"""
PRINT_A_FREE_PORT = "import socket; print(socket.create_server(('127.0.0.1', 0)).getsockname()[1])"


@pytest.fixture(scope="module")
def machine(engine_and_images, tmp_path_factory):
    if not shutil.which("systemd-nspawn"):
        missing("systemd-nspawn is not installed")
    lay_out(root := tmp_path_factory.mktemp("machine") / "root")
    write(root, {"srv/mock/index.html": "from the mock"})
    (root / "var/lib/boxd").mkdir()
    shared = {root / path: f"/{path}" for path in ("var/lib/boxd", "srv", "home")}
    with contextlib.closing(OwnEngine(PYTHON_IMAGE, shared)) as engine:
        machine = Machine(root, f"--bind={engine.socket}:/run/docker.sock")
        try:
            machine.run(f"groupadd --gid {GROUP} docker; useradd --create-home ada; useradd --create-home bob")
            yield machine
        finally:
            machine.halt()
    shutil.rmtree(root)


def start_mocks(machine):
    for port in (8000, 8001):
        machine.run(
            f"systemctl is-active mock{port} || systemd-run -u mock{port} python3 -m http.server -d /srv/mock {port}"
        )
        fetch = f"python3 -c 'import urllib.request as u; print(u.urlopen(\"http://127.0.0.1:{port}\").read())'"
        eventually(lambda fetch=fetch: "from the mock" in machine.run(fetch, check=False))


def call(machine, tool, user="root", **arguments):
    return machine.run(f"boxd call web {tool} {shlex.quote(json.dumps(arguments))}", user=user)


def show(machine, name, *options, **how):
    return machine.run(f"systemctl {' '.join(options)} show --value -p {name} boxd", **how).strip()


def reaches_the_mock_alone(machine, user="root"):
    start_mocks(machine)
    assert call(machine, "get", user, url="http://api.example.test:8000").strip() == "from the mock"
    for where in ("api.example.test:8001", "other.example.test:8000", "127.0.0.1:8000"):
        said = call(machine, "get", user, url=f"http://{where}")
        assert "failed: " in said
        assert "note: Refused" in said


@pytest.fixture(scope="module", params=["docker", "bubblewrap"])
def service(machine, request):
    """The system's service, with one server that has a host list, a credential and a mount."""
    backend = request.param
    image = f'image = "{PYTHON_IMAGE}"\n' * (backend == "docker")
    files = {
        CONFIG[1:]: f"# Mine.\n{image}",
        "etc/boxd/key": "a credential\n",
        "etc/systemd/system/boxd.service.d/mine.conf": DROP_IN,
        "srv/my mcp:100%/server.py": SERVER,
    }
    write(machine.root, files)
    machine.run("systemd-creds encrypt --with-key=host - /etc/boxd/sealed", input="an encrypted one\n")
    assert f"with the {backend} backend" in machine.run(f"boxd service install --backend {backend}")
    machine.run(
        """
        install -d -o boxd '/srv/my mcp:100%/data'; cd '/srv/my mcp:100%'; boxd allow .
        boxd add web --mount data:rw --env 'KEY=${secret:key}' --env 'SEALED=${secret:sealed}' --network """
        + f"{ENTRY} -- python3 server.py"
    )
    yield backend
    machine.run(f"boxd rm web; systemctl disable --now boxd; rm {CONFIG}")


def test_the_service_is_not_root_and_its_server_reaches_its_host_and_nothing_else(machine, service):
    status = machine.run(f"cat /proc/{show(machine, 'MainPID')}/status")
    for line in (
        f"Uid:\t{machine.run('id -u boxd').strip()}\t",
        "CapBnd:\t0000000000000000",
        "NoNewPrivs:\t1",
        "Seccomp:\t2",
    ):
        assert line in status
    assert (show(machine, "ActiveState"), show(machine, "StatusText")) == ("active", f"Using {service}")
    assert machine.run(f"cat {CONFIG}").startswith("# Mine.")
    reaches_the_mock_alone(machine)
    assert call(machine, "variable", name="KEY").strip() == "a credential"[::-1]
    assert call(machine, "variable", name="SEALED").strip() == "an encrypted one"[::-1]


def test_the_service_carries_a_callback_from_any_users_browser(machine, service):
    port = machine.run(shlex.join(["python3", "-c", PRINT_A_FREE_PORT])).strip()
    login = shlex.join(["boxd", "shell", "web", "--port", port, "--", "python3", "-m", "http.server", port])
    machine.run(f"systemd-run -u login-{service} {login}")
    fetch = f"python3 -c 'import urllib.request as u; print(u.urlopen(\"http://127.0.0.1:{port}\").read())'"
    try:
        eventually(lambda: "Directory listing" in machine.run(fetch, user="ada", check=False))
    finally:
        machine.run(f"systemctl stop login-{service}")


def test_only_the_members_of_its_group_use_the_service(machine, service):
    machine.run("usermod -aG boxd bob")
    assert "web" in machine.run("boxd ls", user="bob")
    assert "Permission denied" in machine.run("BOXD_URL=unix:///run/boxd/boxd.sock boxd ls", user="ada", check=False)
    assert "Permission denied" in machine.run("ls /var/lib/boxd", user="bob", check=False)


def test_systemd_finds_no_fault_in_the_unit_and_would_find_one(machine, service):
    assert machine.run("systemd-analyze verify --recursive-errors=no boxd.service") == ""
    machine.run("systemd-analyze security --threshold=40 boxd.service")
    misspelt = "sed s/ProtectHome/ProtektHome/ /etc/systemd/system/boxd.service >/tmp/bad.service"
    assert "ProtektHome" in machine.run(f"{misspelt}; ! systemd-analyze verify --recursive-errors=no /tmp/bad.service")


def test_the_units_file_access_follows_the_mount_roots(machine, service):
    def can_write(folder):
        line = f"nsenter --mount --target {show(machine, 'MainPID')} touch {folder}/probe && echo yes"
        return "yes" in machine.run(line, check=False)

    by_hand, hidden, pid = f"/srv/{service}", f"/home/{service}/data", show(machine, "MainPID")
    machine.run(f"install -d -o boxd {by_hand} {hidden}")
    assert (can_write(by_hand), can_write(hidden)) == (False, False)
    machine.run(f"""sed -i 's|^allowed_mount_roots = \\[|&"{by_hand}", |' {CONFIG}; systemctl reload boxd""")
    assert (can_write(by_hand), show(machine, "MainPID")) == (True, pid)
    machine.run(f"boxd allow {hidden}; boxd edit web --mount {hidden}:rw")
    call(machine, "write", path=f"{hidden}/file")
    assert machine.run(f"cat {hidden}/file") == "written"

    machine.run(f"""sed -i 's|"{by_hand}", ||' {CONFIG}; systemctl reload boxd; systemctl restart boxd""")
    assert (can_write(by_hand), can_write(hidden)) == (False, True)


@pytest.mark.parametrize("under", ["/srv", "/home"])
def test_a_reload_gives_the_unit_a_root_that_was_replaced(machine, service, under):
    root = f"{under}/deployed-{service}"
    machine.run(f"install -d -o boxd {root}; boxd allow {root}; mv {root} {root}.old; install -d -o boxd {root}")
    machine.run(f"boxd reload; boxd edit web --mount {root}:rw")
    call(machine, "write", path=f"{root}/file")
    assert machine.run(f"cat {root}/file") == "written"


def test_while_the_service_is_stopped_its_admins_get_no_personal_daemon(machine, service):
    machine.run("usermod -aG boxd bob; systemctl stop boxd")
    said = [machine.run("boxd ls", user=user, check=False) for user in ("root", "bob")]
    machine.run("systemctl start boxd")
    assert ["systemctl start boxd" in each for each in said] == [True, True]


def test_a_reload_with_a_bad_config_fails_and_keeps_the_old(machine, service):
    pid = show(machine, "MainPID")
    machine.run(f"cp {CONFIG} /tmp/good; echo 'netwrok = 1' >>{CONFIG}; ! systemctl reload boxd")
    assert "netwrok" in machine.run("journalctl -u boxd -n 20")
    assert call(machine, "slow", seconds=0).strip() == "finished"
    assert show(machine, "MainPID") == pid
    machine.run(f"cp /tmp/good {CONFIG}; systemctl reload boxd")


def test_a_restart_lets_a_running_call_finish(machine, service):
    def calls():
        return machine.run("boxd logs web").count("working")

    before = calls()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(call, machine, "slow", seconds=8)
        eventually(lambda: calls() > before, 120)
        machine.run("systemctl restart boxd")
        assert running.result().strip() == "finished"


def test_the_watchdog_spares_a_daemon_that_works_and_replaces_one_that_hangs(machine, service):
    pid, first = show(machine, "MainPID"), show(machine, "WatchdogTimestampMonotonic")
    eventually(lambda: show(machine, "WatchdogTimestampMonotonic") != first)
    assert show(machine, "MainPID") == pid
    machine.run(f"kill -STOP {pid}")
    eventually(lambda: show(machine, "MainPID") not in (pid, "0") and show(machine, "ActiveState") == "active", 120)
    assert call(machine, "slow", seconds=0).strip() == "finished"


def test_after_a_power_cut_the_next_connection_works(machine, service):
    machine.halt(power_cut=True)
    machine.boot()
    assert call(machine, "variable", name="KEY").strip() == "a credential"[::-1]


def test_a_users_own_service_takes_over_from_the_personal_daemon(machine):
    machine.run("loginctl enable-linger ada; systemctl start user@$(id -u ada)")
    machine.run("mkdir mcp; cat >mcp/server.py", user="ada", input=SERVER)
    machine.run(f"boxd allow mcp; boxd add web --network {ENTRY} -- python3 mcp/server.py", user="ada")
    index = 'https://me:"a$b"\\@index.example.test'
    installed = machine.run(f"PIP_INDEX_URL={shlex.quote(index)} boxd service install --user", user="ada")
    assert "with the bubblewrap backend" in installed
    variables = machine.run(f"cat /proc/{show(machine, 'MainPID', '--user', user='ada')}/environ").split("\0")
    assert f"PIP_INDEX_URL={index}" in variables
    assert machine.run("stat -c %a .config/boxd/environment", user="ada").strip() == "600"
    assert machine.run("systemd-analyze --user verify --recursive-errors=no boxd.service", user="ada") == ""
    reaches_the_mock_alone(machine, "ada")

    machine.run("systemctl --user reload boxd; systemctl --user stop boxd", user="ada")
    assert "web" in machine.run("env -u XDG_RUNTIME_DIR boxd ls", user="ada")
    assert show(machine, "ActiveState", "--user", user="ada") == "active"
    assert "installed by root" in machine.run("boxd service install", user="ada", check=False)
