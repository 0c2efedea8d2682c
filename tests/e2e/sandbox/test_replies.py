"""Every route answers whatever a result holds, offers only tools that can work, and records a caller's wait."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from boxd.catalog.formats import FORMATS
from tests.support.harness import RefusedError, eventually
from tests.support.routes import Http, Socket, every_route, merged, strictly
from tests.support.stage import STAGE, add_stage, catalog, names, run, said, serving, tool

pytestmark = pytest.mark.backend_independent

APPS = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
# Each is written into a result as it stands, beside what a client should get for it.
ODD = {
    r'"a\ud83d \ud83d\ude00"': "a\ufffd \U0001f600",
    '[NaN, -Infinity, "NaN"]': [None, None, "NaN"],
    "[" * 970 + "]" * 970: json.loads("[" * 97 + '"[nested too deeply]"' + "]" * 97),
    "[" * 100_000 + "]" * 100_000: json.loads("[" * 97 + '"[nested too deeply]"' + "]" * 97),
}


def members(value):
    return f'"content": [{{"type": "text", "text": "fine"}}], "structuredContent": {{"value": {value}}}'


def lists(*tools, **more):
    return {"LISTS": json.dumps({"tools": tools, **more})}


def provider_call(format_name, name, arguments):
    if format_name == "openai":
        return {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    if format_name == "openai-responses":
        return {"type": "function_call", "call_id": "1", "name": name, "arguments": json.dumps(arguments)}
    if format_name == "anthropic":
        return {"type": "tool_use", "id": "1", "name": name, "input": arguments}
    if format_name == "mcp":
        return {"name": name, "arguments": arguments}
    return {"functionCall": {"name": name, "args": arguments}}


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
def test_an_odd_result_is_answered_in_valid_json_on_every_route(start_daemon, sharing):
    daemon = start_daemon({"history": {"contents": True}})
    name = add_stage(daemon, "dual", sharing=sharing, env=lists(tool("raw")))
    for label, route in every_route(daemon, name):
        for written, expected in ODD.items():
            result = route.call("raw", members=members(written))["result"]
            assert (label, result["structuredContent"]["value"]) == (label, expected)
        assert route.call("raw", members=members("1e999"))["result"]["content"][0]["text"] == "fine"
    for format_name in FORMATS:
        for written in (*ODD, "1e999"):
            call = provider_call(format_name, f"mcp__{name}__raw", {"members": members(written)})
            reply = daemon.http.post(f"/v1/tools/call?format={format_name}", json=call)
            assert (reply.status_code, "Boxd-Error" in reply.headers) == (200, False)
            assert "fine" in json.dumps(strictly(reply.content))
    together = json.dumps({"members": members(f"[{', '.join(list(ODD)[:3])}]")})
    assert strictly(daemon.cli("call", name, "raw", together, "--json").stdout)["content"][0]["text"] == "fine"
    calls = strictly(daemon.http.get("/v1/calls").content)["calls"]
    assert [each["outcome"] for each in calls] == ["ok"] * (5 * (7 + len(FORMATS)) + 1)
    assert "was mended" in daemon.log(name)


@pytest.mark.parametrize("transport", ["json", "events", "sse"])
def test_an_odd_result_of_a_remote_server_arrives(daemon, transport):
    with serving(STAGE.with_name("lax.py"), transport) as url:
        name = daemon.add({"url": url})
        client = Socket(daemon, name).greet()
        for written, expected in ODD.items():
            assert client.call("raw", members=members(written))["result"]["structuredContent"]["value"] == expected
            assert (
                run(daemon, f"mcp__{name}__raw", {"members": members(written)})["structuredContent"]["value"]
                == expected
            )
        daemon.request("DELETE", f"/v1/servers/{name}")


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_a_tool_for_apps_reaches_only_a_client_that_hosts_them_and_each_unlisted_page_is_found(daemon, era):
    page = {"resourceUri": "ui://board/view"}
    board = tool("board", _meta={"ui": page})
    refresh = tool("refresh", _meta={"ui": page | {"visibility": ["app"]}})
    name = add_stage(daemon, env=lists(board, refresh) | {"KEY": "first"})
    assert names(daemon, servers=name) == [f"mcp__{name}__board"]
    with pytest.raises(RefusedError, match="no tool named"):
        run(daemon, f"mcp__{name}__refresh")
    plain = merged(daemon, name, era).greet()
    assert (list(plain.tools()), "error" in plain.call("refresh")) == (["board"], True)
    assert list(Socket(daemon, name).greet().tools()) == ["board", "refresh"]

    host = merged(daemon, name, era, APPS).greet()
    assert host.tools()["refresh"]["_meta"]["ui"] == refresh["_meta"]["ui"]
    assert said(host.call("refresh")["result"])["tool"] == "refresh"
    assert said(host.ask("tools/call", {"name": "refresh"})["result"])["tool"] == "refresh"
    assert host.ask("resources/read", {"uri": "ui://board/view"})["result"]["contents"][0]["text"] == "first"
    assert "error" in host.ask("resources/read", {"uri": "ui://board/other"})

    twin = add_stage(daemon, env=lists(board, refresh) | {"KEY": "second"})
    both = Http(daemon, f"/v1/mcp?servers={name},{twin}", era, APPS).greet()
    for server, text in (name, "first"), (twin, "second"):
        uri = both.tools()[f"mcp__{server}__board"]["_meta"]["ui"]["resourceUri"]
        assert uri.startswith("ui://")
        assert both.ask("resources/read", {"uri": uri})["result"]["contents"] == [{"uri": uri, "text": text}]
    assert "error" in both.ask("tools/call", {"name": "refresh"})


def test_a_tool_that_requires_tasks_is_offered_only_where_tasks_can_be_had(daemon):
    tools = [tool(support, execution={"taskSupport": support}) for support in ("required", "optional")]
    name = add_stage(daemon, env=lists(*tools))
    found = catalog(daemon, servers=name)
    assert (list(found["origins"]), "tasks" in found["warnings"][0]) == ([f"mcp__{name}__optional"], True)
    assert list(merged(daemon, name).greet().tools()) == ["optional"]
    with pytest.raises(RefusedError, match=f"boxd run {name}"):
        run(daemon, f"mcp__{name}__required")
    assert list(Socket(daemon, name).greet().tools().values()) == tools
    daemon.request("PATCH", f"/v1/servers/{name}", {"sharing": "shared"})
    assert list(Socket(daemon, name).greet().tools()) == ["optional"]


@contextlib.contextmanager
def posted(daemon, path, body, headers):
    """A request whose client hangs up at the end of the block."""
    data = json.dumps(body)
    head = "".join(f"{key}: {value}\r\n" for key, value in (headers | {"Content-Length": len(data)}).items())
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(str(daemon.socket))
        link.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{head}\r\n{data}".encode())
        yield


@pytest.mark.parametrize("way", ["relay", "shared", "own /mcp", "/v1/mcp", "modern /v1/mcp", "/v1/tools/call"])
def test_the_history_has_the_wait_for_a_server_and_a_call_that_was_given_up_meanwhile(daemon, way):
    folder = daemon.project()
    sharing = "shared" if way == "shared" else "per_client"
    name = add_stage(daemon, "modern", sharing=sharing, env={"WAIT_FOR": f"{folder}/go"}, box={"mounts": [str(folder)]})
    if way in ("relay", "shared"):
        route = Socket(daemon, name, "modern").greet()
    elif way == "own /mcp":
        route = Http(daemon, f"/v1/servers/{name}/mcp", "modern").greet()
    else:
        # The call must be what starts the server, and a merged endpoint's handshake would do so for its instructions.
        daemon.request("PATCH", f"/v1/servers/{name}", {"enabled": False})
        route = merged(daemon, name, "legacy" if way == "/v1/mcp" else "modern").greet()
        daemon.request("PATCH", f"/v1/servers/{name}", {"enabled": True})

    def calls():
        return daemon.request("GET", f"/v1/calls?server={name}")["calls"]

    first = route.request("tools/call", {"name": f"{route.prefix}who"})
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": first["id"]}}
    if isinstance(route, Socket):
        sending = contextlib.nullcontext(route.send(first))
    elif way == "/v1/tools/call":
        sending = posted(daemon, way, {"name": f"{route.prefix}who"}, {})
    else:
        sending = posted(daemon, route.path, first, route.headers(first))
    with sending:
        eventually(lambda: daemon.processes(name))
        if isinstance(route, Socket) or route.era == "legacy":
            route.exchange(cancel)
    assert [each["outcome"] for each in eventually(calls)] == ["cancelled"]

    with ThreadPoolExecutor(1) as pool:
        second = (
            pool.submit(run, daemon, f"{route.prefix}who")
            if way == "/v1/tools/call"
            else pool.submit(route.call, "who")
        )
        began = time.time()
        time.sleep(2)
        (folder / "go").touch()
        released = time.time()
        second.result()
    _, row = calls()
    assert (row["tool"], row["outcome"]) == ("who", "ok")
    # The row spans the moment of release, and starts when the call was made.
    assert began - 0.5 < row["time"] < released < row["time"] + row["duration_ms"] / 1000 + 0.01
