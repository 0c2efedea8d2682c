"""Keeping servers, through the routes and through `Box`."""

import json
import re
import subprocess
import sys

import pytest

from boxd.client import Box, BoxError, box_client

pytestmark = pytest.mark.anyio

SPEC = {"command": "uvx", "args": ["tool"], "env": {"KEY": "hunter2", "OTHER": "2"}, "box": {"network": "on"}}


async def test_servers_are_saved_changed_listed_and_removed(daemon):
    async with Box(daemon.url) as box:
        saved = await box.put("検索", SPEC)
        assert saved["env"] == {"KEY": "<hidden>", "OTHER": "<hidden>"}
        changed = await box.patch("検索", {"env": {"OTHER": None}, "box": {"network": None, "cpus": 1}})
        assert (list(changed["env"]), changed["box"], changed["args"]) == (["KEY"], {"cpus": 1}, ["tool"])
        assert await box.get("検索") in await box.servers()
        await box.remove("検索")
        with pytest.raises(BoxError) as error:
            await box.get("検索")
    assert (error.value.code, error.value.phase) == ("not_found", "policy")


async def test_an_agent_is_patched_and_its_token_is_made_and_revoked(daemon):
    box = Box(daemon.url)
    for name in ("mine", "other"):
        await box.put(name, SPEC)
    await box.put_agent("acme", {"servers": {"mine": {"env": {"KEY": "own-key"}}, "other": {}}})
    await box.patch_agent("acme", {"servers": {"other": None}})
    assert (await box.get_agent("acme"))["servers"].keys() == {"mine"}
    assert (await box.get_agent("acme"))["servers"]["mine"]["env"] == {"KEY": "<hidden>"}
    tenant = Box(f"http://{daemon.tcp}", token=await box.create_token("tenant", agent="acme"))
    assert [server["name"] for server in await tenant.servers()] == ["mine"]
    await box.remove_token("tenant")
    with pytest.raises(BoxError) as error:
        await tenant.servers()
    assert error.value.code == "unauthorized"


async def test_a_saved_server_outlives_kill_9(start_daemon):
    daemon = start_daemon()
    await Box(daemon.url).put("kept", SPEC)
    daemon.process.kill()
    daemon.process.wait()
    assert (await Box(daemon.start().url).get("kept"))["box"] == SPEC["box"]


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b'{"command": "x", "box": {"memory_mb": "lots"}}', 400, "invalid_spec"),
        (b'{"command": "x", "box": {"memory_mb": 999999}}', 403, "profile_violation"),
        (b'{"command": "x", "box": {"mounts": ["/etc"]}}', 403, "mount_not_allowed"),
        (b'{"command": "x", "\\ud800": 1}', 400, "invalid_spec"),
        (b'{"command": ', 400, "invalid_spec"),
        (b"[" * 100_000, 400, "invalid_spec"),
        (b" " * (2 << 20), 413, "message_too_large"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("method", ["PUT", "PATCH"])
def test_bad_input_gets_a_whole_error_and_changes_nothing(daemon, method, body, status, code):
    path = f"/v1/servers/{daemon.add(SPEC)}"
    before = daemon.request("GET", path)
    reply = daemon.http.request(method, path, content=body)
    error = reply.json()["error"]
    keys = [key for key in error if key not in ("advice", "fixes")]  # Only some errors have typed fixes.
    assert (reply.status_code, error["code"], keys) == (
        status,
        code,
        ["code", "phase", "message", "hint", "log"],
    )
    assert error["hint"]
    assert daemon.request("GET", path) == before


def test_the_frameworks_own_refusals_have_the_same_shape(daemon):
    requests = [("GET", "/nowhere"), ("DELETE", "/healthz"), ("GET", "/v1/servers/x/logs?tail=many")]
    codes = [daemon.http.request(*request).json()["error"]["code"] for request in requests]
    assert codes == ["not_found", "invalid_request", "invalid_request"]


def test_openapi_describes_the_spec_and_every_reference_in_it_resolves(daemon):
    document = daemon.request("GET", "/openapi.json")
    schemas = document["components"]["schemas"]
    assert "host_path" in schemas["BoxOptions"]["properties"]
    assert {"/v1/servers/{name}/ws", "/v1/servers/{name}/prepare", "/v1/sessions"} <= document["paths"].keys()
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) <= schemas.keys()


@pytest.mark.parametrize(
    ("server", "code"),
    [
        ("missing", "not_found"),
        ("a/b", "invalid_spec"),
        ({"command": "x", "warm": 1}, "invalid_spec"),
        ({"command": "x", "enabled": False}, "disabled"),
        ({"command": "x"}, "backend_unavailable"),
    ],
    ids=str,
)
async def test_box_client_raises_a_plain_box_error(daemon, server, code):
    with pytest.raises(BoxError) as error:
        async with box_client(server, url=daemon.url):
            pytest.fail("it yielded")
    assert error.value.code == code


def test_without_an_engine_the_daemon_is_alive_and_not_ready(daemon):
    assert daemon.http.get("/healthz").status_code == 200
    reply = daemon.http.get("/readyz")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "backend_unavailable")


async def test_the_client_finds_the_daemon_by_its_environment(daemon, monkeypatch, tmp_path):
    token = daemon.request("POST", "/v1/tokens", {"name": "env"})["token"]
    monkeypatch.delenv("BOXD_URL", raising=False)
    monkeypatch.setenv("BOXD_HOME", str(daemon.home))
    expected = await Box().servers()
    monkeypatch.setenv("BOXD_URL", f"unix://{tmp_path}/boxd.sock")
    with pytest.raises(BoxError, match="boxd serve"):
        await Box().servers()
    assert not list(tmp_path.iterdir())  # An address that was named is never given a daemon.
    monkeypatch.setenv("BOXD_URL", f"http://{daemon.tcp}/")
    monkeypatch.setenv("BOXD_TOKEN", token)
    assert len(await Box().servers()) == len(expected)
    with pytest.raises(BoxError, match="needs a token"):
        await Box(f"http://localhost:{daemon.tcp.split(':')[1]}").servers()


def test_importing_the_client_loads_nothing_heavy():
    code = "import sys, boxd.client; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "websockets" in loaded
    assert not loaded & {"docker", "fastapi", "starlette", "uvicorn", "mcp", "pydantic"}


def test_an_agent_is_saved_changed_and_unbound_when_its_server_goes(daemon):
    first, second = (daemon.add({"command": "server"}) for _ in range(2))

    def bindings():
        return daemon.request("GET", "/v1/agents/bot")["servers"]

    daemon.cli("agent", "set", "bot", "--server", first, "--env", f"{first}:KEY", env={"KEY": "hunter2"})
    daemon.cli("agent", "set", "bot", "--server", second)
    assert bindings() == {first: {"enabled": False, "env": {"KEY": "<hidden>"}}, second: {"enabled": True, "env": {}}}
    daemon.request("PATCH", "/v1/agents/bot", {"servers": {first: {"enabled": True}, second: None}})
    daemon.stop()
    daemon.start()
    assert bindings() == {first: {"enabled": True, "env": {"KEY": "<hidden>"}}}
    assert f"{first}:KEY" in daemon.cli("agent", "ls").stdout
    daemon.cli("rm", first)
    daemon.add({"command": "another"}, first)
    assert bindings() == {}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("agent set a --server nothing", "no saved server named 'nothing'"),
        ("agent set a --env KEY=hunter2", "which server"),
        ("agent set a --env bound:9=hunter2", "a variable's name"),
        ("agent set a --header bound:Key:hunter2", "in `env`"),
        ("agent set a/b", "not a valid name"),
        ("agent rm nobody", "no agent named"),
        ("token create t --agent nobody", "no agent named"),
        ("token create t --agent nobody --admin", "cannot be tied"),
    ],
)
def test_a_bad_agent_is_refused_with_the_reason(daemon, line, said):
    daemon.add({"command": "server"}, "bound")
    done = daemon.cli(*line.split(), check=False)
    assert (done.returncode, said in done.stderr, "hunter2" in done.stderr) == (1, True, False)
