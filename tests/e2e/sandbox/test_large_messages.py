"""Large messages on each route, and the bound on all that waits in the daemon."""

import contextlib
import json
import socket
import zlib

import httpx2
import pytest
from websockets.exceptions import ConnectionClosed

from boxd.protocol.messages import request
from boxd.protocol.versions import ENVELOPE, MODERN
from tests.support.harness import PATIENCE_SEC, PROBE, bubblewrap_only, eventually
from tests.support.stage import HELLO

pytestmark = [bubblewrap_only, pytest.mark.backend_independent]

BULKY = PROBE.with_name("bulky.py")
MANY = {"a": [[]] * 100_001}


def add_bulky(daemon, **spec):
    project = daemon.project({"bulky.py": BULKY.read_bytes()})
    return daemon.add({"command": "python3", "args": ["bulky.py"], "box": {"host_path": str(project)}, **spec})


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def greeted(peer):
    peer.request("initialize", HELLO)
    return peer


def over_a_websocket(daemon, name):
    peer = greeted(daemon.connect(name))
    return lambda params: peer.request("tools/call", params)


def in_a_session(daemon, name):
    path = f"/v1/servers/{name}/mcp"
    session = daemon.http.post(path, json=request(0, "initialize", HELLO)).headers["mcp-session-id"]
    return lambda params: post(daemon, path, params, {"mcp-session-id": session})


def in_single_requests(daemon, name):
    def ask(params):
        headers = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": params["name"]}
        return post(daemon, f"/v1/servers/{name}/mcp", params | {"_meta": ENVELOPE}, headers)

    return ask


def post(daemon, path, params, headers):
    response = daemon.http.post(path, json=request(1, "tools/call", params), headers=headers)
    if response.headers["content-type"] == "application/json":
        return response.json()["result"]
    return list(httpx2.EventSource(response))[-1].json()["result"]


def cut_offs(daemon):
    return [entry["message"] for entry in daemon.audit("refusal") if "max_buffer_mb" in entry["message"]]


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
def test_many_tiny_values_pass_both_ways_on_each_of_a_servers_routes(daemon, sharing):
    name = add_bulky(daemon, sharing=sharing, disabled_tools=["flood"])
    checksum = str(zlib.crc32(json.dumps(MANY).encode()))
    for route in (over_a_websocket, in_a_session, in_single_requests):
        ask = route(daemon, name)
        assert ask(call("make", shape="arrays", size=300_000))["structuredContent"] == MANY
        assert ask(call("checksum", **MANY))["content"][0]["text"] == checksum


def test_the_tenant_that_fills_the_buffers_is_cut_off_and_told_why(start_daemon):
    daemon = start_daemon({"listen": "127.0.0.1:0", "limits": {"max_message_mb": 8, "max_buffer_mb": 32}})
    name = add_bulky(daemon)
    token = daemon.cli("token", "create", "greedy").stdout.strip()
    quiet = greeted(daemon.connect(name))

    # Each sends most of a message, and never its end.
    start = b'{"jsonrpc":"2.0","id":1,"method":"a","params":{"a":"' + b"x" * 7 * 2**20
    senders = [daemon.connect(name, token) for _ in range(3)]
    for sender in senders:
        sender.socket.socket.sendall(b"\x81\xff" + (8 * 2**20).to_bytes(8) + bytes(4) + start)
    host, port = daemon.tcp.split(":")
    head = f"POST /v1/servers/{name}/mcp?token={token} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {8 * 2**20}\r\n\r\n"
    with socket.create_connection((host, int(port)), PATIENCE_SEC) as poster:
        poster.sendall(head.encode() + start + b"x" * 2**19)
        eventually(lambda: daemon.metrics()["boxd_buffer_bytes"] > 28 * 2**20)
        assert not cut_offs(daemon)

        # This alone is larger than each of those, and still its tenant holds less.
        assert len(quiet.request("tools/call", call("make", shape="text", size=8_000_000))["structuredContent"]["a"])
        assert poster.recv(100).startswith(b"HTTP/1.1 503")

    assert all("the token 'greedy' held the most" in message for message in cut_offs(daemon))
    for sender in senders:
        with contextlib.suppress(ConnectionClosed):
            sender.close()
    eventually(lambda: daemon.metrics()["boxd_buffer_bytes"] == 0)


def test_a_websocket_that_is_cut_off_is_closed_with_the_reason(start_daemon):
    daemon = start_daemon({"limits": {"max_message_mb": 1, "max_buffer_mb": 4}})
    name = add_bulky(daemon, sharing="shared")
    start = b'{"jsonrpc":"2.0","id":1,"method":"a","params":{"a":"'
    senders = [daemon.connect(name) for _ in range(4)]
    for sender, size in zip(senders, (1_900_000, 900_000, 900_000, 900_000), strict=True):
        sender.socket.socket.sendall(b"\x81\xff" + (2**21).to_bytes(8) + bytes(4) + start + b"x" * size)

    code, reason = senders[0].closing()
    assert code == 1013
    assert "max_buffer_mb" in reason
    assert len(cut_offs(daemon)) == 1
