"""LangBot's sessions, and the commands that it runs in them."""

import contextlib
import os

import pytest

from tests.support.harness import HAS_FIFOS, docker_only, engine, eventually, marker, running, write
from tests.support.langbot import CONFIG, Box, BoxError

pytestmark = pytest.mark.slow_on_docker

AGENT = {"session_id": "runner-" + "a" * 64, "persistent": False, "memory_mb": 512, "read_only_rootfs": True}


def skill(folder, digit, files):
    digest = digit * 64
    return {
        "host_path": str(write(folder / digest, files)),
        "mount_path": f"/opt/langbot-artifacts/{digest}",
        "mode": "ro",
        "content_digest": f"sha256:{digest}",
        "manifest_path": str(folder / "manifest.json"),
    }


def test_a_command_gives_its_status_and_both_streams(box):
    result = box.run('echo " $A"; pwd; echo 誤り >&2; cat; exit 3', env={"A": "天気 '$x'"}, workdir="/workspace/a/b")
    assert result.pop("duration_ms") >= 0
    assert result == {
        "session_id": "mcp-shared",
        "backend_name": box.daemon.backend,
        "status": "completed",
        "exit_code": 3,
        "stdout": "天気 '$x'\n/workspace/a/b",
        "stderr": "誤り",
    }
    assert box.run('echo "[$A]"')["stdout"] == "[]"


def test_a_command_may_be_megabytes_long_and_its_output_is_bounded(box):
    assert box.run(f"cat >big <<'END'\n{'x' * 5_000_000}\nEND\nwc -c <big")["stdout"] == "5000001"
    assert box.run("cat big")["stdout"] == "x" * 2**20 + f"\n[{5_000_001 - 2**20} more bytes are left out]"


def test_commands_that_fail_are_no_crash_loop(box):
    assert [box.run("false")["exit_code"] for _ in range(6)] == [1] * 6
    assert "in a row" not in box.daemon.log("langbot-mcp-shared")


def test_a_timeout_ends_that_command_alone(box):
    peer, names = box.probe(), [marker() for _ in range(4)]
    other = box.send("box_exec", **box.spec(cmd="while [ ! -e go ]; do sleep 0.02; done; echo spared", timeout_sec=600))
    script = "trap '' TERM; echo so far; (sleep {} &); setsid sleep {} & timeout 900 sleep {} & sleep {}"
    late = box.send("box_exec", **box.spec(cmd=script.format(*names), timeout_sec=5))
    eventually(lambda: all(map(running, names)))
    assert box("__ping") == {}
    result = box.reply_to(late)
    assert (result["status"], result["exit_code"], result["stdout"]) == ("timed_out", None, "so far")
    eventually(lambda: not any(map(running, names)))
    assert (box("box_get_session", session_id="mcp-shared")["status"], peer.request("echo", {})) == ("running", {})
    (box.workspace / "go").touch()
    assert box.reply_to(other)["stdout"] == "spared"


@docker_only
def test_a_session_keeps_its_files_and_background_processes_through_a_timeout(box):
    name = marker()
    box.run(f"echo 1 >/tmp/a; echo 2 >~/b; sleep {name} &", **AGENT)
    assert box.run("sleep 600", timeout_sec=1, **AGENT)["status"] == "timed_out"
    assert box.run("cat /tmp/a ~/b", **AGENT)["stdout"] == "1\n2"
    assert box.run("cat /tmp/a", **AGENT | {"session_id": "another"})["exit_code"] == 1
    assert running(name)
    assert box("box_delete_session", session_id=AGENT["session_id"]) == {"deleted": AGENT["session_id"]}
    assert running(name) == []


@docker_only
@pytest.mark.skipif(not HAS_FIFOS, reason="the engine closes an exec's streams when it exits")
def test_what_a_command_leaves_running_can_go_on_writing_and_its_session_has_a_name(box):
    assert (
        box.run("(while echo x && echo y >&2; do echo >>/workspace/lines; sleep 0.05; done) &", **AGENT)["exit_code"]
        == 0
    )
    written = (box.workspace / "lines").stat().st_size
    eventually(lambda: (box.workspace / "lines").stat().st_size > written + 20)
    assert "langbot-runner-aaaa" in box.daemon.cli("ps", env={"COLUMNS": "200"}).stdout


def test_idle_conversations_give_way_to_the_servers_session(start_daemon):
    box = Box(start_daemon(CONFIG | {"limits": {"max_sessions": 2}}))
    for name in ("older", "newer"):
        box.create(name, persistent=False)
    box.create()
    assert [each["session_id"] for each in box("box_get_sessions")["sessions"]] == ["newer", "mcp-shared"]


@docker_only
def test_a_session_comes_back_from_a_fork_bomb_and_from_the_loss_of_its_container(box):
    bomb = "python3 -c 'import os, time\nwhile True:\n  try: os.fork()\n  except OSError: time.sleep(1)'"
    assert box.run(bomb, timeout_sec=3, **AGENT)["status"] == "timed_out"
    assert box.run("echo $(ls /proc | grep -c '^[0-9]') -lt 10 | xargs test", **AGENT)["exit_code"] == 0
    (container,) = box.daemon.sandboxes()
    with contextlib.closing(engine()) as client:
        client.api.remove_container(container["Id"], force=True)
    assert box.run("echo back", **AGENT)["stdout"] == "back"


def test_a_command_that_is_killed_for_memory_is_told_so(box, backend):
    result = box.run(
        "exec python3 -c 'import time; kept = b\"x\" * 400_000_000; time.sleep(60)'", "small", memory_mb=64
    )
    # Under bubblewrap, each command has a sandbox of its own.
    whose = "the session's" if backend == "docker" else "its"
    assert result["stderr"].endswith(f"boxd: The command was killed at {whose} memory_mb limit (64 MB).")


def test_an_install_leaves_nothing_running_and_is_logged_with_its_server(box):
    box.create()
    (project := box.workspace / ".mcp/srv/workspace").mkdir(parents=True, mode=0o555)
    name, workdir = marker(), "/workspace/.mcp/srv/workspace"
    result = box.run(f"mkdir .venv && echo installed; setsid sleep {name} >/dev/null 2>&1 &", workdir=workdir)
    assert (result["stdout"], running(name), (project / ".venv").is_dir()) == ("installed", [], True)
    assert "installed" in box.daemon.log("langbot-srv")
    box.run("echo what a person said", workdir=workdir, **AGENT)
    assert "what a person said" not in box.daemon.log("langbot-srv") + box.daemon.log("langbot-runner-" + "a" * 29)


def test_skills_appear_read_only_in_a_session_that_runs(box):
    store = box.daemon.root / box.name / "skills"
    first, second = skill(store, "1", {"node_modules/a.txt": "one"}), skill(store, "2", {"b.txt": "two"})
    assert box.run("ls /opt/langbot-artifacts", **AGENT)["stdout"] == ""
    assert box.run(f"cat {first['mount_path']}/*/a.txt", extra_mounts=[first], **AGENT)["stdout"] == "one"
    result = box.run(f"cd {second['mount_path']}; cat b.txt; echo >b.txt", extra_mounts=[first, second], **AGENT)
    assert (result["stdout"], "Read-only file system" in result["stderr"]) == ("two", True)
    assert box.run("ls /opt/langbot-artifacts", "another")["stdout"] == ""


def test_every_host_path_passes_boxds_roots_whatever_box_init_says(box, tmp_path):
    assert box("box_init", backend="host", local={"allowed_mount_roots": ["/"]}) == {"initialized": True}
    outside = write(tmp_path / "box", {"secret": "x"})
    workspace = outside / "default/tenants" / box.namespace
    with pytest.raises(BoxError) as refused:
        box.create(host_path=str(workspace))
    assert str(refused.value) == (
        f"BoxValidationError: boxd says: host_path: {workspace} is outside allowed_mount_roots ({box.daemon.root}). "
        f"If servers may be given it, run `boxd allow {outside}`."
    )
    assert (os.listdir(outside), box("box_get_sessions")) == (["secret"], {"sessions": []})
    (link := box.daemon.root / f"{box.name}-link").symlink_to(outside)
    extra = {"host_path": str(outside), "mount_path": "/data", "mode": "ro"}
    for wrong in [
        {"host_path": f"{link}/new"},
        {"extra_mounts": [extra]},
        {"extra_mounts": [skill(tmp_path, "3", {"a": ""})]},
    ]:
        with pytest.raises(BoxError, match=r"^BoxValidationError: .* is outside allowed_mount_roots"):
            box.run("true", **wrong)
    inside = extra | {"host_path": str(write(box.daemon.root / f"{box.name}-data", {"a": "allowed"}))}
    assert box.run("cat /data/a", extra_mounts=[inside])["stdout"] == "allowed"
    assert [each["event"] for each in box.daemon.audit("refusal")][-1] == "mount_not_allowed"


def test_the_mode_and_the_network_that_langbot_asks_for_hold(box):
    script = "touch a; grep -c : /proc/net/dev"
    opened = box.run(script)
    closed = box.run(script, "closed", host_path_mode="ro", network="off")
    assert (opened["stderr"], int(opened["stdout"]) > int(closed["stdout"])) == ("", True)
    assert "Read-only file system" in closed["stderr"]
    bare = box("box_exec", session_id="bare", cmd="echo a >b; cat b; ls /workspace")
    assert (bare["stdout"], bare["exit_code"]) == ("a", 2)


@pytest.mark.parametrize(
    "profile",
    [
        {"cpus": 1.0, "memory_mb": 512, "pids_limit": 128, "read_only_rootfs": True},
        {"cpus": 0.5, "memory_mb": 256, "pids_limit": 64, "network": "off", "host_path_mode": "ro"},
        {"cpus": 2.0, "memory_mb": 1024, "pids_limit": 256, "read_only_rootfs": False, "timeout_sec": 300},
    ],
)
def test_each_of_langbots_own_profiles_passes(box, profile):
    assert box.run("echo ok", **profile)["stdout"] == "ok"


def test_creating_is_idempotent_and_other_settings_conflict(box):
    first = box.create(" my session! ")
    assert (first["session_id"], first["backend_session_id"]) == (
        "my-session",
        "ws-6a8f9365fa3ddcc2312ac817-g1-my-session",
    )
    assert box.create("my-session")["created_at"] == first["created_at"]
    copied = {key: first[key] for key in ("image", "network", "cpus", "memory_mb", "pids_limit", "read_only_rootfs")}
    assert box.run("true", "my-session", **copied)["exit_code"] == 0
    with pytest.raises(BoxError, match=r"^BoxSessionConflictError: .* has network = 'on', and this request has 'off'"):
        box.create("my-session", network="off")
    with pytest.raises(BoxError, match=r"^BoxSessionConflictError: .* has other_mounts = \[\]"):
        box.run("true", "my-session", extra_mounts=[{"host_path": str(box.workspace), "mount_path": "/data"}])
    assert [each["session_id"] for each in box("box_get_sessions")["sessions"]] == ["my-session"]


def test_a_newer_placement_ends_the_older_ones_sessions(box):
    box.probe()
    box.context["placement_generation"] = 2
    assert (box("box_get_sessions"), box.daemon.sandboxes()) == ({"sessions": []}, [])
    box.context["placement_generation"] = 1
    with pytest.raises(BoxError, match="at placement generation 2, not 1"):
        box.create()


def test_storage_counts_the_workspace_and_follows_no_link(box):
    box.create()
    write(box.workspace, {"a": "12345", ".mcp/x/b": "123", "inbox/1/c": "1"})
    (box.workspace / "outbox").symlink_to("/usr")
    found = box("box_get_storage_analysis")
    sizes = {each["key"]: (each["exists"], each["size_bytes"], each["file_count"]) for each in found["directories"]}
    assert sizes == {"workspace": (True, 9, 3), "mcp": (True, 3, 1), "inbox": (True, 1, 1), "outbox": (False, 0, 0)}
    assert (found["size_bytes"], found["active_sessions"]) == (9, 1)


def test_an_idle_session_ends_unless_it_is_persistent_or_has_a_server(start_daemon):
    box = Box(start_daemon(CONFIG | {"limits": {"session_idle_sec": 2, "max_sessions": 3}}))
    box.create("persistent")
    box.create("serving", persistent=False)
    box.start("server", "cat", session_id="serving")
    box.attach("server", "serving")
    box.run("true", **AGENT)
    with pytest.raises(BoxError, match=r"^BoxCapacityExceededError: .*limits.max_sessions"):
        box.create("one too many", persistent=False)
    eventually(lambda: box("box_status")["capacity"] == {"limit": 3, "used": 2, "remaining": 1})
    assert [each["session_id"] for each in box("box_get_sessions")["sessions"]] == ["persistent", "serving"]
    eventually(lambda: len(box.daemon.sandboxes()) == 1)


def test_commands_and_servers_get_the_hosts_index_without_its_login(start_daemon):
    settings = {"PIP_INDEX_URL": "https://me:hunter22@index.example.test/simple", "UV_INDEX_X_PASSWORD": "hunter22"}
    box = Box(start_daemon(CONFIG | {"install": {"env": settings | {"OTHER": "hunter22"}}}))
    shown = box.run('env; cat /boxd/*/.??*; head -n 1 "$PIP_CERT"')["stdout"]
    assert "PIP_INDEX_URL=https://index.example.test/simple" in shown.splitlines()
    assert ("hunter22" in shown, shown.endswith("-----BEGIN CERTIFICATE-----")) == (False, True)
    indexes = (
        "[value for name, value in os.environ.items() if 'INDEX' in name], os.path.getsize(os.environ['PIP_CERT']) > 0"
    )
    assert box.probe().value(indexes) == [["https://index.example.test/simple"] * 2, True]
    assert box.probe(env={"UV_INDEX_URL": "its own"}).value(indexes) == [["its own"], True]
