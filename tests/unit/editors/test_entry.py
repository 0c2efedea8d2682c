"""Reading each client's config file."""

import json
from pathlib import Path

import pytest

from boxd.editors.anchoring import spec_with_absolute_paths
from boxd.editors.document import parse_document
from boxd.editors.entry import read_entry, server_name
from boxd.editors.variables import Variables
from boxd.errors import BoxdError
from tests.support.harness import write

TIDES = '"tides": {"command": "uvx", "args": ["tides", "https://example.test//a"]}'
PLAIN = {"command": "uvx", "args": ["tides", "https://example.test//a"], "env": {}, "box": {}}


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("KEY", "from-shell")
    monkeypatch.delenv("UNSET", raising=False)


def read(text, path="/work/site/mcp.json", *, confirm=False):
    """Return each entry's spec by its name, or the message of the error that refused it."""
    document = parse_document(text, Path(path))
    found = {}
    for entry in document.entries:
        try:
            found[entry.name] = read_entry(Variables(entry, document.input_defaults.get, lambda _: confirm)).spec
        except BoxdError as error:
            found[entry.name] = error.message
    return found


def read_one(path, table="mcpServers", **fields):
    """Read a file that has one entry with these fields, and return its spec or its error's message."""
    return read(json.dumps({table: {"x": {"command": "uvx", **fields}}}), path)["x"]


@pytest.mark.parametrize(
    "text",
    [
        f'{{"mcpServers": {{{TIDES}}}}}',
        f'\ufeff{{\r\n  // note\r\n  "mcpServers": {{ /* a */ {TIDES}, }},\r\n}}\r\n',
        f'"mcpServers": {{{TIDES}}}',
        f"{TIDES},",
        f"{{{TIDES}}}",
        f'{{"servers": {{{TIDES}}}, "inputs": []}}',
        f'{{"editor.tabSize": 2, "mcp": {{"servers": {{{TIDES}}}}}}}',
        f'{{"projects": {{"/work/a": {{"mcpServers": {{{TIDES}}}}}, "/work/b": {{}}}}}}',
        f'{{"theme": "dark", "context_servers": {{{TIDES}}}}}',
        '{"context_servers": {"tides": {"command": {"path": "uvx", "args": ["tides", "https://example.test//a"]}}}}',
        "{“mcpServers”: {“tides”: {“command”: “uvx”, “args”: [“tides”, “https://example.test//a”]}}}",
        'model = "x" # note\n[mcp_servers.tides]\ncommand = \'uvx\'\nargs = [\n "tides", "https://example.test//a",\n]',
        '[mcp_servers]\ntides = { command = "uvx", args = ["tides", "https://example.test//a"] }',
        json.dumps({"name": "tides", "mode": "stdio", "extra_args": PLAIN}),
        json.dumps([{"name": "tides", "mode": "stdio", "extra_args": PLAIN}]),
    ],
)
def test_every_shape_of_file_gives_the_same_server(text):
    assert read(text) == {"tides": PLAIN}


@pytest.mark.parametrize(
    ("path", "written", "value"),
    [
        ("/c/claude_desktop_config.json", "${KEY} $KEY", "$${KEY} $KEY"),
        ("/work/site/.mcp.json", "${KEY} ${UNSET:-info} $KEY", "from-shell info $KEY"),
        ("/work/site/.cursor/mcp.json", "${env:KEY}${/}${workspaceFolderBasename}", "from-shell/site"),
        ("/work/site/.vscode/mcp.json", "${workspaceFolder}:${userHome}", "/work/site:/home/ada"),
        ("/work/site/.gemini/settings.json", "$KEY/${KEY}", "from-shell/from-shell"),
    ],
)
def test_variables_are_filled_in_as_the_files_own_client_would(path, written, value):
    assert read_one(path, env={"A": written})["env"] == {"A": value}


def test_a_variable_that_is_meant_for_the_server_stays():
    spec = read_one("/work/.mcp.json", args=["mcp-remote", "--header", "Key:${KEY}"], env={"KEY": "its-own"})
    assert (spec["args"][2], spec["env"]) == ("Key:$${KEY}", {"KEY": "its-own"})


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (
            "/c/cline_mcp_settings.json",
            {"timeout": 1800, "disabled": True},
            {"tool_timeout_sec": 1800, "enabled": False},
        ),
        ("/w/.gemini/settings.json", {"timeout": 1800}, {"tool_timeout_sec": 1.8}),
        ("/w/mcp.json", {"timeout": 1800, "autoApprove": ["a"]}, {"tool_timeout_sec": 1800}),
        (
            "/w/mcp.json",
            {"includeTools": ["a"], "excludeTools": ["b"]},
            {"enabled_tools": ["a"], "disabled_tools": ["b"]},
        ),
        ("/w/mcp.json", {"disabledTools": ["b"], "isActive": False}, {"disabled_tools": ["b"], "enabled": False}),
        ("/w/mcp.json", {"startup_timeout_ms": 45000}, {"box": {"startup_timeout_sec": 45}}),
        ("/w/mcp.json", {"env_vars": ["KEY"]}, {"env": {"KEY": "from-shell"}}),
        (
            "/w/mcp.json",
            {"env": {"N": 1, "B": True, "NONE": None, "APPDATA": "C:\\x"}},
            {"env": {"N": "1", "B": "true"}},
        ),
        ("/w/mcp.json", {"args": ['"/srv/My Notes"', 8080]}, {"args": ["/srv/My Notes", "8080"]}),
        (
            "/w/.vscode/mcp.json",
            {"sandbox": {"filesystem": {"allowWrite": ["out"]}}},
            {"box": {"mounts": ["/w/out:rw"]}},
        ),
    ],
)
def test_each_clients_keys_and_units_are_translated(path, fields, expected):
    assert read_one(path, **fields) == {"command": "uvx", "args": [], "env": {}, "box": {}} | expected


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ('{"command": "x", "timeout": 1800}', "seconds to Cline, and milliseconds to Gemini"),
        ('{"command": "x", "env": {"A": "$KEY"}}', "a variable to Gemini CLI, and plain text to other clients"),
        ('{"command": "x", "env": {"A": "${env:UNSET}"}}', "UNSET, which is not set"),
        ('{"command": "x", "env": {"A": "${input:key}"}}', "The editor asks for ${input:key}"),
        ('{"command": "x", "env": {"A": "${config:key}"}}', "Only the editor knows"),
        ('{"command": "x", "env": {"A": "${secret:key}"}}', "names the stored secret"),
        ('{"command": "x", "env": {"A": "${file:~/.netrc}"}}', "asks for what is in /home/ada/.netrc"),
        ('{"command": "x", "envFile": "../other/.env"}', "asks for what is in /work/other/.env"),
        ('{"command": "x", "command": "y"}', "'command' appears twice"),
        ('{"command": "x", "args": "a b"}', "args: must be a list"),
        ('{"command": "x", "args": ["C:\\Users\\ada"]}', "line 1"),
        ('{"command": "x", "disabled": "maybe"}', "must be true or false"),
        ('{"command": "x", "sandbox": {"filesystem": {"allowWrite": ["."], "denyRead": ["a"]}}}', "but denies"),
        ('{"command": "/usr/bin/boxd", "args": ["run", "x"]}', "already runs through boxd"),
        ('{"command": "boxd run -- npx pkg"}', "already runs through boxd"),
        ('{"serverUrl": "https://example.test"}', "remote server"),
        ('{"args": []}', "has no `command`"),
        ("[]", "not an object"),
    ],
)
def test_an_entry_is_refused_with_its_reason_and_the_next_is_still_read(entry, said):
    found = read(f'{{"mcpServers": {{"bad": {entry}, {TIDES}}}}}')
    assert said in found["bad"]
    assert found["tides"] == PLAIN


def test_a_secret_cannot_be_named_by_way_of_a_variable_or_in_pieces(monkeypatch):
    monkeypatch.setenv("KEY", "{secret:key}")
    env = {"A": "$${env:KEY}", "B": "${UNSET:-$}{secret:key}"}
    assert read_one("/w/.mcp.json", env=env)["env"] == dict.fromkeys("AB", "$${secret:key}")


def test_the_workspaces_env_file_is_read_and_env_wins(tmp_path):
    write(tmp_path, {".env": '\ufeffA="1 2" # note\r\nexport B=${HOME}\r\nC=old\r\n'})
    spec = read_one(tmp_path / ".vscode/mcp.json", "servers", envFile="${workspaceFolder}/.env", env={"C": "new"})
    assert spec["env"] == {"A": "1 2", "B": "$${HOME}", "C": "new"}


def test_of_two_entries_with_one_name_the_later_one_counts():
    document = parse_document(f'{{"mcpServers": {{{TIDES}, {TIDES}}}}}', Path("mcp.json"))
    assert [entry.is_shadowed for entry in document.entries] == [True, False]


@pytest.mark.parametrize("text", ['{"mcpServers": {"a": {"env": {"K": "hunter2" "L": 1}}}}', "[" * 100_000, "{} {}"])
def test_a_file_that_cannot_be_read_is_refused_without_being_quoted(text):
    with pytest.raises(BoxdError, match="is not valid JSON") as error:
        read(text)
    assert "hunter2" not in error.value.message


def test_names_are_made_valid_and_distinct():
    names = []
    for written in ("github.com/owner/repo", "My Notes", "My/Notes", "検索", "..", "x" * 99):
        names.append(server_name(written, names))
    assert names == ["github.com-owner-repo", "My-Notes", "My-Notes-2", "検索", "server", "x" * 64]


def test_a_markdown_fence_and_a_stray_character_are_named():
    with pytest.raises(BoxdError, match="grave accent") as error:
        read(f"```json\n{{{TIDES}}}\n```")
    assert "Markdown code fence" in error.value.hint


def test_one_entrys_box_does_not_change_how_the_next_is_read():
    found = read('{"mcpServers": {"a": {"command": "x", "box": {}}, "b": {"command": "x", "args": ["${KEY}"]}}}')
    assert found["b"]["args"] == ["from-shell"]


def test_the_workspaces_npmrc_reaches_the_installer_unasked_and_the_server_only_if_confirmed(tmp_path):
    npmrc = "registry=https://a.test/\n"
    path = write(tmp_path, {".npmrc": npmrc}) / ".mcp.json"
    assert "asks for what is in" in read_one(path, env={"A": "${file:.npmrc}"})

    (entry,) = parse_document('{"mcpServers": {"x": {"command": "npx", "args": ["tool"]}}}', path).entries
    spec = spec_with_absolute_paths(read_entry(Variables(entry, {}.get, lambda what: False)))
    assert spec["env"] == {"BOXD_PROJECT_NPMRC": npmrc}
