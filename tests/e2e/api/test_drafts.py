"""Reading a pasted config, and the details of saved servers."""

import json

import pytest

from tests.support.harness import RefusedError, write
from tests.support.stage import over_tcp


def read(daemon, servers, **options):
    text = servers if isinstance(servers, str) else json.dumps({"mcpServers": servers})
    found = daemon.request("POST", "/v1/drafts/read", {"text": text, **options})["servers"]
    return {each["name"]: each for each in found}


def test_a_pasted_config_gets_nothing_of_the_daemons_variables_or_files(start_daemon):
    daemon = start_daemon(env={"DAEMONS_KEY": "private-value"})
    folder = write(daemon.root, {".env": "KEY=private-value"})
    servers = {
        "env": {"command": "x", "env": {"KEY": "${env:DAEMONS_KEY}"}},
        "fallback": {"command": "x", "args": ["${DAEMONS_KEY:-usual}"]},
        "docker": {"command": "docker", "args": ["run", "-i", "-e", "DAEMONS_KEY", "image"]},
        "header": {"url": "https://a.example.test/mcp", "bearer_token_env_var": "DAEMONS_KEY"},
        "file": {"command": "x", "env": {"KEY": f"${{file:{folder}/.env}}"}},
        "envFile": {"command": "x", "envFile": ".env"},
    }
    found = read(daemon, servers, workspace=str(folder))
    assert "private-value" not in json.dumps(found)
    assert found["fallback"]["spec"]["args"] == ["usual"]
    assert [found[name]["variables"] for name in ("env", "header", "docker")] == [["DAEMONS_KEY"]] * 3
    assert all("reads no file" in found[name]["error"]["message"] for name in ("file", "envFile"))
    found = read(daemon, servers, values={"DAEMONS_KEY": "given"})
    assert (found["env"]["spec"]["env"], found["docker"]["spec"]["env"]) == ({"KEY": "given"}, {"DAEMONS_KEY": "given"})
    assert found["header"]["asks"] == ["It would send DAEMONS_KEY to https://a.example.test/mcp."]
    assert daemon.request("GET", "/v1/servers") == {"servers": []}


@pytest.mark.parametrize(
    "text",
    [
        '{"mcpServers": {"time": {"command": "uvx", "args": ["t"]}}}',
        '\ufeff{\r\n// mine\r\n"servers": {"time": {"type": "stdio", "command": "uvx", "args": ["t",],},},}',
        '"time": {"command": "uvx", "args": ["t"]}',
        '[mcp_servers.time]\ncommand = "uvx"\nargs = ["t"]',
    ],
)
def test_each_clients_shape_gives_the_same_spec(daemon, text):
    assert read(daemon, text)["time"]["spec"] == {
        "command": "uvx",
        "args": ["t"],
        "env": {},
        "box": {"network": "deny"},
    }


def test_what_cannot_be_told_or_must_be_agreed_to_is_said(daemon):
    servers = {
        "unit": {"command": "x", "timeout": 2000},
        "relative": {"command": "python3", "args": ["./server.py"]},
        "secret": {"command": "x", "env": {"KEY": "${secret:prod}"}},
        "outside": {"command": "x", "box": {"mounts": ["/etc"]}},
    }
    found = read(daemon, servers)
    assert found["unit"]["error"]["hint"] == "Choose the client that it is from."
    assert found["relative"]["error"]["hint"].startswith("Give the folder")
    assert found["secret"]["asks"] == ["It would be given the stored secret ${secret:prod}."]
    assert found["outside"]["error"]["code"] == "mount_not_allowed"
    assert read(daemon, servers, client="gemini")["unit"]["spec"]["tool_timeout_sec"] == 2
    with pytest.raises(RefusedError, match="has no servers"):
        read(daemon, "{}")


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "KEY=${secret:prod} x"},
        {"command": "x ${secret:prod}"},
        {"command": "docker run -e A=${secret:prod} image"},
        {"command": "x $''{sec''ret:prod}"},
        {"command": "cmd", "args": ["/c", 'x $""{secret:prod}']},
        {"command": "x ${input:hidden}"},
        {"command": "x", "args": ["${secret:prod}"], "env": {"KEY": "${secret:prod}"}},
    ],
)
def test_no_spelling_gets_a_stored_secret_without_asking(daemon, entry):
    text = json.dumps({"servers": {"sly": entry}, "inputs": [{"id": "hidden", "default": "${secret:prod}"}]})
    assert read(daemon, text)["sly"]["asks"] == ["It would be given the stored secret ${secret:prod}."]
    refused = daemon.cli("import", "-", input=text, check=False)
    assert (refused.returncode, "It names the stored secret" in refused.stdout) == (1, True)


def test_details_are_an_admins_and_tell_of_a_server_that_the_policy_now_refuses(start_daemon):
    daemon = start_daemon({"listen": "127.0.0.1:0"})
    daemon.add_probe(network=["a.example.test"])

    def status():
        return daemon.request("GET", "/v1/servers?details=true")["servers"][0]["status"]

    assert (status()["state"], status()["tools"], status()["sandbox"]["network"]) == (
        "stopped",
        None,
        ["a.example.test"],
    )
    with over_tcp(daemon, daemon.cli("token", "create", "use").stdout.strip()) as client:
        assert client.get("/v1/servers?details=true").json()["servers"][0]["status"] == {"processes": 0}
    daemon.reload(listen="127.0.0.1:0", allowed_mount_roots=[])
    assert (status()["state"], status()["sandbox"], status()["error"]["code"]) == ("failed", None, "mount_not_allowed")


def preview(daemon, spec, **fields):
    body = {"name": "entry", "spec": spec, "data_directory": "/data/entry", **fields}
    return daemon.request("POST", "/v1/drafts/preview", body)


def test_a_preview_names_the_roots_that_an_entry_needs_and_grants_none(daemon, tmp_path):
    docs = str(write(tmp_path / "docs", {"a": ""}))
    spec = {"command": "x", "args": ["https://a.test"], "box": {"mounts": [docs]}}
    proposal = preview(daemon, spec)["proposal"]
    assert (proposal["roots"], list(proposal["hosts"])) == ([docs], ["a.test"])
    with pytest.raises(RefusedError, match="outside allowed_mount_roots"):
        daemon.add(spec)


def test_a_preview_is_held_to_protected_paths_and_to_the_rules(daemon):
    assert preview(daemon, {"command": "x", "box": {"mounts": ["/etc"]}})["error"]["code"] == "mount_not_allowed"
    online = {"command": "x", "box": {"profile": "network"}}
    rules = {"denied_hosts": ["a.test"]}
    assert preview(daemon, online, rules=rules)["proposal"]["must_deny_network"]
    assert "but denies a.test" in preview(daemon, online, rules=rules, check_only=True)["error"]["message"]
    assert preview(daemon, {"url": "https://a.test/mcp", "box": {}})["error"]["code"] == "invalid_request"
    with pytest.raises(RefusedError, match="denied_hosts"):
        preview(daemon, online, rules={"denied_hosts": ["no host"]})
