"""Edits and frozen servers, on the real routes. tests/unit/edits has the cases."""

import contextlib

import pytest

from boxd.errors import TOOL_DISABLED
from tests.support.harness import RefusedError, eventually
from tests.support.routes import Http, Run, Socket
from tests.support.stage import add_stage, run, said

pytestmark = pytest.mark.backend_independent

TOOLS_CHANGED = "notifications/tools/list_changed"


def who(route):
    return said(route.call("who")["result"])


def test_boxd_run_goes_on_through_a_switch_and_a_new_process(daemon):
    name = add_stage(daemon)
    with contextlib.closing(Run(daemon, name)) as route:
        first = who(route.greet())
        daemon.cli("disable", name, "give")
        route.wait_for(TOOLS_CHANGED)
        assert "give" not in route.tools()
        assert who(route) == first

        held = route.request("tools/call", {"name": "hold", "arguments": {}})
        route.send(held)
        who(route)
        daemon.cli("edit", name, "--env", "KEY=added")
        assert who(route)["key"] == "added"
        assert daemon.processes(name) == 2
        route.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": held["id"]}})
        eventually(lambda: daemon.processes(name) == 1)


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
def test_a_bindings_switches_hold_on_the_routes_of_one_server(daemon, sharing):
    name = add_stage(daemon, sharing=sharing)
    agent = f"for-{name}"
    daemon.request("PUT", f"/v1/agents/{agent}", {"servers": {name: {"enabled_tools": ["who", "give"]}}})
    path = f"/v1/servers/{name}/mcp?agent={agent}"
    routes = [Http(daemon, path).greet(), Http(daemon, path, "modern")]
    before = [who(route) for route in routes]

    daemon.request("PATCH", f"/v1/agents/{agent}", {"servers": {name: {"disabled_tools": ["give"]}}})
    for route in routes:
        assert list(route.tools()) == ["who"]
        assert route.call("give")["error"]["data"] == TOOL_DISABLED
    assert [who(route) for route in routes] == before
    assert "result" in Socket(daemon, name).greet().call("give", content=[])
    daemon.request("DELETE", f"/v1/agents/{agent}")


@pytest.mark.integration
def test_a_stopped_process_is_reported_and_replaced(daemon):
    name = daemon.add_probe()
    daemon.request("PATCH", f"/v1/servers/{name}", {"sharing": "shared", "tool_timeout_sec": 2})
    assert run(daemon, f"mcp__{name}__say", {"text": "hi"})["isError"] is False
    peer = daemon.connect(name)
    code = "sys.stderr.write('stopping\\n'); sys.stderr.flush(); os.kill(os.getpid(), 19)"
    peer.send("run", {"code": code, "variables": {}})
    eventually(lambda: "stopping" in daemon.log(name))
    with pytest.raises(RefusedError):
        run(daemon, f"mcp__{name}__say", {"text": "hi"})

    assert peer.receive()["error"]["data"]["code"] == "server_frozen"
    assert "was frozen" in daemon.log(name)
    assert "server_frozen" in [each.get("code") for each in daemon.audit("process") if each.get("server") == name]
    servers = daemon.request("GET", "/v1/servers?details=true")["servers"]
    (status,) = [each["status"] for each in servers if each["name"] == name]
    assert (status["state"], status["error"]["code"]) == ("failed", "server_frozen")
    assert peer.value("1") == 1
