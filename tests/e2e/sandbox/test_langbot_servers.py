"""LangBot's managed processes, and their relay."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.support.harness import RefusedError, as_root, docker_only, eventually, marker, running
from tests.support.langbot import CONFIG, Box, BoxError
from tests.support.mocks import web

pytestmark = pytest.mark.slow_on_docker

STUBBORN = """
    import signal, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", name], start_new_session=True)
    send({"jsonrpc": "2.0", "id": id, "result": {}})
    time.sleep(600)
"""


def refusal_of(box, path, **headers):
    with pytest.raises(InvalidStatus) as refused:
        box.open(path, **headers)
    return refused.value.response.status_code, json.loads(refused.value.response.body)["error"]["code"]


@pytest.mark.parametrize(("word", "times"), [("x", 70_000), ("x", 1_000_000), ("天気🌦", 100_000)])
def test_a_log_and_a_long_reply_in_one_write_arrive_as_one_message_each(box, word, times):
    log = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "ログ"}}
    code = """
stay_silent = True
reply = {"jsonrpc": "2.0", "id": id, "result": word * times}
sys.stdout.write("a banner\\n" + json.dumps(log) + "\\n" + json.dumps(reply) + "\\n")
sys.stdout.flush()
"""
    peer = box.probe()
    number = peer.send("run", {"code": code, "variables": {"word": word, "times": times, "log": log}})
    assert peer.socket.subprotocol == "mcp"
    assert [peer.receive(), peer.receive()] == [log, {"jsonrpc": "2.0", "id": number, "result": word * times}]
    assert "a banner" in box.process("probe")["stderr_preview"]


def test_a_reply_above_one_mebibyte_fails_that_call_alone(box):
    peer = box.probe()
    pid, fitting = peer.value("os.getpid()"), 2**20 - len('{"result":"","jsonrpc":"2.0","id":3}')
    assert len(peer.value("'x' * size", size=fitting)) == fitting
    with pytest.raises(RefusedError, match="message_too_large"):
        peer.value("'x' * size", size=fitting + 1)
    assert peer.run("received = len(big); result = os.getpid()", big="x" * 5_000_000) == pid


@pytest.mark.parametrize("leaves", [True, False])
def test_a_later_client_never_gets_an_earlier_clients_reply(box, leaves):
    box.probe().close()
    earlier = box.attach("probe")
    waiting = """
import time
open("/workspace/asked", "w").close()
while not os.path.exists("/workspace/go"):
    time.sleep(0.01)
result = "the earlier client's"
"""
    first = earlier.send("run", {"code": waiting, "variables": {}})
    eventually((box.workspace / "asked").exists)
    if leaves:
        earlier.close()
        eventually(lambda: not box.process("probe")["attached"])
    later = box.attach("probe")
    assert later.send("run", {"code": "result = 'own', 'time' in globals()", "variables": {}}) == first
    assert leaves or earlier.closing() == (1001, "stopped: Another client has attached.")
    (box.workspace / "go").touch()
    assert later.receive() == {"jsonrpc": "2.0", "id": first, "result": ["own", True]}
    assert later.request("echo", {"next": 1}) == {"next": 1}


def test_a_process_outlives_both_sockets(box):
    pid = box.probe().run("kept = result = os.getpid()")
    box._sockets.close()
    with contextlib.closing(Box(box.daemon, box.token)) as again:
        assert again.process("probe")["status"] == "running"
        assert again.attach("probe").value("kept") == pid


def test_a_process_is_stopped_once_it_has_had_no_client_for_a_while(start_daemon):
    box = Box(start_daemon(CONFIG | {"limits": {"session_idle_sec": 3}}))
    attached = box.probe("attached")
    box.start("forgotten", "cat")
    eventually(lambda: "LangBot has not been attached to it for 3 s." in box.process("forgotten")["stderr_preview"])
    assert attached.request("echo", {}) == {}

    attached.close()
    eventually(lambda: box.process("attached")["status"] == "exited")


@pytest.mark.parametrize(
    "ending",
    [
        lambda box: box("box_stop_managed_process", session_id="mcp-shared", process_id="probe"),
        lambda box: box("box_delete_session", session_id="mcp-shared"),
        lambda box: box("box_shutdown"),
        lambda box: box.start("probe", "cat"),
    ],
    ids=["stop", "delete", "shutdown", "replace"],
)
def test_stop_really_stops(box, ending):
    own, grandchild = marker(), marker()
    peer = box.probe("probe", own)
    peer.run(STUBBORN, name=grandchild)
    eventually(lambda: running(own) and running(grandchild))
    ending(box)
    assert running(own) + running(grandchild) == []
    assert peer.closing()[0] == 1001


def test_stopping_one_server_spares_the_others_and_forgets_it(box):
    box.probe("one")
    other = box.probe("other")
    assert box("box_stop_managed_process", session_id="mcp-shared", process_id="one") == {"stopped": "one"}
    assert other.request("echo", {"a": 1}) == {"a": 1}
    with pytest.raises(BoxError, match=r"^BoxManagedProcessNotFoundError: "):
        box.process("one")
    assert refusal_of(box, box.path("one")) == (400, "BoxManagedProcessNotFoundError")


def test_an_exit_fails_the_open_call_and_stays_visible(box):
    peer = box.probe(env={"KEY": "a-secret-key"})
    with pytest.raises(RefusedError, match="exited with status 3"):
        peer.run("print('bad key', os.environ['KEY'], file=sys.stderr, flush=True); os._exit(3)")
    info = box.process("probe")
    assert (info["status"], info["exit_code"], info["env_keys"]) == ("exited", 3, ["KEY"])
    assert info["stderr_preview"].splitlines()[-2:] == ["bad key ***", "boxd: The server exited with status 3."]
    assert refusal_of(box, box.path("probe")) == (400, "BoxManagedProcessConflictError")


def test_servers_cannot_read_each_others_env_and_do_share_the_workspace(box):
    secret = f"secret-{marker()}"
    search = """
import glob
def holds(path):
    try:
        return secret[::-1].encode() in open(path, "rb").read()
    except OSError:
        return False
result = any(map(holds, glob.glob("/proc/*/environ") + glob.glob("/proc/*/root/tmp/**/*", recursive=False)))
"""
    owner, neighbour = box.probe("owner", env={"KEY": secret}), box.probe("neighbour")
    owner.run("open('/workspace/shared', 'w').write('seen'); open('/tmp/own', 'w').close()")
    assert owner.run(search, secret=secret[::-1]) is True
    assert neighbour.run(search, secret=secret[::-1]) is False
    assert secret not in box.run("cat /proc/*/environ")["stdout"]
    assert neighbour.value("open('/workspace/shared').read(), os.path.exists('/tmp/own')") == ["seen", False]


def test_no_secret_shows_in_the_hosts_process_list_or_the_daemons_output(box):
    in_env, in_a_script, in_a_commands_env, sleeping = (marker() for _ in range(4))
    box("box_init", e2b={"api_key": in_env})
    assert box.probe(env={"KEY": in_env}).value("os.environ['KEY']") == in_env
    box.send("box_exec", **box.spec(cmd=f"key={in_a_script}; sleep {sleeping}; :", env={"KEY": in_a_commands_env}))
    eventually(lambda: running(sleeping))
    shown = json.dumps([each.info for each in psutil.process_iter(["cmdline"])] + box.daemon.sandboxes())
    shown += box.daemon.output.read_text() + json.dumps(box.process("probe"))
    assert [secret for secret in (in_env, in_a_script, in_a_commands_env, box.token) if secret in shown] == []


def test_langbot_cannot_name_the_daemons_secrets(box):
    box.daemon.request("POST", "/v1/secrets", {"name": "KEY", "value": "the operator's"})
    reference = "${secret:KEY} $${secret:KEY} $$${HOME"
    assert box.probe("probe", reference, env={"A": reference}).value("os.environ['A'], sys.argv[1]") == [reference] * 2
    assert box.run('echo "$A"', env={"A": reference})["stdout"] == reference
    assert box.daemon.probe(env={"A": "${secret:KEY}"}, session="private").value("os.environ['A']") == "the operator's"
    box.daemon.close_peers()
    box("box_shutdown")
    eventually(lambda: not box.daemon.sandboxes())


def test_a_server_is_hardened_and_works_in_a_directory_that_is_made_for_it(box):
    peer = box.probe(cwd="/workspace/new dir/$(x)")
    status = dict(line.split(":\t") for line in peer.value("open('/proc/self/status').read()").splitlines())
    assert (int(status["CapEff"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    assert peer.value("os.getcwd()") == "/workspace/new dir/$(x)"
    assert peer.value("os.path.exists(path)", path=str(box.daemon.home)) is False


def test_its_processes_show_in_ps_logs_history_and_metrics(box):
    before = box.daemon.metrics().get("boxd_process_starts_total (unsaved)", 0)
    peer = box.probe("0f8fad5b-d9cb-469f-a165-70867728950e", memory_mb=200)
    peer.run("print('to the log', file=sys.stderr, flush=True)")
    peer.request("tools/call", {"name": "say", "arguments": {"text": "hi"}})
    name = "langbot-0f8fad5b-d9cb-469f-a165-70867728950e"
    (session,) = json.loads(box.daemon.cli("ps", "--json").stdout)
    assert ([each["server"] for each in session["processes"]], session["limits"]["memory_mb"]) == ([name], 200)
    assert "to the log" in box.daemon.cli("logs", name).stdout
    assert box.daemon.request("GET", "/v1/calls")["calls"][-1]["server"] == name
    assert box.daemon.metrics()["boxd_process_starts_total (unsaved)"] == before + 1
    assert box("box_status")["managed_processes"] == 1


def test_only_the_token_and_the_workspace_that_started_a_process_reach_it(box):
    box.probe().close()
    with contextlib.closing(Box(box.daemon)) as other:
        assert refusal_of(other, box.path("probe")) == (400, "BoxSessionNotFoundError")
        assert other("box_get_sessions") == {"sessions": []}
    for wrong in {"Workspace_Id": "another"}, {"Placement_Generation": 2}, {"Instance_Id": None}:
        assert refusal_of(box, box.path("probe"), **wrong) == (401, "unauthorized")
    assert box.attach("probe").request("echo", {}) == {}


def test_the_older_path_leads_to_the_default_process(box):
    box.probe("default").close()
    socket = box.open(box.path("default").replace("/default/", "/"))
    socket.send('{"jsonrpc": "2.0", "id": "a", "method": "echo", "params": {"b": 1}}')
    assert json.loads(socket.recv(60)) == {"jsonrpc": "2.0", "id": "a", "result": {"b": 1}}


def test_starts_of_one_id_at_once_leave_one_process(box):
    box.create()
    name = marker()
    spec = {"process_id": "one", "command": "sleep", "args": [name]}
    for number in [box.send("box_start_managed_process", session_id="mcp-shared", spec=spec) for _ in range(4)]:
        with contextlib.suppress(BoxError):
            box.reply_to(number)
    assert (box("box_status")["managed_processes"], len(box.daemon.sandboxes())) == (1, 1)


def test_revoking_the_token_or_turning_langbot_off_ends_its_sandboxes(start_daemon):
    daemon = start_daemon(CONFIG)
    revoked, other = Box(daemon), Box(daemon)
    peers = revoked.probe(), other.probe()
    daemon.request("DELETE", f"/v1/tokens/{revoked.name}")
    eventually(lambda: len(daemon.sandboxes()) == 1)
    assert (peers[0].closing()[0], peers[1].request("echo", {})) == (1008, {})
    daemon.reload(listen=CONFIG["listen"])
    eventually(lambda: not daemon.sandboxes())
    assert refusal_of(other, "/rpc/ws") == (403, "forbidden")


def test_a_narrower_policy_stops_its_servers_and_sandboxes(start_daemon):
    daemon, left = start_daemon(CONFIG), marker()
    box = Box(daemon)
    box.probe()
    box.run(f"sleep {left} >/dev/null 2>&1 &", "agent", network="off")
    daemon.reload(**CONFIG, allowed_mount_roots=[])
    eventually(lambda: not daemon.sandboxes() and not running(left))
    eventually(lambda: "boxd: The policy has changed." in box.process("probe")["stderr_preview"])


def test_a_profile_with_hosts_puts_its_servers_behind_the_gate(start_daemon):
    with web() as allowed, web() as other:
        hosts = [f"api.example.test:{allowed.port}=127.0.0.1"]
        box = Box(start_daemon(CONFIG | {"profiles": {"langbot": {"defaults": {"network": hosts}}}}))
        peer = box.probe()
        attempt = "__import__('socket').create_connection(address, 5).close()"
        assert peer.attempt(attempt, address=["api.example.test", allowed.port]) == "ok"
        assert peer.attempt(attempt, address=["127.0.0.1", other.port]) == "ECONNREFUSED"
        eventually(lambda: "under [profiles.langbot.defaults]" in box.process("probe")["stderr_preview"])


def test_nothing_is_left_after_kill_9(start_daemon):
    daemon, names = start_daemon(CONFIG), [marker() for _ in range(3)]
    box = Box(daemon)
    box.probe("probe", names[0]).run(STUBBORN, name=names[1])
    box.send("box_exec", **box.spec(cmd=f"setsid sleep {names[2]} & wait"))
    eventually(lambda: all(map(running, names)))
    daemon.process.kill()
    eventually(lambda: not daemon.sandboxes() and not any(map(running, names)))
    daemon.process.wait()
    assert Box(daemon.start(), box.token)("box_get_sessions") == {"sessions": []}
    assert not (daemon.home / "state/shells").exists()


def test_sigterm_lets_a_running_call_finish(start_daemon):
    daemon = start_daemon(CONFIG | {"limits": {"shutdown_timeout_sec": 600}})
    box = Box(daemon)
    peer, abandoned = box.probe(), box.probe("abandoned")
    abandoned.send("run", {"code": "stay_silent = True", "variables": {}})
    abandoned.request("echo", {})
    abandoned.close()
    script = "touch asked{0}; while [ ! -e go ]; do sleep 0.02; done; echo done"
    command = box.send("box_exec", **box.spec(cmd=script.format(1)))
    with ThreadPoolExecutor() as pool:
        call = pool.submit(peer.value, "sh(script)", script=script.format(2))
        eventually(lambda: len(list(box.workspace.glob("asked*"))) == 2)
        daemon.process.terminate()
        eventually(lambda: "Stopping" in daemon.output.read_text())
        # LangBot would start a server that had exited, and would give up after four refusals.
        unanswered = box.send("box_start_managed_process", session_id="mcp-shared", spec={"command": "cat"})
        assert box.process("abandoned")["status"] == "running"
        (box.workspace / "go").touch()
        assert (call.result(), box.reply_to(command)["stdout"]) == ("done\n", "done")
    with pytest.raises(ConnectionClosed):
        box.reply_to(unanswered)
    assert daemon.process.wait(60) == 0
    assert daemon.sandboxes() == []


@docker_only
@as_root
def test_a_server_runs_as_langbots_user_who_gets_the_workspace_that_boxd_makes(box):
    (host_root := box.daemon.root / box.name).mkdir()
    os.chown(host_root, 4242, 4242)
    assert box.probe().value("os.getuid()") == 4242
    assert {path.stat().st_uid for path in host_root.rglob("*") if path.is_dir()} == {4242}
