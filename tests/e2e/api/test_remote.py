"""Remote servers, which here are the SDK's own on loopback."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from boxd.client import box_client
from tests.support import mocks
from tests.support.harness import PROBE, RefusedError, eventually, write
from tests.support.routes import Socket
from tests.support.stage import Talker, catalog, free_port, over_tcp, run, said, serving

FAR = PROBE.with_name("far.py")
KEY = {"Authorization": "Bearer good-key"}


@pytest.fixture(scope="module")
def url():
    with serving(FAR, "streamable") as address:
        yield address


def error_of(daemon, spec):
    return catalog(daemon, servers=daemon.add(spec))["servers"][0]["error"]


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["streamable", "legacy", "sse"])
async def test_a_remote_server_is_on_every_route(daemon, kind):
    daemon.cli("secret", "set", "far", input="good-secret")
    with serving(FAR, kind) as address:
        daemon.cli("add", kind, "--url", address, "--header", "Authorization: Bearer ${secret:far}")
        sent = said(run(daemon, f"mcp__{kind}__sent", {"region": "東京"}))
        assert sent["authorization"] == "Bearer good-secret"
        assert (sent.get("mcp-protocol-version") == "2026-07-28", "mcp-param-region" in sent) == (
            kind == "streamable",
        ) * 2
        assert "sent" in daemon.cli("test", kind).stdout
        assert daemon.prepare(kind) == []
        progress = []

        async def on_progress(done, total, message):
            progress.append(done)

        async with over_tcp(daemon, daemon.cli("token", "create", kind).stdout.strip(), httpx2.AsyncClient) as http:
            for mode in ("legacy", "auto"):
                over_http = streamable_http_client(f"http://{daemon.tcp}/v1/servers/{kind}/mcp", http_client=http)
                for transport in (box_client(kind, url=daemon.url), over_http):
                    async with Client(transport, mode=mode) as client:
                        assert not (await client.call_tool("sent", {}, progress_callback=on_progress)).is_error
        assert progress == [1] * 4
        assert len(said_text(run(daemon, f"mcp__{kind}__large", {"size": 3 << 20}))) == 3 << 20
    seen = [daemon.request("GET", f"/v1/servers/{kind}"), daemon.log(kind), daemon.audit(), daemon.output.read_text()]
    assert "good-secret" not in json.dumps(seen)


def said_text(result):
    return result["content"][0]["text"]


def test_headers_are_write_only_and_an_agents_own_replace_them(daemon, url):
    name = daemon.add({"mode": "http", "extra_args": {"url": url, "headers": KEY, "timeout": 10}})
    shown = daemon.request("GET", f"/v1/servers/{name}")
    assert shown["headers"] == {"Authorization": "<hidden>"}
    daemon.request("PUT", f"/v1/servers/{name}", shown)
    daemon.cli("agent", "set", "tenant", "--header", f"{name}:authorization: Bearer good ${{secret:x}}")
    keys = [said(run(daemon, f"mcp__{name}__sent", **query))["authorization"] for query in ({}, {"agent": "tenant"})]
    assert keys == ["Bearer good-key", "Bearer good ${secret:x}"]
    assert "in `headers`" in daemon.cli("agent", "set", "tenant", "--env", f"{name}:KEY=a", check=False).stderr


def test_only_an_admin_adds_one_and_a_profile_bounds_it(start_daemon, url):
    profiles = {"bounded": {"ceilings": {"network": ["*.example.test"]}}}
    daemon = start_daemon({"listen": "127.0.0.1:0", "profiles": profiles})
    with over_tcp(daemon, daemon.cli("token", "create", "use").stdout.strip()) as http:
        assert {
            http.put("/v1/servers/a", json={"url": url}).status_code,
            http.post("/v1/servers", json={"url": url}).status_code,
        } == {403}
    for profile in ("offline", "bounded"):
        with pytest.raises(RefusedError, match="beyond the network"):
            daemon.add({"url": url, "box": {"profile": profile}})
    assert daemon.add({"url": "https://mcp.example.test/", "enabled": False, "box": {"profile": "bounded"}})


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"url": "ftp://a.test/hunter2"}, "must be an address"),
        ({"url": "https://me:hunter2@a.test"}, "must not hold a login"),
        ({"url": "https://a.test", "command": "x"}, "command: a server with a url"),
        ({"url": "https://a.test", "box": {"network": "off"}}, "box.network: a server with a url"),
        ({"url": "https://a.test", "headers": {"A": "hunter2\r\nB: c"}}, "one line of ASCII"),
        ({"url": "https://a.test", "headers": {"A b": "hunter2"}}, "a header's name"),
        ({"url": "https://a.test", "mode": "stdio"}, "mode: must be"),
        ({"command": "x", "headers": {"A": "hunter2"}}, "for a server with a url"),
    ],
)
def test_a_bad_spec_is_refused_without_its_values(daemon, spec, said):
    with pytest.raises(RefusedError, match=said) as error:
        daemon.add(spec)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("status", [302, 307])
def test_headers_follow_a_redirect_within_the_origin_and_to_no_other(daemon, status):
    class Redirecting(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append((self.path, self.headers["X-Key"]))
            self.send_response(307 if self.path == "/first" else status)
            self.send_header("Location", "/second" if self.path == "/first" else f"http://localhost:{elsewhere.port}/")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    seen = []
    with mocks.echo() as elsewhere, ThreadingHTTPServer(("127.0.0.1", 0), Redirecting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        error = error_of(daemon, {"url": f"http://127.0.0.1:{server.server_port}/first", "headers": {"X-Key": "k"}})
        server.shutdown()
    assert (error["code"], "an address at http://localhost" in error["message"]) == ("remote_failed", True)
    assert (seen, elsewhere.seen) == ([("/first", "k"), ("/second", "k")], [])


def test_a_wrong_key_a_wrong_path_and_a_closed_port_are_told_apart(daemon, url):
    assert "refused the credentials" in error_of(daemon, {"url": url})["message"]
    assert "HTTP 404" in error_of(daemon, {"url": f"{url}x?key=hunter2", "headers": KEY})["message"]
    assert "failed" in error_of(daemon, {"url": f"http://127.0.0.1:{free_port()}/?key=hunter2"})["message"]
    assert "hunter2" not in daemon.output.read_text() + json.dumps(daemon.audit())


def test_a_reply_past_the_limit_fails_and_the_next_call_works(start_daemon, url):
    daemon = start_daemon({"limits": {"max_message_mb": 1}})
    name = daemon.add({"url": url, "headers": KEY})
    for size in (600_000, 3_000_000):
        with pytest.raises(RefusedError, match="max_message_mb"):
            run(daemon, f"mcp__{name}__large", {"size": size})
        assert said_text(run(daemon, f"mcp__{name}__large", {"size": 1})) == "x"


@pytest.mark.parametrize("kind", ["legacy", "sse"])
def test_after_the_remote_server_restarts_a_new_session_is_opened(daemon, kind):
    name = daemon.add({"url": f"http://127.0.0.1:{(port := free_port())}/mcp", "headers": KEY})
    body = {"name": f"mcp__{name}__large", "arguments": {"size": 1}}
    for _ in range(2):
        with serving(FAR, kind, port=port):
            eventually(lambda: daemon.http.post("/v1/tools/call", json=body).status_code == 200)


@pytest.mark.parametrize("kind", ["streamable", "sse"])
def test_one_clients_refused_request_fails_no_other_call(daemon, kind):
    with serving(FAR, kind) as address, ThreadPoolExecutor() as pool:
        name = daemon.add({"url": address, "headers": KEY, "sharing": "shared"})
        run(daemon, f"mcp__{name}__large", {"size": 1})
        slow = pool.submit(run, daemon, f"mcp__{name}__large", {"size": 1, "seconds": 3})
        refused = daemon.http.post(
            "/v1/tools/call", json={"name": f"mcp__{name}__large", "arguments": {"x": "x" * (5 << 20)}}
        )
        assert refused.json()["error"]["code"] == "remote_failed"
        assert (said_text(slow.result()), daemon.log(name).count("started")) == ("x", 1)


def test_an_argument_is_still_mirrored_in_a_header_after_an_idle_stop(daemon, url):
    name = daemon.add({"url": url, "headers": KEY, "sharing": "shared", "idle_timeout_sec": 0.2})
    (talker := Talker(daemon.connect(name), "modern")).ask("tools/list", {})
    eventually(lambda: daemon.processes(name) == 0)
    assert talker.call("sent", region="eu")["mcp-param-region"] == "eu"


def test_import_saves_a_remote_entry_and_asks_before_it_sends_a_variable(daemon, url, tmp_path):
    entry = {"type": "http", "url": url, "headers": {"Authorization": "Bearer ${env:FAR_KEY}"}}
    file = write(tmp_path, {"mcp.json": json.dumps({"mcpServers": {"pasted": entry}})}) / "mcp.json"
    env = {"FAR_KEY": "good-own"}
    assert "would send FAR_KEY" in "".join(outputs(daemon.cli("import", file, env=env, input="", check=False)))
    daemon.cli("import", file, "--yes", env=env)
    assert said(run(daemon, "mcp__pasted__sent"))["authorization"] == "Bearer good-own"
    exported = daemon.cli("export", "pasted", "--specs").stdout
    assert json.loads(exported)["mcpServers"]["pasted"]["headers"] == {
        "Authorization": "${env:PASTED__HEADERS__AUTHORIZATION}"
    }


def outputs(done):
    return done.stdout, done.stderr


def reply_to(route, request_id):
    while not (replies := [each for each in route.events if each.get("id") == request_id]):
        route.events.append(json.loads(route.receive()))
    return replies[0]


@pytest.mark.integration
@pytest.mark.parametrize(("kind", "sharing"), [("legacy", "per_client"), ("sse", "shared")])
def test_a_call_outlasts_a_new_header_and_not_a_changed_key(daemon, kind, sharing):
    with serving(FAR, kind) as address:
        name = daemon.add({"url": address, "headers": KEY, "sharing": sharing})
        route = Socket(daemon, name).greet()

        def begin_a_call(seconds):
            call = route.request("tools/call", {"name": "large", "arguments": {"size": 1, "seconds": seconds}})
            route.send(call)
            assert "result" in route.call("sent")
            return call["id"]

        finishing = begin_a_call(1)
        daemon.request("PATCH", f"/v1/servers/{name}", {"headers": {"X-More": "added"}})
        assert said(route.call("sent")["result"])["x-more"] == "added"
        assert "result" in reply_to(route, finishing)

        stopped = begin_a_call(600)
        daemon.request("PATCH", f"/v1/servers/{name}", {"headers": {"Authorization": "Bearer good-other"}})
        assert reply_to(route, stopped)["error"]["data"]["code"] == "stopped"
