"""A secret reaches the server that names it, and nothing else."""

import json

import psutil
import pytest

from tests.support.harness import RefusedError, docker_only, eventually, write

VALUE = 'S3cr"et/+ $${HOME} ${secret:other} 検索'


def test_a_secret_is_filled_in_once_and_shows_nowhere_even_when_the_server_prints_it(daemon):
    daemon.cli("secret", "set", "api.key", input=VALUE + "\n")
    daemon.cli("secret", "set", "pin", input="q7z")
    env = {"AUTH": "Bearer ${secret:api.key}", "PIN": "${secret:pin}", "PLAIN": "$${secret:api.key}"}
    name = daemon.add_probe(env=env)
    peer = daemon.open(name)
    assert peer.value("[os.environ[key] for key in keys]", keys=list(env)) == [
        f"Bearer {VALUE}",
        "q7z",
        "${secret:api.key}",
    ]
    command_lines = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    with pytest.raises(RefusedError) as crash:
        peer.run("""
            import base64, urllib.parse
            key = os.environ["AUTH"][7:]
            coloured, encoded = key[:3] + "\\x1b[1m" + key[3:], base64.b64encode(key.encode()).decode().rstrip("=")
            for form in (key, json.dumps(key)[1:-1], urllib.parse.quote(key, safe=""), coloured, encoded):
                print(f"<{form}>", file=sys.stderr)
            print("banner", key, flush=True)
            sys.exit("the pin is " + os.environ["PIN"])
        """)
    assert crash.value.log.count("<***>") == 5
    assert "the pin is ***" in crash.value.log
    assert "banner ***" in daemon.log(name)
    replies = [daemon.request("GET", f"/v1/{path}") for path in ("servers", "secrets", "sessions", "audit")]
    seen = json.dumps([replies, command_lines, vars(crash.value), daemon.log(name), daemon.output.read_text()])
    assert "S3cr" not in seen
    assert "q7z" not in seen


@docker_only
def test_a_secret_in_the_arguments_gets_a_session_of_its_own_and_a_warning(daemon):
    daemon.cli("secret", "set", "argument", input="in-the-open")
    neighbour, name = daemon.probe(), daemon.add_probe(args=["--key=${secret:argument}"])
    assert daemon.open(name).value("sys.argv[1]") == "--key=in-the-open"
    assert "process list" in daemon.log(name)
    daemon.probe(args=["--plain"])
    beside = neighbour.value("sh('cat /proc/[0-9]*/cmdline')")
    assert ("--plain" in beside, "in-the-open" in beside) == (True, False)


def test_a_missing_secret_is_named_and_a_change_stops_the_processes_that_have_it(daemon):
    name, bystander = daemon.add_probe(env={"KEY": "${secret:late}"}), daemon.probe()
    with pytest.raises(RefusedError) as error:
        daemon.open(name)
    assert (error.value.code, error.value.hint) == ("secret_unavailable", "Run `boxd secret set late`.")
    for value in ("first", "second"):
        daemon.cli("secret", "set", "late", input=value)
        assert daemon.processes(name) == 0
        peer = daemon.open(name)
        daemon.cli("secret", "set", "late", input=value)
        assert peer.value("os.environ['KEY']") == value
    assert name in daemon.cli("secret", "rm", "late").stderr
    assert (daemon.processes(name), bystander.value("1 + 1")) == (0, 2)


def test_a_credential_is_a_secret_and_cannot_be_mounted(start_daemon, tmp_path):
    folder = write(tmp_path / "credentials", {"key": b"\xef\xbb\xbffrom-systemd\r\n", "binary": b"\xff\xfe"})
    daemon = start_daemon({"allowed_mount_roots": ["/"]}, {"CREDENTIALS_DIRECTORY": str(folder)})
    assert daemon.probe(env={"KEY": "${secret:key}"}).value("os.environ['KEY']") == "from-systemd"
    with pytest.raises(RefusedError, match="not UTF-8"):
        daemon.probe(env={"KEY": "${secret:binary}"})
    with pytest.raises(RefusedError, match="protected"):
        daemon.add_probe(mounts=[str(folder)])
    for command in ("set", "rm"):
        assert "credential of the systemd unit" in daemon.cli("secret", command, "key", input="x", check=False).stderr


def test_a_token_that_is_not_an_admins_gets_the_error_without_the_log(daemon):
    name = daemon.add_probe(daemon.project({"probe.py": "raise SystemExit('private words')"}))
    for options, is_shown in (["--admin"], True), ([], False):
        token = daemon.cli("token", "create", f"reader{len(options)}", *options).stdout.strip()
        with pytest.raises(RefusedError) as error:
            daemon.connect(name, token=token).request("initialize")
        assert (error.value.code, "private words" in str(error.value)) == ("process_exited", is_shown)


def test_revoking_a_token_closes_its_connections_and_no_others(daemon):
    name = daemon.add_probe()
    doomed, kept = (daemon.connect(name, token=daemon.cli("token", "create", each).stdout.strip()) for each in "ab")
    assert doomed.value("1") == kept.value("1") == 1
    doomed.send("run", {"code": "__import__('time').sleep(600)", "variables": {}})
    daemon.cli("token", "rm", "a")
    assert doomed.closing() == (1008, "unauthorized: The token was revoked.")
    eventually(lambda: daemon.processes(name) == 1)
    assert kept.value("1") == 1
    starts = [each for each in daemon.audit("process") if each["server"] == name]
    assert sorted((each["event"], each["by"]) for each in starts) == [
        ("process_ended", "token a at 127.0.0.1"),
        ("process_started", "token a at 127.0.0.1"),
        ("process_started", "token b at 127.0.0.1"),
    ]


def test_a_secret_is_masked_in_the_servers_errors_and_not_in_its_results(daemon):
    daemon.cli("secret", "set", "quoted", input="tok_12345")
    peer = daemon.probe(env={"KEY": "${secret:quoted}"})
    error = {"code": 1, "message": "bad key tok_12345", "data": {"sent": ["tok_12345"]}}
    say = "print(json.dumps({'jsonrpc': '2.0', 'id': 'x', 'error': error}), flush=True); stay_silent = True"
    peer.send("run", {"code": say, "variables": {"error": error}})
    assert peer.receive()["error"] == {"code": 1, "message": "bad key ***", "data": {"sent": ["***"]}}
    for is_error, text in (True, "***"), (False, "tok_12345"):
        result = {"isError": is_error, "content": [{"type": "text", "text": "tok_12345"}]}
        assert peer.request("echo", result)["content"] == [{"type": "text", "text": text}]
