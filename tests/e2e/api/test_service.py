"""What an operator relies on and that needs no sandbox: secrets at rest, TLS, the audit log, limits, durability."""

import itertools
import json
import os
import socket
import ssl
import threading
import time

import httpx2
import pytest
import trustme
from websockets.sync.client import connect

from tests.support.harness import RefusedError, eventually


def holding(daemon, text):
    return [path for path in daemon.home.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_secret_is_kept_for_the_daemon_alone_and_is_gone_once_replaced_or_removed(daemon):
    daemon.cli("secret", "set", "key", input="first-value")
    assert (
        "no secret named other yet"
        in daemon.cli("add", "user", "-e", "A=${secret:key}${secret:other}", "--", "x").stderr
    )
    (file,) = holding(daemon, "first-value")
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    (listed,) = json.loads(daemon.cli("secret", "ls", "--json").stdout)
    assert listed | {"updated_at": 0} == {"name": "key", "source": "stored", "updated_at": 0, "servers": ["user"]}
    daemon.cli("secret", "set", "key", input="second-value")
    assert holding(daemon, "first-value") == []
    daemon.cli("secret", "rm", "key")
    assert holding(daemon, "second-value") == []


@pytest.mark.parametrize(
    ("words", "given", "said"),
    [
        (["key", "hunter2"], "x", "history"),
        (["key=hunter2"], "x", "history"),
        (["a b"], "hunter2", "not a secret's name"),
        (["key"], "\n", "empty"),
        (["key"], "hunter2\0", "not UTF-8 text"),
        (["key"], "hunter2" * 20_000, "longer than 128000 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_secret_is_refused_without_being_shown(daemon, words, given, said):
    done = daemon.cli("secret", "set", *words, input=given, check=False)
    assert (done.returncode, said in done.stderr, "hunter2" in done.stderr) == (1, True, False)


def test_a_metrics_token_reads_metrics_and_nothing_else(daemon):
    def status(path, *options):
        token = daemon.cli("token", "create", f"t{len(daemon.audit())}", *options).stdout.strip()
        return httpx2.get(
            f"http://{daemon.tcp}{path}", headers={"Authorization": f"Bearer {token}"}, trust_env=False
        ).status_code

    assert [status("/metrics", "--metrics"), status("/metrics", "--admin"), status("/metrics")] == [200, 200, 403]
    assert status("/v1/servers", "--metrics") == 403
    assert "contradicts" in daemon.cli("token", "create", "both", "--admin", "--metrics", check=False).stderr


def test_revoking_a_token_ends_its_streams_and_it_may_revoke_itself(daemon):
    name, token = daemon.add({"command": "x"}), daemon.cli("token", "create", "own", "--admin").stdout.strip()
    with httpx2.Client(
        base_url=f"http://{daemon.tcp}", headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60
    ) as client:
        with client.stream("GET", f"/v1/servers/{name}/logs?follow=true") as stream:
            assert client.delete("/v1/tokens/own").status_code == 204
            assert json.loads(stream.read())["error"]["message"] == "The token was revoked."
        assert client.get("/v1/servers").status_code == 401


def test_tls_serves_requests_and_relays_and_a_reload_takes_a_new_certificate_only_if_it_is_good(start_daemon, tmp_path):
    files = {"cert_file": str(tmp_path / "cert.pem"), "key_file": str(tmp_path / "key.pem")}

    def issue():
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(files["cert_file"])
        certificate.private_key_pem.write_to_path(files["key_file"])
        authority.cert_pem.write_to_path(ca := tmp_path / f"ca{len(os.listdir(tmp_path))}.pem")
        return ca

    def ls(ca, scheme="https"):
        env = {"BOXD_URL": f"{scheme}://{daemon.tcp}", "BOXD_TOKEN": token, "SSL_CERT_FILE": str(ca)}
        done = daemon.cli("ls", env=env, check=False)
        return done.stdout + done.stderr

    first = issue()
    daemon = start_daemon({"listen": "127.0.0.1:0", "tls": files, "allowed_mount_roots": [str(tmp_path)]})
    name, token = daemon.add({"command": "x"}), daemon.cli("token", "create", "use").stdout.strip()
    assert name in ls(first)
    assert "write https://" in ls(first, "http")
    trusting = ssl.create_default_context(cafile=first)
    with connect(f"wss://{daemon.tcp}/v1/servers/{name}/ws?token={token}", ssl=trusting, proxy=None) as relay:
        relay.send('{"jsonrpc": "2.0", "id": 7, "method": "ping"}')
        assert json.loads(relay.recv(60))["id"] == 7
    with pytest.raises(RefusedError, match="protected"):
        daemon.add({"command": "x", "box": {"mounts": [str(tmp_path)]}})

    trustme.CA().private_key_pem.write_to_path(files["key_file"])
    assert "not a certificate and its key" in daemon.cli("reload", check=False).stderr
    assert name in ls(first)
    second = issue()
    daemon.cli("reload")
    assert name in ls(second)
    assert "SSL_CERT_FILE" in ls(first)
    assert daemon.reload(listen="127.0.0.1:0") == {"needs_restart": ["tls"]}
    assert name in ls(second)


def test_a_daemon_that_cannot_read_its_certificate_does_not_start(home):
    home.configure(listen="127.0.0.1:0", tls={"cert_file": "/missing.pem", "key_file": "/missing.pem"})
    assert "tls.cert_file: cannot read /missing.pem" in home.cli("serve", check=False, timeout=60).stderr


def test_the_audit_log_tells_who_did_what_and_the_daemons_log_has_it_as_json(start_daemon):
    daemon = start_daemon({"listen": "127.0.0.1:0", "log_format": "json"})
    daemon.cli("add", "a", "-e", "KEY=hunter2", "--", "x", "--password=hunter2")
    daemon.cli("edit", "a", "--network", "a.test,b.test", "--cpus", 1)
    daemon.cli("secret", "set", "key", input="hunter2")
    daemon.cli("add", "b", "--mount", "/usr", "--", "x", check=False)
    token = daemon.cli("token", "create", "bot").stdout.strip()
    for secret in (token, "boxd_hunter2"):
        httpx2.delete(
            f"http://{daemon.tcp}/v1/servers/a%0a%1b[2J?token=hunter2",
            headers={"Authorization": f"Bearer {secret}"},
            trust_env=False,
        )
    for command in (("token", "rm", "bot"), ("reload",), ("rm", "a")):
        daemon.cli(*command)

    entries, me = json.loads(daemon.cli("audit", "--json").stdout), f"uid {os.geteuid()}"
    assert [(each["event"], each["by"]) for each in entries] == [
        ("daemon_started", "daemon"),
        *(
            (event, me)
            for event in ("server_added", "server_edited", "secret_set", "mount_not_allowed", "token_created")
        ),
        ("forbidden", "token bot at 127.0.0.1"),
        ("unauthorized", "127.0.0.1"),
        *((event, me) for event in ("token_revoked", "policy_reloaded", "server_removed")),
    ]
    assert (entries[2]["keys"], entries[2]["network"]) == ("box.network, box.cpus", "a.test, b.test")
    assert entries[7]["request"] == "DELETE /v1/servers/a"
    assert len(daemon.cli("audit", "--kind", "refusal", "-n", 2).stdout.splitlines()) == 3
    lines = [json.loads(line) for line in daemon.output.read_text().splitlines()]
    assert [line["event"] for line in lines if "event" in line] == [each["event"] for each in entries]
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    assert not any(private in json.dumps([entries, lines]) for private in ("hunter2", token))


def test_a_body_past_the_limit_is_refused_before_it_is_sent_and_a_silent_client_is_hung_up_on(daemon):
    host, port = daemon.tcp.split(":")
    with socket.create_connection((host, port), 60) as silent, socket.socket(socket.AF_UNIX) as eager:
        silent.sendall(b"GET /healthz HTTP/1.1\r\n")
        eager.settimeout(60)
        eager.connect(str(daemon.socket))
        eager.sendall(b"PUT /v1/servers/a HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999999\r\n\r\n")
        assert eager.recv(12) == b"HTTP/1.1 413"
        assert silent.recv(1) == b""


def test_every_write_that_was_acknowledged_survives_kill_9(start_daemon):
    daemon, acknowledged = start_daemon(), set()

    def write():
        try:
            for number in itertools.count(len(acknowledged) + 1):
                name = f"n{number}-{daemon.process.pid}"
                match number % 3:
                    case 0:
                        daemon.add({"command": "x", "args": ["y" * 9000]}, name)
                    case 1:
                        daemon.request("POST", "/v1/secrets", {"name": name, "value": name})
                    case 2:
                        daemon.request("POST", "/v1/tokens", {"name": name})
                acknowledged.add(name)
        except httpx2.TransportError:
            pass

    for _ in range(3):
        enough = len(acknowledged) + 10
        (writer := threading.Thread(target=write)).start()
        eventually(lambda enough=enough: len(acknowledged) > enough)
        daemon.process.kill()
        writer.join()
        daemon.process.wait()
        daemon.start()
        found = {
            each["name"]
            for kind in ("servers", "secrets", "tokens")
            for each in daemon.request("GET", f"/v1/{kind}")[kind]
        }
        assert acknowledged <= found


def test_a_reload_without_the_file_keeps_the_policy(start_daemon):
    daemon = start_daemon({"profiles": {"default": {"locked": ["network"]}}})
    (daemon.home / "boxd.toml").unlink()
    assert "No such file" in daemon.cli("reload", check=False).stderr
    with pytest.raises(RefusedError, match="locks it"):
        daemon.add({"command": "server", "box": {"network": "on"}})


def test_an_idle_connection_is_kept_for_longer_than_http_clients_keep_theirs(daemon):
    began = time.monotonic()
    with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as replies:
        link.connect(str(daemon.socket))
        link.sendall(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
        assert replies.read().startswith(b"HTTP/1.1 200")
    assert time.monotonic() - began > 9
