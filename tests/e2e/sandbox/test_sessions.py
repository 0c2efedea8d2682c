"""Who shares a container, and what keeps those who do apart."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.harness import HAS_FIFOS, KILL_ALL, RefusedError, docker_only, engine, eventually
from tests.support.images import PYTHON_IMAGE

pytestmark = pytest.mark.stdio

CONTAINER = "os.uname().nodename"


@docker_only
def test_servers_with_equal_policy_share_a_container(daemon):
    assert daemon.probe(env={"A": "1"}).value(CONTAINER) == daemon.probe(env={"B": "2"}).value(CONTAINER)


@pytest.mark.parametrize(
    "difference",
    [
        {"network": "on"},
        {"memory_mb": 999},
        {"cpus": 0.7},
        {"pids_limit": 99},
        {"image": PYTHON_IMAGE},
        {"session_group": "mine"},
    ],
    ids=str,
)
@docker_only
def test_a_different_policy_gives_a_different_container(daemon, difference):
    assert daemon.probe().value(CONTAINER) != daemon.probe(**difference).value(CONTAINER)


@pytest.mark.parametrize(
    "reason",
    [{"session": "private"}, {"host_path_mode": "rw"}, {"read_only_rootfs": False}],
    ids=str,
)
@docker_only
def test_each_process_of_a_private_server_has_its_own_container(daemon, reason):
    name = daemon.add_probe(**reason)
    assert daemon.open(name).value(CONTAINER) != daemon.open(name).value(CONTAINER)


@docker_only
def test_ten_simultaneous_first_starts_create_one_container(start_daemon):
    daemon = start_daemon()
    names = [daemon.add_probe() for _ in range(10)]
    with ThreadPoolExecutor(10) as pool:
        peers = list(pool.map(daemon.open, names))
    assert len({peer.value(CONTAINER) for peer in peers}) == 1
    assert len({peer.value("os.getuid()") for peer in peers}) == 10
    assert len(daemon.sandboxes()) == 1


@docker_only
def test_a_full_session_opens_another(start_daemon):
    daemon = start_daemon({"profiles": {"default": {"processes_per_session": 2}}})
    first, second, third = (daemon.probe().value(CONTAINER) for _ in range(3))
    assert first == second != third


@docker_only
def test_neighbours_cannot_read_or_signal_each_other(daemon):
    victim = daemon.probe(daemon.project({"private.txt": "mine"}), env={"KEY": "secret-value"})
    neighbour = daemon.probe()
    assert victim.value(CONTAINER) == neighbour.value(CONTAINER)
    known = victim.run(
        """
        for folder in (os.environ["HOME"], os.environ["TMPDIR"], "/tmp", "/dev/shm"):
            open(folder + "/note", "w").close()
        result = dict(pid=os.getpid(), cwd=os.getcwd(), home=os.environ["HOME"], tmp=os.environ["TMPDIR"],
                      stdin=os.readlink("/proc/self/fd/0") if has_fifos else f"/proc/{os.getpid()}/fd/0")
    """,
        has_fifos=HAS_FIFOS,
    )
    for action in (
        "open(f'/proc/{pid}/environ').read()",
        "open(f'/proc/{pid}/mem', 'rb').close()",
        "open(f'/proc/{pid}/cwd/private.txt').read()",
        "open(cwd + '/private.txt').read()",
        "os.listdir(cwd)",
        "open(home + '/note').read()",
        "open(tmp + '/note').read()",
        "open('/tmp/note').read()",
        "open('/dev/shm/note').read()",
        "os.close(os.open(stdin, os.O_RDONLY | os.O_NONBLOCK))",
        "os.kill(pid, 0)",
    ):
        assert victim.attempt(action, **known) == "ok", action
        assert neighbour.attempt(action, **known) in ("EACCES", "EPERM"), action
    neighbour.run(KILL_ALL)
    assert victim.value("os.environ['KEY']") == "secret-value"


@docker_only
def test_what_a_process_left_in_scratch_space_goes_with_it(daemon):
    staying, name = daemon.probe(session_group="scratch"), daemon.add_probe(session_group="scratch", persist=False)
    leaving = daemon.open(name)
    paths = leaving.value("[os.environ['HOME'], '/tmp/locked', '/dev/shm/left']")
    leaving.value("sh('mkdir /tmp/locked; touch /tmp/locked/file /dev/shm/left; chmod 0 /tmp/locked')")
    leaving.run("for number in range(15_000): open(f'/tmp/many-{number}', 'w').close()")
    staying.value("open('/tmp/stays', 'w').close()")
    exist = "[os.path.exists(path) for path in ('/tmp/stays', os.path.dirname(paths[0]), *paths[1:])]"
    assert staying.value(exist, paths=paths) == [True, True, True, True]
    leaving.close()
    eventually(lambda: not daemon.processes(name))
    assert staying.value(exist, paths=paths) == [True, False, False, False]
    assert "many-" not in staying.value("sh('ls /tmp')")


@docker_only
def test_an_idle_session_goes_away_and_a_used_one_stays(start_daemon):
    daemon = start_daemon({"limits": {"session_idle_sec": 0.5}})
    busy = daemon.probe(session_group="busy")
    idle = daemon.probe()
    assert len(daemon.sandboxes()) == 2
    idle.close()
    eventually(lambda: len(daemon.sandboxes()) == 1)
    assert busy.value("1 + 1") == 2


@docker_only
def test_a_session_is_reused_after_its_last_process(daemon):
    name = daemon.add_probe(session_group="reused")
    first = daemon.open(name)
    container = first.value(CONTAINER)
    first.close()
    eventually(lambda: not daemon.processes(name))
    assert daemon.open(name).value(CONTAINER) == container


@docker_only
def test_the_limits_on_sessions_and_processes_refuse_by_name(start_daemon):
    daemon = start_daemon({"limits": {"max_sessions": 1, "max_processes": 2}})
    name, other = daemon.add_probe(), daemon.add_probe(session_group="other")
    daemon.open(name)
    with pytest.raises(RefusedError) as error:
        daemon.open(other)
    assert error.value.code == "capacity"
    assert "max_sessions" in error.value.hint
    daemon.open(name)
    with pytest.raises(InvalidStatus) as refusal:
        daemon.connect(name)
    assert b"max_processes" in refusal.value.response.body
    daemon.close_peers()
    eventually(lambda: not daemon.processes(name))
    assert daemon.open(other).value("1 + 1") == 2  # The idle session gave way.


@docker_only
def test_a_container_removed_by_hand_is_replaced(daemon):
    name = daemon.add_probe(session_group="removed")
    peer = daemon.open(name)
    container = peer.value(CONTAINER)
    peer.send("run", {"code": "import time; time.sleep(600)", "variables": {}})
    with contextlib.closing(engine()) as client:
        client.api.remove_container(container, force=True)
    assert peer.receive()["error"]["data"]["code"] == "process_exited"
    assert daemon.open(name).value(CONTAINER) != container
