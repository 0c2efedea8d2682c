"""A server's HOME is kept, is found again, and is open to no other server."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import KILL_ALL, as_root, docker_only, eventually, marker, running

CONTAINER = "os.uname().nodename"
WRITE = "open(os.path.expanduser('~/data'), 'w').write(text)"
READ = "open(os.path.expanduser('~/data')).read()"
# Gives what the last run left, and leaves its own text.
SWAP = """
import pathlib
file = pathlib.Path.home() / "data"
result = file.read_text() if file.exists() else None
file.write_text(text)
"""


def request(number, method, params):
    return json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}) + "\n"


def swap(daemon, text, *words, **options):
    asked = request(1, "run", {"code": SWAP, "variables": {"text": text}})
    return json.loads(daemon.cli("run", *words, input=asked, **options).stdout)["result"]


def test_a_server_that_is_saved_again_after_its_database_was_lost_finds_its_home(start_daemon):
    daemon = start_daemon()
    spec = {"command": "python3", "args": [f"{daemon.project()}/probe.py"]}
    daemon.open(daemon.add(spec, "notes")).value(WRITE, text="kept")
    daemon.stop()
    for file in (daemon.home / "state").glob("boxd.db*"):
        file.unlink()
    daemon.start()
    daemon.add(spec, "notes")
    daemon.cli("gc")
    assert daemon.open("notes").value(READ) == "kept"


def test_it_is_kept_across_processes_and_daemons_unless_persist_is_off(start_daemon):
    daemon = start_daemon()
    kept, scratch = daemon.add_probe(), daemon.add_probe(persist=False)
    for name in (kept, scratch):
        daemon.open(name).value(WRITE, text="kept")
    assert daemon.open(scratch).attempt(READ) == "ENOENT"
    daemon.stop()
    daemon.start()
    daemon.cli("gc", "--unsaved-days", "0")
    assert daemon.open(kept).value(READ) == "kept"
    assert daemon.open(kept).value("os.getuid()") != 0

    spec = daemon.request("GET", f"/v1/servers/{kept}")
    daemon.request("DELETE", f"/v1/servers/{kept}")
    assert daemon.open(daemon.add(spec, kept)).attempt(READ) == "ENOENT"
    assert [path.read_text() for path in daemon.home.rglob("data")] == ["kept"]
    assert f"Deleted the HOME of {kept}." in daemon.cli("gc").stderr
    assert not list(daemon.home.rglob("data"))


def test_a_server_with_no_name_is_known_by_its_command_its_directory_and_its_caller(daemon):
    here, elsewhere = daemon.project(), daemon.project()
    command = ("--", "python3", daemon.project() / "probe.py")
    token = daemon.request("POST", "/v1/tokens", {"name": "other-admin", "scope": "admin"})["token"]
    other_caller = {"BOXD_URL": f"http://{daemon.tcp}", "BOXD_TOKEN": token}
    assert swap(daemon, "first", *command, cwd=here) is None
    assert swap(daemon, "other", *command, cwd=elsewhere) is None
    assert swap(daemon, "other", *command, "--account=work", cwd=here) is None
    assert swap(daemon, "other", *command, cwd=here, env=other_caller) is None
    assert swap(daemon, "second", "--env", "KEY=rotated", "--cpus", "1", *command, cwd=here) == "first"


def test_a_name_opens_the_same_home_from_anywhere_but_not_for_another_program(daemon):
    one, other = (("--", "python3", daemon.project() / "probe.py") for _ in range(2))
    assert swap(daemon, "one", "--name", "db", *one) is None
    assert swap(daemon, "other", "--name", "db", *other) is None
    assert swap(daemon, "one", "--name", "db", *one, "--verbose", cwd=daemon.root) == "one"
    assert swap(daemon, "other", "--name", "db", *other) == "other"
    assert swap(daemon, "moved", "--name", "db", "--persist", "--", "python3", daemon.project() / "probe.py") == "one"


def test_gc_keeps_the_data_of_unsaved_servers_until_it_is_told_otherwise(start_daemon):
    daemon = start_daemon()
    command = ("--", "python3", daemon.project() / "probe.py")
    swap(daemon, "kept", *command)
    daemon.cli("run", *command, "--writes-nothing", input="")
    eventually(lambda: not any(each["processes"] for each in daemon.request("GET", "/v1/sessions")["sessions"]))
    report = daemon.request("POST", "/v1/daemon/gc?unsaved_days=1")
    assert (report["homes"], report["unsaved_homes_kept"]) == (1, 1)
    assert swap(daemon, "kept", *command) == "kept"
    eventually(lambda: "Deleted the HOME of python3 (run in " in daemon.cli("gc", "--unsaved-days", "0").stderr)
    assert swap(daemon, "new", *command) is None


def test_no_other_server_can_reach_it_even_if_its_owner_opens_it(daemon):
    owner, other = daemon.probe(), daemon.probe()
    assert (owner.value(CONTAINER) == other.value(CONTAINER)) == (daemon.backend == "docker")
    owner.value(WRITE, text="mine")
    owner.value("sh('chmod -R a+rwX ~; chmod a+rwx ~/..')")
    home = owner.value("os.environ['HOME']")
    for action in ("open(home + '/data').read()", "open(home + '/new', 'w').close()", "os.listdir(home)"):
        assert owner.attempt(action, home=home) == "ok"
        assert other.attempt(action, home=home) in ("EACCES", "ENOENT")
    assert owner.attempt("os.rename(home, home + '-moved')", home=home) != "ok"
    assert other.attempt("open('/boxd/homes/planted', 'w')") in ("EACCES", "EROFS")


@docker_only
def test_a_session_has_only_the_homes_of_its_own_agent(daemon):
    name = daemon.add_probe()
    tokens = {}
    for agent in ("ann", "bob"):
        daemon.request("PUT", f"/v1/agents/{agent}", {"servers": {name: {}}})
        tokens[agent] = daemon.request("POST", "/v1/tokens", {"name": agent, "agent": agent})["token"]
    ann, bob = daemon.connect(name, tokens["ann"]), daemon.connect(name, tokens["bob"])
    ann.value(WRITE, text="ann's")
    assert [peer.attempt(READ) for peer in (ann, bob, daemon.open(name))] == ["ok", "ENOENT", "ENOENT"]
    assert bob.attempt("os.listdir('/boxd/homes')") == "EACCES"


def test_ending_one_process_of_a_server_spares_the_others_and_leaves_nothing_of_its_own(daemon):
    name = daemon.add_probe()
    staying, leaving = daemon.open(name), daemon.open(name)
    stays, goes = marker(), marker()
    for peer, mark in (staying, stays), (leaving, goes):
        peer.value("os.system(f'(setsid sleep {mark} >/dev/null 2>&1 &)')", mark=mark)
        eventually(lambda mark=mark: running(mark))
    scratch = leaving.value("os.environ['TMPDIR']")
    leaving.close()
    eventually(lambda: daemon.processes(name) == 1)
    assert (bool(running(stays)), bool(running(goes))) == (True, False)
    assert staying.value("[os.path.exists(path) for path in (os.environ['TMPDIR'], gone)]", gone=scratch) == [
        True,
        False,
    ]
    staying.close()
    eventually(lambda: not running(stays))


@docker_only
def test_processes_with_one_home_cannot_read_each_others_env(daemon):
    name = daemon.add_probe()
    first, second = daemon.open(name), daemon.open(name)
    assert first.value(f"{CONTAINER}, os.getuid()") == second.value(f"{CONTAINER}, os.getuid()")
    pid = first.value("os.getpid()")
    assert [peer.attempt("open(f'/proc/{pid}/environ').read()", pid=pid) for peer in (first, second)] == [
        "ok",
        "EACCES",
    ]
    daemon.probe().run(KILL_ALL)
    assert first.value("1 + 1") == 2


@docker_only
def test_clients_that_come_and_go_together_do_not_end_each_others_processes(daemon):
    name = daemon.add_probe(session_group="churn")

    def visit(_):
        peer = daemon.open(name)
        answer = peer.value("__import__('time').sleep(0.2) or 'answered'")
        peer.close()
        return answer

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(visit, range(12))) == ["answered"] * 12


@pytest.mark.parametrize("change", ["private", pytest.param("mount", marks=as_root)])
def test_it_stays_whole_and_in_place_when_the_sandbox_changes(daemon, change):
    name, data = daemon.add_probe(), daemon.project()
    peer = daemon.open(name)
    peer.value(WRITE, text="kept")
    peer.value("os.symlink(os.path.expanduser('~/data'), os.path.expanduser('~/link'))")
    if change == "mount":
        os.chown(data, 4444, 4444)
    there = {"session": "private"} if change == "private" else {"mounts": [f"{data}:rw"]}
    for box in (there, dict.fromkeys(there)):
        daemon.request("PATCH", f"/v1/servers/{name}", {"box": box})
        assert daemon.open(name).value("open(os.path.expanduser('~/link'), 'r+').read()") == "kept"


@pytest.mark.timeout(600)
def test_a_real_server_keeps_its_table_saved_or_not(start_daemon):
    daemon = start_daemon()
    options = ("--constraint", "mcp<2", "--startup-timeout", "500")
    command = ("--", "uvx", "mcp-server-sqlite", "--db-path", "notes.db")
    daemon.cli("add", "sqlite", *options, *command)
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}

    def call(words, tool, **arguments):
        asked = request(1, "initialize", hello) + '{"jsonrpc": "2.0", "method": "notifications/initialized"}\n'
        asked += request(2, "tools/call", {"name": tool, "arguments": arguments})
        reply = daemon.cli("run", *words, input=asked, cwd=daemon.root).stdout.splitlines()[-1]
        return json.loads(reply)["result"]["content"][0]["text"]

    ways = {"saved": ["sqlite"], "plain": [*options, *command]}
    for table, words in ways.items():
        call(words, "create_table", query=f"CREATE TABLE {table} (text)")
        assert call(words, "list_tables") == str([{"name": table}])
    daemon.stop()
    daemon.start()
    for table, words in ways.items():
        assert call(words, "list_tables") == str([{"name": table}])
