"""A server whose parser differs from boxd's is sent no call that has not been counted."""

import pytest

from tests.support.harness import RefusedError
from tests.support.stage import HELLO

pytestmark = pytest.mark.backend_independent

PARAMS = '"params": {"code": "result = dict(line=last_line)", "variables": {}}'
TWO_METHODS = f'{{"jsonrpc": "2.0", "id": 2, "method": "tools/call", "method": "run", {PARAMS}}}'
RESPELT = '{"jsonrpc": "2.0", "id": 3, "method": "echo", "Method": "tools/call"}'


def test_a_message_with_two_methods_is_written_anew_or_counted(start_daemon):
    daemon = start_daemon({"listen": "127.0.0.1:0"})
    name = daemon.add_probe()
    daemon.request("PATCH", f"/v1/servers/{name}", {"trusted": True})
    daemon.request("PUT", "/v1/agents/bot", {"mode": "auto", "limits": {"calls_per_minute": 1}})
    token = daemon.request("POST", "/v1/tokens", {"name": "bot", "agent": "bot"})["token"]

    peer = daemon.connect(name, token=token)
    peer.request("tools/call", {"name": "say", "arguments": {"text": "a"}})
    with pytest.raises(RefusedError, match="rate_limited"):
        peer.request("tools/call", {"name": "say", "arguments": {"text": "a"}})
    peer.socket.send(TWO_METHODS)
    assert "tools/call" not in peer.receive()["result"]["line"]

    path = f"/v1/servers/{name}/mcp?agent=bot"
    opened = daemon.http.post(path, json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO})
    headers = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"], "Content-Type": "application/json"}
    reply = daemon.http.post(path, content=TWO_METHODS, headers=headers).text
    assert ("last_line" in reply, "tools/call" in reply) == (True, False)
    assert "rate_limited" in daemon.http.post(path, content=RESPELT, headers=headers).text
