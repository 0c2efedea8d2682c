"""A real config, wrapped, and then used as its editor would."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from tests.support.harness import REPOSITORY, engine_setting, write

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600), pytest.mark.backend_independent]

CONFIG = """{
  // The usual four, and one of my own.
  "mcpServers": {
    "files": {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-filesystem", "USER/My Documents"]},
    "git": {"command": "uvx", "args": ["mcp-server-git", "--repository", "USER/code/site"]},
    "memory": {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-memory"]},
    "time": {"command": "uvx", "args": ["mcp-server-time"]},
    "notes": {"command": "python", "args": ["USER/code/notes/server.py"], "env": {"LEVEL": "private-value"}},
    "tickets": {"url": "https://tickets.example.com/mcp"},
  },
}
"""


@contextlib.asynccontextmanager
async def server(config, name, user):
    """Started as an editor would: from its own entry, with a bare environment."""
    entry = json.loads(
        next(line for line in config.read_text().splitlines() if f'"{name}":' in line).split(":", 1)[1][:-1]
    )
    env = {"HOME": str(user), "PATH": "/usr/bin:/bin", "TZ": "Asia/Tokyo"} | engine_setting() | entry.pop("env", {})
    async with Client(stdio_client(StdioServerParameters(**entry, env=env, cwd="/"))) as client:
        yield client


@pytest.mark.integration
async def test_the_official_servers_and_a_local_project_do_real_work_after_wrap(home):
    user = write(
        home.root / "ada",
        {
            ".gitconfig": "[user]\nname = Ada Example\nemail = ada@example.invalid\n",
            "My Documents/old.txt": "",
            "code/site/page.txt": "text",
        },
    )
    shutil.copytree(REPOSITORY / "examples/notes", user / "code/notes")
    original = CONFIG.replace("USER", str(user))
    config = write(user, {".cursor/mcp.json": original}) / ".cursor/mcp.json"
    # Beside other tests, npm can take most of the usual time.
    home.configure(allowed_mount_roots=[], profiles={"default": {"defaults": {"startup_timeout_sec": 400}}})
    home.env |= {"GIT_CONFIG_GLOBAL": str(user / ".gitconfig")}
    git = ["git", "-C", user / "code/site"]
    subprocess.run([*git, "init", "--quiet"], check=True)

    said = home.cli("wrap", "--yes", config).stdout
    assert all(f"{name}: works" in said for name in ("files", "git", "memory", "time", "notes")), said
    assert "needs to reach" not in said
    assert config.read_text().count("private-value") == 1

    async def call(name, tool, **arguments):
        async with server(config, name, user) as client:
            result = await client.call_tool(tool, arguments)
        assert not result.is_error, result
        return result.content[0].text

    await call("files", "write_file", path=f"{user}/My Documents/new.txt", content="written")
    assert (user / "My Documents/new.txt").read_text() == "written"
    assert (user / "My Documents/new.txt").stat().st_uid == os.geteuid()

    await call("git", "git_add", repo_path=f"{user}/code/site", files=["page.txt"])
    await call("git", "git_commit", repo_path=f"{user}/code/site", message="First")
    log = subprocess.check_output([*git, "log", "--format=%an <%ae>, %cn: %s"], text=True)
    assert log == "Ada Example <ada@example.invalid>, Ada Example: First\n"

    await call("memory", "create_entities", entities=[{"name": "Tea", "entityType": "drink", "observations": []}])
    home.cli("shutdown")
    assert "Tea" in await call("memory", "read_graph")

    async with server(config, "time", user) as client:
        assert "Use 'Asia/Tokyo' as local timezone" in str((await client.list_tools()).tools[0].input_schema)
    assert json.loads(await call("time", "get_current_time", timezone="Asia/Tokyo"))["datetime"].endswith("+09:00")
    assert await call("notes", "add_note", text="hello") == "Noted: hello"

    home.cli("unwrap", config)
    assert config.read_text() == original


def test_an_entry_that_does_not_start_is_reported_with_the_way_back(daemon):
    project = daemon.project({"broken.py": "raise SystemExit('no licence file')"})
    entries = {name: {"command": "python3", "args": [f"{project}/{name}.py"]} for name in ("probe", "broken")}
    config = write(project, {"mcp.json": json.dumps({"mcpServers": entries})}) / "mcp.json"
    done = daemon.cli("wrap", config, check=False)
    assert done.returncode == 1
    assert "probe: works. Tools: 1" in done.stdout
    assert "broken: wrapped, but it does not work" in done.stdout
    assert f"boxd unwrap {config} --only broken" in done.stdout
    assert "no licence file" in done.stderr


def test_an_entry_of_vs_codes_sandbox_starts_and_sees_only_what_its_rules_allow(daemon):
    project = daemon.project()
    site = daemon.project({"open/a": "text for all", "closed/a": "text for none"})
    entry = {"command": "python3", "args": [f"{project}/probe.py", f"{site}/open", f"{site}/closed"]}
    content = {
        "servers": {"ruled": entry | {"sandboxEnabled": True}},
        "sandbox": {"filesystem": {"denyRead": ["${workspaceFolder}/closed"]}},
    }
    config = write(site, {".vscode/mcp.json": json.dumps(content)}) / ".vscode/mcp.json"
    assert "ruled: works" in daemon.cli("wrap", "--yes", config).stdout
    wrapped = json.loads(config.read_text())["servers"]["ruled"]
    assert "sandboxEnabled" not in wrapped

    options = wrapped["args"][wrapped["args"].index("--name") : wrapped["args"].index("--")]
    script = 'for folder in open closed; do cat "$0/$folder/a" >&2; echo >&2; done'
    said = daemon.cli("run", *options, "--", "sh", "-c", script, site, input="", check=False).stderr
    assert "text for all" in said
    assert "text for none" not in said


@pytest.mark.parametrize(
    ("code", "hint"), [("raise SystemExit(3)", "Its log has"), ("open('notes.db', 'w')", "`--rw`")]
)
def test_the_hint_for_an_entry_that_fails_is_printed_once(daemon, code, hint):
    project = daemon.project({"broken.py": code})
    entries = {"broken": {"command": "python3", "args": [f"{project}/broken.py"]}}
    config = write(project, {"mcp.json": json.dumps({"mcpServers": entries})}) / "mcp.json"
    done = daemon.cli("wrap", config, check=False)
    assert (done.stdout + done.stderr).count(hint) == 1
