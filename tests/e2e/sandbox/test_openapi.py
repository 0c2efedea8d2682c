"""A real daemon's replies are as its OpenAPI document says, and have no key that the document lacks."""

import json

import jsonschema
import pytest

from boxd.protocol.versions import ENVELOPE, MODERN
from tests.support.bundles import bundle
from tests.support.harness import PATIENCE_SEC, bubblewrap_only, eventually
from tests.support.mcp_registry import mcp_registry, server_json
from tests.support.openapi import CheckedClient
from tests.support.protected import approve, protected_server
from tests.support.published import API_KEY, NAME, npm, remote
from tests.support.stage import HELLO, add_changing, over_tcp, tool

# The replies are the same on each backend, and on Docker the route that builds the image would really build it.
pytestmark = bubblewrap_only

CONFIG = {"listen": "127.0.0.1:0", "history": {"contents": True}}


def use_access_routes(api, daemon):
    api.request("POST", "/v1/secrets", {"name": "key", "value": "a secret value"}, status=201)
    assert api.request("GET", "/v1/secrets")["secrets"]
    api.request("DELETE", "/v1/secrets/key", status=204)

    token = api.request("POST", "/v1/tokens", {"name": "user"}, status=201)["token"]
    assert api.request("GET", "/v1/tokens")["tokens"]
    with over_tcp(daemon, token) as http:
        assert api.request("GET", "/v1/servers", http=http)["servers"]
        api.request("GET", "/v1/tokens", http=http, status=403)
        api.request("POST", "/v1/bundles", bundle(), http=http, status=403)
    api.request("DELETE", "/v1/tokens/user", status=204)

    link = api.request("POST", "/v1/console/links", status=201)
    signed_in = api.request("POST", "/v1/console/sign-in", {"code": link["url"].partition("#code=")[2]})
    with over_tcp(daemon, signed_in["token"]) as http:
        api.request("POST", "/v1/console/sign-out", http=http, status=204)


def use_server_routes(api, daemon):
    far = {"url": "http://localhost:1/mcp", "headers": {"Authorization": "${secret:missing}"}, "enabled": False}
    assert api.request("PUT", "/v1/servers/far", far, status=201)["status"]["notices"]
    api.request("PUT", "/v1/servers/far", far)
    api.request("PATCH", "/v1/servers/far", {"tool_timeout_sec": 5, "disabled_tools": ["a"]})
    assert api.request("POST", "/v1/servers/far/prepare", status=409)["error"]["fixes"]
    api.request("POST", "/v1/servers?label=unsaved", {"command": "true"}, status=201)

    name = daemon.add_probe(network="deny", mounts=[str(daemon.project())])
    assert api.request("POST", f"/v1/servers/{name}/prepare")[-1] == {"event": "done"}
    daemon.open(name).attempt("__import__('socket').getaddrinfo('refused.test', 443)")
    eventually(lambda: api.request("GET", f"/v1/servers/{name}")["status"].get("refused"))
    assert any("notice" in entry for entry in api.request("GET", f"/v1/servers/{name}/logs")["logs"])
    api.first_line(f"/v1/servers/{name}/logs?follow=true")
    assert api.request("GET", "/v1/sessions")["sessions"]
    assert api.request("GET", "/v1/servers?details=true")["servers"]

    daemon.open(name).run("open(os.environ['HOME'] + '/note', 'w').write('kept')")
    assert len(api.request("GET", f"/v1/servers/{name}/files")) == 2
    assert api.request("GET", f"/v1/servers/{name}/files/content?path=note") == "kept"

    api.request("POST", f"/v1/servers/{name}/update")
    api.request("POST", f"/v1/servers/{name}/restart")
    api.request("DELETE", f"/v1/servers/{name}", status=204)


def use_catalog_routes(api, name, offer):
    for format_name in ("mcp", "openai", "openai-responses", "anthropic", "gemini", "gemini-parameters"):
        assert api.request("GET", f"/v1/tools?format={format_name}&servers={name}&wait={PATIENCE_SEC}")["tools"]

    who = f"mcp__{name}__who"
    calls = {
        "mcp": {"name": who},
        "openai": {"id": "1", "type": "function", "function": {"name": who, "arguments": "{}"}},
        "openai-responses": {"type": "function_call", "call_id": "1", "name": who, "arguments": "{}"},
        "anthropic": {"type": "tool_use", "id": "1", "name": who, "input": {}},
        "gemini": {"functionCall": {"id": "1", "name": who, "args": {}}},
    }
    for format_name, call in calls.items():
        api.request("POST", f"/v1/tools/call?format={format_name}", call)
    api.request("POST", "/v1/tools/call", {"name": "unknown"}, status=404)
    assert "result" in api.request("GET", "/v1/calls")["calls"][0]

    offer(tool("who", description="Changed."), tool("new"))
    assert api.request("POST", f"/v1/servers/{name}/discover")["held"]
    assert api.request("GET", f"/v1/tools?servers={name}")["notices"]
    assert api.request("GET", f"/v1/servers/{name}/trust")["changes"]
    assert api.request("POST", f"/v1/servers/{name}/trust")["changes"]


def use_agent_and_mcp_routes(api, name):
    agent = {"servers": {name: {"env": {"KEY": "a key"}}, "far": {"headers": {"X-Key": "a key"}}}}
    api.request("PUT", "/v1/agents/one", agent, status=201)
    api.request("PATCH", "/v1/agents/one", {"servers": {name: {"env": None}}})
    api.request("GET", "/v1/agents/one")
    assert api.request("GET", "/v1/agents")["agents"]

    accept = {"Accept": "application/json, text/event-stream"}
    modern = accept | {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/list"}
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": ENVELOPE}}
    greeting = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    for url in (f"/v1/servers/{name}/mcp", f"/v1/mcp?servers={name}", "/v1/agents/one/mcp"):
        api.request("POST", url, listing, headers=modern)
        api.request("POST", url, greeting, headers=accept)
        assert "jsonrpc" in api.request("POST", url, listing, headers=accept, status=400)
    api.request("DELETE", "/v1/agents/one", status=204)


def use_draft_routes(api, daemon, name):
    spec = api.request("GET", f"/v1/drafts/from/{name}")
    assert api.request("POST", f"/v1/drafts/test?like={name}", spec)[-1]["tools"]
    assert api.request("POST", "/v1/drafts/test", {"command": "false"})[-1]["event"] == "error"
    text = '{"mcpServers": {"good": {"command": "true"}, "far": {"url": "https://far.test/mcp"}, "bad": {}}}'
    assert len(api.request("POST", "/v1/drafts/read", {"text": text})["servers"]) == 3

    assert api.request("POST", "/v1/drafts/dependencies", {"spec": {"command": "true"}}) == {"dependencies": []}

    entry = {"name": "entry", "data_directory": str(daemon.root / "data")}
    box = {"mounts": [str(daemon.project())]}
    preview = api.request("POST", "/v1/drafts/preview", entry | {"spec": {"command": "true", "box": box}})
    assert preview["proposal"]["given_mounts"]
    assert api.request("POST", "/v1/drafts/preview", entry | {"spec": {"box": {}}})["error"]


def use_login_routes(api):
    with protected_server() as far:
        api.request("PUT", "/v1/servers/protected", {"url": far.url}, status=201)
        path = "/v1/servers/protected/login"
        on_the_page, posted, cancelled = [api.request("POST", path, status=201) for _ in range(3)]
        assert "logged in" in api.request("GET", approve(on_the_page["url"]))
        api.request("POST", f"/v1/logins/{posted['id']}/finish", {"callback_url": approve(posted["url"])})
        assert api.request("GET", f"/v1/logins/{posted['id']}")["done"]
        api.request("DELETE", f"/v1/logins/{cancelled['id']}", status=204)
        assert api.request("GET", path)["scopes"]
        assert api.request("GET", "/v1/logins")["logins"]
        api.request("DELETE", path)
        api.request("DELETE", "/v1/servers/protected", status=204)


def use_list_routes(api):
    exported = api.request("GET", "/v1/export")
    assert api.request("POST", "/v1/apply", exported | {"agents": {"listed": {"mode": "auto"}}})["changes"][0]["fields"]
    api.request("GET", "/v1/damage")
    api.request("POST", "/v1/daemon/restore", status=409)


def use_registry_routes(api, daemon):
    variable = {"name": "KEY", "isSecret": True}
    package = {"registryType": "npm", "identifier": "time", "version": "1.0.0", "environmentVariables": [variable]}
    with mcp_registry(server_json("com.example/time", packages=[package])) as registry:
        daemon.reload(**CONFIG, **registry.config)
        for url in ("search?words=time", "versions?name=com.example/time", "entry?name=com.example/time"):
            registry.is_down = False
            assert api.request("GET", f"/v1/registry/{url}")["stale"] is None
            registry.is_down = True
            assert api.request("GET", f"/v1/registry/{url}&refresh=true")["stale"]
        daemon.reload(**CONFIG)


def use_install_routes(api, daemon):
    local = {"server_json": json.dumps(npm(env=[API_KEY]))}
    assert api.request("POST", "/v1/installs/preview", {"source": local})["missing"]
    assert api.request("POST", "/v1/installs/preview", {"source": local, "answers": {"API_KEY": "a key"}})["proposal"]

    with protected_server() as far, mcp_registry(remote(far.url)) as registry:
        daemon.reload(**CONFIG, **registry.config)
        assert api.request("POST", "/v1/installs", {"source": {"registry": NAME}}, status=201)["origin"]
        registry.add(remote(far.url, "2.0.0"))
        assert api.request("GET", "/v1/installs/versions")["servers"]
        assert api.request("GET", "/v1/servers/notes")["status"]["newer_version"]
        assert api.request("POST", "/v1/servers/notes/upgrade/preview")["remote"]
        assert api.request("POST", "/v1/servers/notes/upgrade")[-1]["is_switched"]
        daemon.reload(**CONFIG)


def use_daemon_routes(api):
    for url in ("/healthz", "/readyz", "/metrics", "/v1/daemon"):
        api.request("GET", url)
    api.request("POST", "/v1/bundles", bundle())
    api.request("POST", "/v1/image/build")
    api.request("POST", "/v1/daemon/reload")
    api.request("POST", "/v1/daemon/gc?unsaved_days=0")
    assert {entry["kind"] for entry in api.request("GET", "/v1/audit")["audit"]} == {"change", "process", "refusal"}
    api.request("POST", "/v1/daemon/shutdown", status=204)


def test_the_reply_of_every_route_is_as_described(start_daemon):
    daemon = start_daemon(CONFIG)
    api = CheckedClient(daemon)
    name, offer = add_changing(daemon, tool("who"), warm=1)

    use_access_routes(api, daemon)
    use_server_routes(api, daemon)
    use_catalog_routes(api, name, offer)
    use_agent_and_mcp_routes(api, name)
    use_draft_routes(api, daemon, name)
    use_login_routes(api)
    use_list_routes(api)
    use_registry_routes(api, daemon)
    use_install_routes(api, daemon)
    use_daemon_routes(api)

    assert api.operations.keys() - api.succeeded == {
        ("GET", "/v1/servers/{name}/ws"),
        ("GET", "/v1/servers/{name}/shell"),
        ("POST", "/v1/daemon/restore"),
    }


def test_a_key_that_the_document_lacks_is_noticed(daemon):
    api = CheckedClient(daemon)
    server = {"name": "a", "enabled": True, "status": {"processes": 0, "surprise": 1}}
    with pytest.raises(jsonschema.ValidationError, match="surprise"):
        api.validate(server, {"$ref": "#/components/schemas/ServerJson"})
