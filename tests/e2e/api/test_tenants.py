"""Shares of connections and HTTP sessions, and agents' own limits. With no engine, a call that is let in fails."""

import contextlib
import json
import signal
import socket

import httpx2
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from boxd.protocol.versions import ENVELOPE, MODERN
from tests.support.harness import Peer, RefusedError, eventually
from tests.support.stage import HELLO

OPENING = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}


def call(number, **params):
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": {"name": "tool", **params}}


@pytest.fixture
def platform(start_daemon):
    daemon = start_daemon({"listen": "127.0.0.1:0", "limits": {"max_connections": 4, "max_http_sessions": 4}})
    daemon.add({"command": "server", "sharing": "shared"}, "s")
    for name in ("hog", "quiet", "a", "b", "c"):
        daemon.request("PUT", f"/v1/agents/{name}", {"mode": "auto"})
    return daemon


def make_token(daemon, scope):
    return daemon.request("POST", "/v1/tokens", {"name": scope, "scope": scope})["token"]


def is_open(peer):
    return peer.socket.ping().wait(10) and peer.socket.close_code is None


def test_only_the_agent_that_hogs_connections_is_refused_and_an_admin_always_gets_in(platform):
    use, admin = make_token(platform, "use"), make_token(platform, "admin")
    sockets = contextlib.ExitStack()

    def open_as(agent):
        address = f"ws://{platform.tcp}/v1/servers/s/ws?token={use}&agent={agent}"
        return Peer(sockets.enter_context(connect(address, proxy=None)))

    def get(path, token):
        return httpx2.get(f"http://{platform.tcp}{path}", headers={"Authorization": f"Bearer {token}"}, trust_env=False)

    hogs = [open_as("hog") for _ in range(4)]
    with pytest.raises(InvalidStatus) as refusal:
        open_as("hog")
    assert b"the agent 'hog' has 4" in refusal.value.response.body
    assert get("/v1/servers?agent=hog", use).status_code == 503

    others = [open_as(name) for name in ("quiet", "a", "b")]
    for hog in hogs[:3]:
        code, reason = hog.closing()
        assert (code, reason.startswith("capacity: It gave way")) == (1013, True)
    assert get("/v1/calls?agent=hog", admin).status_code == 200
    assert is_open(platform.connect("s", token=admin))
    assert hogs[3].closing()[0] == 1013
    # Nobody has to give way to its second.
    assert all(map(is_open, [platform.connect("s", token=admin), *others]))
    sockets.close()


def test_http_sessions_that_are_never_deleted_cost_only_their_own_agent(platform):
    def open_as(agent):
        return platform.http.post(f"/v1/agents/{agent}/mcp", json=OPENING)

    def ping(agent, opened):
        headers = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
        body = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
        return platform.http.post(f"/v1/agents/{agent}/mcp", json=body, headers=headers).status_code

    quiet = open_as("quiet")
    hogs = [open_as("hog") for _ in range(4)]
    assert [each.status_code for each in hogs] == [200, 200, 200, 503]
    assert open_as("a").status_code == 200
    assert [ping("quiet", quiet), *(ping("hog", each) for each in hogs[:3])] == [200, 404, 200, 200]


def test_an_agents_own_limits_hold_on_every_route_and_apply_live(platform):
    token = platform.request("POST", "/v1/tokens", {"name": "own", "scope": "use", "agent": "hog"})["token"]
    peer = platform.connect("s", token=token)
    session = platform.http.post("/v1/agents/hog/mcp", json=OPENING).headers["Mcp-Session-Id"]
    platform.cli("agent", "set", "hog", "--calls-per-minute", "2")

    peer.socket.send(json.dumps([call(1), call(2), call(3)]))
    codes = {reply["id"]: reply["error"]["data"]["code"] for reply in (peer.receive() for _ in range(3))}
    assert [number for number, code in codes.items() if code == "rate_limited"] == [3]

    modern = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "tool"}
    for path, headers in (
        ("/v1/servers/s/mcp?agent=hog", modern),
        ("/v1/agents/hog/mcp", modern),
        ("/v1/agents/hog/mcp", {"Mcp-Session-Id": session}),
    ):
        reply = platform.http.post(path, json=call(4, _meta=ENVELOPE), headers=headers)
        assert (reply.status_code, reply.json()["error"]["data"]["code"]) == (200, "rate_limited")
    reply = platform.http.post("/v1/tools/call?agent=hog", json={"name": "tool"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (429, "rate_limited")
    assert 0 < int(reply.headers["Retry-After"]) <= 60
    assert platform.http.post("/v1/tools/call?agent=quiet", json={"name": "tool"}).status_code != 429

    platform.cli("agent", "set", "hog", "--calls-per-minute", "none", "--max-connections", "1")
    with pytest.raises(RefusedError) as error:
        peer.request("tools/call", {"name": "tool"})
    assert error.value.code != "rate_limited"
    with pytest.raises(InvalidStatus) as refusal:
        platform.connect("s", token=token)
    assert b"its limits.max_connections is 1" in refusal.value.response.body

    platform.cli("agent", "set", "hog", "--disable-tool", "s:x", "--enable-tool", "s:y")
    assert "max_connections=1 s:only(y) s:not(x)" in platform.cli("agent", "ls").stdout


def open_socket(daemon):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(60)
    client.connect(str(daemon.socket))
    return client


@pytest.mark.parametrize("path", ["/v1/tools/call", "/v1/mcp", "/v1/tokens"])
def test_a_client_that_hangs_up_in_its_body_leaves_no_traceback(platform, path):
    head = "Host: localhost\r\nContent-Type: application/json\r\nAccept: */*\r\nContent-Length: 100"
    with open_socket(platform) as client:
        client.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{{".encode())
        eventually(lambda: platform.metrics()["boxd_connections"] > 1)

    platform.stop()
    assert "Traceback" not in platform.output.read_text()


def test_each_of_a_burst_of_requests_is_answered_although_they_are_parsed_in_turns(platform):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(open_socket(platform)) for _ in range(100)]
        # The daemon has taken all the connections by the time that it answers a later one.
        platform.request("GET", "/healthz")
        platform.process.send_signal(signal.SIGSTOP)
        for client in clients:
            client.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        platform.process.send_signal(signal.SIGCONT)

        assert {client.recv(15) for client in clients} == {b"HTTP/1.1 200 OK"}
