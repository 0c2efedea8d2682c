"""A remote server that wants a login says so on every route, and the `oauth` key can be set from the command line."""

import contextlib
import json

import pytest

from tests.support.protected import protected_server
from tests.support.routes import Http, Run, Socket, merged
from tests.support.stage import HELLO, catalog, run, said


@pytest.fixture(scope="module")
def far():
    with protected_server() as server:
        yield server


def test_the_code_and_the_command_reach_the_caller_on_every_route(daemon, far):
    name = daemon.add({"url": far.url})
    command = f"boxd login {name}"
    own = f"/v1/servers/{name}/mcp"
    call = {"name": f"mcp__{name}__whoami", "arguments": {}}

    errors = [catalog(daemon, servers=name)["servers"][0]["error"]]
    replies = []
    for route in (Socket(daemon, name), Run(daemon, name), Http(daemon, own)):
        with contextlib.closing(route):
            replies.append(route.ask("initialize", HELLO))
    for route in (Socket(daemon, name, "modern"), Http(daemon, own, "modern")):
        with contextlib.closing(route):
            replies.append(route.call("whoami"))
    assert [reply["error"]["message"].count(command) for reply in replies] == [1] * 5
    errors += [reply["error"]["data"] for reply in replies]
    result = merged(daemon, name, "modern").call("whoami")["result"]
    assert command in result["content"][0]["text"]
    errors.append(result["_meta"]["boxd/error"])
    reply = daemon.http.post("/v1/tools/call", json=call)
    assert (reply.status_code, "www-authenticate" in reply.headers) == (409, False)
    errors.append(reply.json()["error"])
    assert {(error["code"], command in error["hint"]) for error in errors} == {("login_required", True)}

    reply = daemon.http.post("/v1/tools/call?format=anthropic", json={"id": "1", "name": call["name"], "input": {}})
    assert (reply.headers["boxd-error"], command in reply.text) == ("login_required", True)
    assert daemon.cli("test", name, check=False).stderr.count(command) == 1
    assert daemon.cli("call", name, "whoami", check=False).stderr.count(command) == 1
    daemon.request("PUT", "/v1/agents/ann", {"servers": {name: {}}})
    assert f"{command} --agent ann" in daemon.http.post("/v1/tools/call?agent=ann", json=call).json()["error"]["hint"]
    assert daemon.request("GET", f"/v1/servers/{name}")["status"]["login"] == "signed_out"
    assert "in a row" not in json.dumps(daemon.log(name))


def test_client_credentials_are_set_and_edited_with_options(daemon, far):
    far.issuer.add_client("robot", "hunter22")
    client = ["--oauth-client-id", "robot", "--oauth-client-secret", "hunter22", "--oauth-grant", "client_credentials"]
    daemon.cli("add", "robot", "--url", far.url, *client, "--oauth-scope", "read")
    daemon.cli("edit", "robot", "--oauth-scope", "write")
    assert said(run(daemon, "mcp__robot__write"))["scopes"] == ["read", "write"]

    seen = [daemon.request("GET", "/v1/servers/robot"), daemon.cli("export", "--all").stdout]
    seen += [daemon.log("robot"), daemon.audit(), daemon.output.read_text()]
    assert [key for key in ("hunter22", *far.issuer.issued) if key in json.dumps(seen)] == []

    daemon.cli("edit", "robot", "--unset", "oauth.grant", "--unset", "oauth.client_secret")
    assert daemon.request("GET", "/v1/servers/robot")["oauth"] == {"client_id": "robot", "scopes": ["read", "write"]}
    daemon.cli("edit", "robot", "--unset", "oauth")
    assert "oauth" not in daemon.request("GET", "/v1/servers/robot")
