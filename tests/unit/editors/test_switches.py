"""The off switches and the denied tools that clients keep outside an entry."""

import json

import pytest

from boxd.editors.document import parse_document
from boxd.editors.entry import read_any_entry
from boxd.editors.pasted import read_pasted
from boxd.editors.variables import Variables
from boxd.errors import BoxdError
from tests.support.harness import write

SERVERS = {"a": {"command": "uvx", "args": ["a"]}, "b": {"command": "uvx", "args": ["b"]}}
CLAUDE = "site/.mcp.json"
GEMINI = "site/.gemini/settings.json"


@pytest.fixture
def specs(tmp_path, monkeypatch):
    """Writes files into a home, where SITE stands for a project, and reads the servers of one of them."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)

    def read(file, others, servers=SERVERS, workspace=None):
        files = others | {file: {"mcpServers": servers} | others.get(file, {})}
        write(tmp_path, {name: json.dumps(each).replace("SITE", f"{tmp_path}/site") for name, each in files.items()})
        document = parse_document((tmp_path / file).read_text(), tmp_path / file, workspace=workspace)
        return [read_any_entry(Variables(entry, {}.get, lambda _: True)).spec for entry in document.entries]

    return read


def enabled(specs):
    return [spec.get("enabled", True) for spec in specs]


@pytest.mark.parametrize(
    ("file", "others"),
    [
        (".claude.json", {".claude.json": {"projects": {"SITE": {"disabledMcpServers": ["a"]}}}}),
        (CLAUDE, {".claude.json": {"projects": {"SITE": {"disabledMcpServers": ["a"]}}}}),
        (CLAUDE, {".claude.json": {"projects": {"SITE": {"disabledMcpjsonServers": ["a"]}}}}),
        (CLAUDE, {"site/.claude/settings.local.json": {"disabledMcpjsonServers": ["a"]}}),
        (CLAUDE, {".claude/settings.json": {"deniedMcpServers": [{"serverName": "a"}]}}),
        (CLAUDE, {".claude/settings.json": {"deniedMcpServers": [{"serverCommand": ["uvx", "a"]}]}}),
        (CLAUDE, {".claude/settings.json": {"allowedMcpServers": [{"serverName": "b"}]}}),
        (CLAUDE, {"site/.claude/settings.json": {"permissions": {"deny": ["mcp__a", "Bash(rm *)"]}}}),
        (CLAUDE, {"site/.claude/settings.json": {"permissions": {"deny": ["mcp__a__*"]}}}),
        (CLAUDE, {"site/.claude/settings.json": {"permissions": {"deny": ["mcp__a__delete_*"]}}}),
        (GEMINI, {GEMINI: {"mcp": {"excluded": ["A"], "allowed": []}}}),
        (GEMINI, {GEMINI: {"mcp": {"allowed": ["b"]}}}),
        (GEMINI, {GEMINI: {"excludeMCPServers": ["a"]}}),
        (GEMINI, {".gemini/settings.json": {"mcp": {"excluded": ["a"]}}}),
        (GEMINI, {".gemini/mcp-server-enablement.json": {"a": {"enabled": False}, "b": {"enabled": True}}}),
    ],
)
def test_a_server_that_its_client_switches_off_is_disabled(specs, file, others):
    assert enabled(specs(file, others)) == [False, True]


def test_a_switch_holds_only_for_its_own_project_and_client(specs, tmp_path):
    projects = {
        "SITE": {"mcpServers": SERVERS, "disabledMcpServers": ["a"], "disabledMcpjsonServers": ["b"]},
        "/elsewhere": {"mcpServers": SERVERS},
    }
    users = {".claude.json": {"projects": projects}}
    assert enabled(specs(".claude.json", users, workspace="/elsewhere")) == [True, True, False, True, True, True]
    assert enabled(specs("other/.mcp.json", users)) == [True, True]
    assert enabled(specs("site/.cursor/mcp.json", users)) == [True, True]


def test_a_remote_server_is_switched_off_too(specs):
    servers = {"a": {"url": "https://a.test/mcp"}, "b": {"url": "https://b.test/mcp"}}
    settings = {".claude/settings.json": {"deniedMcpServers": [{"serverUrl": "https://a.test/*"}]}}
    assert enabled(specs(CLAUDE, settings, servers)) == [False, True]


ZED = {"agent": {"profiles": {"write": {"context_servers": {"a": {"tools": {"purge": False, "read": True}}}}}}}


@pytest.mark.parametrize(
    ("file", "others"),
    [
        (CLAUDE, {"site/.claude/settings.json": {"permissions": {"deny": ["mcp__a__purge", "mcp__ab__read"]}}}),
        (GEMINI, {GEMINI: {"tools": {"exclude": ["mcp_a_purge", "run_shell_command(rm)"]}}}),
        ("site/.cursor/mcp.json", {"site/.cursor/cli.json": {"permissions": {"deny": ["Mcp(a:purge)"]}}}),
        ("zed.json", {"zed.json": ZED}),
    ],
)
def test_a_tool_that_is_denied_outside_the_entry_is_disabled(specs, file, others):
    first, second = specs(file, others)
    assert first["disabled_tools"] == ["purge"]
    assert "purge" not in second.get("disabled_tools", ())
    assert enabled([first, second]) == [True, True]


def test_copilots_list_of_tools_is_an_allow_list(specs):
    servers = {"a": {"command": "x", "tools": ["read"]}, "b": {"command": "x", "tools": ["*"]}}
    assert [spec.get("enabled_tools") for spec in specs(CLAUDE, {}, servers)] == [["read"], None]


def test_settings_that_cannot_be_read_refuse_the_entry(specs, tmp_path):
    with pytest.raises(BoxdError, match=r"mcp\.excluded in the file must be a list"):
        specs(GEMINI, {GEMINI: {"mcp": {"excluded": "a"}}})
    write(tmp_path, {"site/.claude/settings.json": '{"disabledMcpjsonServers": ["a"'})
    with pytest.raises(BoxdError, match="may switch it off, and is not valid JSON"):
        specs(CLAUDE, {})


def test_pasted_text_has_its_own_switches_and_none_of_this_machines(specs):
    assert enabled(specs(GEMINI, {".gemini/settings.json": {"mcp": {"excluded": ["b"]}}})) == [True, False]
    text = json.dumps({"mcpServers": SERVERS, "mcp": {"excluded": ["a"]}})
    assert enabled(each.spec for each in read_pasted(text, "gemini", None, {})) == [False, True]
