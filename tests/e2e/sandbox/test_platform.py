"""The catalog with real servers: their tools in every format, and the example of a chat back end."""

import contextlib
import json
import subprocess
import sys

import pytest

from tests.support.harness import REPOSITORY, bubblewrap_only, engine
from tests.support.images import PYTHON_IMAGE
from tests.support.providers import PROVIDERS, check_result, check_tools
from tests.support.stage import catalog, names, serving

pytestmark = [pytest.mark.timeout(900), pytest.mark.backend_independent, pytest.mark.integration]

EXAMPLES = REPOSITORY / "examples"
PATIENT = {"startup_timeout_sec": 800}
REAL = {
    "time": "uvx mcp-server-time==2026.10.19",
    "git": "uvx mcp-server-git==2026.10.19",
    "fetch": "uvx mcp-server-fetch==2026.10.24",
    "excel": "uvx excel-mcp-server==2.2.2 stdio",
    "duckduckgo": "uvx duckduckgo-mcp-server==0.7.0",
    "everything": "npx -y @modelcontextprotocol/server-everything@2026.8.31",
    "filesystem": "npx -y @modelcontextprotocol/server-filesystem@2026.8.31",
    "memory": "npx -y @modelcontextprotocol/server-memory@2026.8.31",
    "thinking": "npx -y @modelcontextprotocol/server-sequential-thinking@2026.8.31",
    "playwright": "npx -y @playwright/mcp@0.0.86",
    "notion": "npx -y @notionhq/notion-mcp-server@2.5.2",
}
CALLS = {
    "openai": lambda name, given: {"id": "1", "function": {"name": name, "arguments": json.dumps(given)}},
    "openai-responses": lambda name, given: {"call_id": "1", "name": name, "arguments": json.dumps(given)},
    "anthropic": lambda name, given: {"type": "tool_use", "id": "1", "name": name, "input": given},
    "gemini": lambda name, given: {"functionCall": {"name": name, "args": given}},
    "gemini-parameters": lambda name, given: {"name": name, "args": given},
}


@bubblewrap_only
def test_the_tools_and_results_of_real_servers_keep_each_providers_rules(start_daemon):
    daemon = start_daemon()
    for name, line in REAL.items():
        daemon.add({"command": line.split()[0], "args": line.split()[1:], "box": PATIENT}, name)
    found = catalog(daemon, wait=800)
    assert found["warnings"] == ["everything: 1 of its tools can only be run as tasks, which the catalog does not do."]
    assert [each["name"] for each in found["servers"] if not each["tools"]] == []
    print(f"{len(found['tools'])} tools of {len(REAL)} servers")
    # This caller cannot answer questions, so its own process of `everything` lacks the tool that asks them.
    daemon.request("POST", "/v1/tools/call", {"name": "mcp__everything__get_tiny_image"})
    all_names = {tool["name"] for tool in found["tools"]}
    found = catalog(daemon, wait=800)
    assert all_names - {tool["name"] for tool in found["tools"]} == {"mcp__everything__trigger_elicitation_request"}

    for provider in PROVIDERS:
        schemas = check_tools(provider, catalog(daemon, format=provider)["tools"])
        for tool in found["tools"]:
            assert len((schemas[tool["name"]] or {}).get("properties", ())) == len(
                tool["inputSchema"].get("properties", ())
            )
        for name, given, said in (
            ("mcp__time__get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00"),
            ("mcp__time__get_current_time", {"timezone": "Nowhere"}, "rror"),
            ("mcp__everything__get_tiny_image", {}, "image/png"),
            ("mcp__everything__get_structured_content", {"location": "Chicago"}, "temperature"),
            ("mcp__everything__get_resource_links", {"count": 1}, "demo://"),
        ):
            result = daemon.request("POST", f"/v1/tools/call?format={provider}", CALLS[provider](name, given))
            check_result(provider, result)
            assert said in json.dumps(result)
    assert names(daemon) == [tool["name"] for tool in found["tools"]]


def test_the_chat_example_runs_tools_of_a_python_a_node_and_a_remote_server(start_daemon, host_address):
    config = {
        "listen": f"{host_address}:0",
        "allowed_hosts": ["host.docker.internal"],
        "allowed_mount_roots": [str(EXAMPLES)],
    }
    daemon = start_daemon(config)
    with serving(EXAMPLES / "chat/units.py") as url:
        for line in (
            "add notes --startup-timeout 800 -- python examples/notes/server.py",
            "add dice --startup-timeout 800 -- node examples/dice/index.js",
            f"add units --url {url}",
            "agent set chat --server notes --server dice --server units",
        ):
            daemon.cli(*line.split(), cwd=REPOSITORY)
        token = daemon.cli("token", "create", "chat", "--agent", "chat").stdout.strip()
        printed = (in_a_container if daemon.backend == "docker" else on_the_host)(daemon, token)

    turns = {turn["provider"]: turn for turn in map(json.loads, printed.splitlines())}
    assert list(turns) == ["openai", "anthropic", "gemini"]
    tools = ["mcp__dice__roll", "mcp__notes__add_note", "mcp__notes__read_notes", "mcp__units__to_miles"]
    results = {
        "openai": turns["openai"]["messages"],
        "anthropic": turns["anthropic"]["messages"][0]["content"],
        "gemini": turns["gemini"]["messages"][0]["parts"],
    }
    texts = {
        "openai": lambda result: result["content"],
        "anthropic": lambda result: result["content"][0]["text"],
        "gemini": lambda result: result["functionResponse"]["response"]["output"],
    }
    for provider, turn in turns.items():
        assert list(check_tools(provider, turn["tools"])) == tools
        for result in results[provider]:
            check_result(provider, result)
        note, roll, miles = map(texts[provider], results[provider])
        assert ("buy milk" in note, int(roll) in range(1, 7), miles) == (True, True, "26.22")


def on_the_host(daemon, token):
    env = {"BOXD_URL": f"http://{daemon.tcp}", "BOXD_TOKEN": token}
    return subprocess.check_output([sys.executable, EXAMPLES / "chat/backend.py"], env=env, text=True)


def in_a_container(daemon, token):
    env = {"BOXD_URL": f"http://host.docker.internal:{daemon.tcp.partition(':')[2]}", "BOXD_TOKEN": token}
    with contextlib.closing(engine()) as client:
        image, _ = client.images.build(path=str(EXAMPLES / "chat"), buildargs={"BASE": PYTHON_IMAGE}, rm=True)
        try:
            hosts = {"host.docker.internal": "host-gateway"}
            return client.containers.run(image, environment=env, extra_hosts=hosts, remove=True, use_config_proxy=False)
        finally:
            client.images.remove(image.id)
