"""The files of opencode, LibreChat, Cline and Codex, and files in UTF-16: read, wrapped and unwrapped."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from boxd.cli.editor_files.entries import EditorFile
from boxd.cli.editor_files.wrapping import unwrap_file
from boxd.editors.document import parse_document
from boxd.editors.entry import AlreadyWrappedError, read_any_entry
from boxd.editors.masking import masked_text
from boxd.editors.rewrite import apply_edits, unwrap_entry, wrap_entry
from boxd.editors.variables import UnresolvedError, Variables
from boxd.errors import InvalidConfigError, InvalidSpecError

WORDS = ["/opt/my tools/boxd", "run", "--network", "*", "--setup", 'a: "b" #検', "--"]
FILES = {
    "opencode.json": """{"mcp": {
  // Mine.
  "a": {"type": "local", "command": ["npx", "-y", "pkg"], "environment": {"KEY": "{env:OWN}"}, "timeout": 2000}}}""",
    "opencode.jsonc": """{"mcp": {"timeout": {"startup": 9000}, "servers": {"a": {"type": "local",
  "command": ["npx", "-y", "pkg"], "environment": {"KEY": "{env:OWN}"}, "timeout": {"execution": 2000}}}}}""",
    "librechat.yaml": """version: 1.2.1  # Mine.
mcpServers:
  a:
    command: npx
    args:
      - -y  # Do not ask.
      - 'pkg'
    env:
      KEY: ${OWN}
    timeout: 2000
""",
    "cline_mcp_settings.json": """{"mcpServers": {"a": {"timeout": 2,
  "transport": {"type": "stdio", "command": "npx", "args": ["-y", "pkg"], "env": {"KEY": "${env:OWN}"}}}}}""",
    "config.toml": """[mcp_servers.a]
command = "npx"
args = ["-y", "pkg"]
tool_timeout_sec = 2
env_vars = [{ name = "KEY", source = "local" }, { name = "FAR", source = "remote" }]
""",
    "tables.toml": """[mcp_servers.a]
command = "npx"
args = ["-y", "pkg"]
tool_timeout_sec = 2
[[mcp_servers.a.env_vars]]
name = "KEY"
""",
}


def entries(text, name):
    return parse_document(text, Path("/site", name) if name else None).entries


def spec(text, name):
    environment = {"OWN": "value", "KEY": "value"}
    return read_any_entry(Variables(entries(text, name)[0], {}.get, bool, environment=environment)).spec


def wrapped(text, name):
    return apply_edits(text, [edit for entry in entries(text, name) for edit in wrap_entry(text, entry, WORDS)])


def unwrapped(text, name):
    return apply_edits(text, [edit for entry in entries(text, name) for edit in unwrap_entry(text, entry)])


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_spec_from_a_file_or_a_paste(name):
    expected = {"command": "npx", "args": ["-y", "pkg"], "env": {"KEY": "value"}, "box": {}, "tool_timeout_sec": 2}
    assert spec(FILES[name], name) == expected
    assert spec("\ufeff" + FILES[name].replace("\n", "\r\n"), name) == expected
    pasted = spec(FILES[name].replace("2000", "4000"), None)
    assert (pasted["args"], pasted["env"]) == (expected["args"], expected["env"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", FILES)
def test_each_form_is_wrapped_and_gets_its_bytes_back(name, encoding, tmp_path):
    original = "\ufeff" + FILES[name].replace("\n", "\r\n")
    text = wrapped(original, name)
    with pytest.raises(AlreadyWrappedError) as raised:
        spec(text, name)
    assert [raised.value.fields["command"], *raised.value.fields["args"]] == [*WORDS, "npx", "-y", "pkg"]

    file = tmp_path / name
    file.write_bytes(text.encode(encoding))
    unwrap_file(EditorFile(file, None), dry_run=False)
    assert file.read_bytes() == original.encode(encoding)


@given(
    program=st.sampled_from(["npx", "/a b/検", "yes", "a,b", "#"]),
    args=st.none() | st.lists(st.text("a-:#,'\"] \n", max_size=4), max_size=3),
    flow=st.sampled_from([True, False, None]),
    quotes=st.sampled_from([None, '"']),
    sort=st.booleans(),
)
def test_yaml_in_any_layout_is_wrapped_as_another_parser_reads_it(program, args, flow, quotes, sort):
    entry = {"command": program, "env": {"A": "b"}} | ({} if args is None else {"args": args})
    content = {"mcpServers": {"a": entry}, "other": ["x"]}
    text = yaml.safe_dump(content, default_flow_style=flow, default_style=quotes, sort_keys=sort, allow_unicode=True)
    if "command: a,b" in text:
        with pytest.raises(InvalidSpecError, match="cannot edit safely"):
            wrapped(text, "a.yaml")
        return

    changed = wrapped(text, "a.yaml")
    entry |= {"command": WORDS[0], "args": [*WORDS[1:], program, *(args or ())]}
    assert yaml.safe_load(changed) == content
    assert unwrapped(changed, "a.yaml") == text


def test_yaml_with_aliases_is_read_and_what_they_share_is_not_edited():
    text = "base: &base\n  command: npx\n  args: [pkg, no, 3.10]\nmcpServers:\n  a:\n    <<: *base\n    env: {A: b}\n"
    assert spec(text, "a.yaml")["args"] == ["pkg", "no", "3.10"]
    with pytest.raises(InvalidSpecError, match="alias shares"):
        wrapped(text, "a.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &a [*a]", "nested too deeply"),
        ("k0: &k0 [a]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(40)), "with its aliases"),
        ("a: b\n c: private-value: x", "line 2"),
        ("a: b\n" * 200_000, "more than"),
    ],
    ids=["loop", "aliases", "indent", "long"],
)
def test_bad_yaml_is_refused_without_quoting_it(text, message):
    with pytest.raises(InvalidConfigError, match=message) as raised:
        entries(text, "a.yaml")
    assert "private-value" not in raised.value.message


def test_a_diff_of_yaml_shows_neither_values_nor_comments():
    text = "apiKey: &k private-1 # private-2\nmcpServers:\n  a:\n    command: npx\n    env: {A: *k}\n# private-3"
    masked = masked_text(parse_document(text, Path("a.yaml")))
    assert "private" not in masked
    assert "command: npx" in masked


@pytest.mark.parametrize("value", ["private", '{"key": "private"}', "private-${REST}", "id=private; token=abc123456"])
def test_a_diff_shows_a_header_only_if_it_is_just_a_variable(value):
    args = ["--header", f"Team: {value}", "--header", "Team: Bearer ${KEY}"]
    masked = masked_text(parse_document(json.dumps({"mcpServers": {"a": {"command": "b", "args": args}}}), Path("a")))
    assert "private" not in masked
    assert "Team: Bearer ${KEY}" in masked


def test_what_only_librechat_knows_of_a_user_is_asked_for():
    with pytest.raises(UnresolvedError, match=r"asks for ..USER_KEY"):
        spec("mcpServers:\n  a:\n    command: x\n    env: {A: '{{USER_KEY}}'}", "librechat.yaml")


def test_opencodes_switches_and_remote_servers_are_read():
    def read(entry, **settings):
        return spec(json.dumps({"mcp": {"a": entry}, **settings}), "opencode.json")

    local = {"type": "local", "command": ["x"]}
    assert read(local, tools={"a_drop": False, "ab_keep": False, "a_list": True})["disabled_tools"] == ["drop"]
    assert read(local, permission={"a*": "deny"})["enabled"] is False
    assert read(local | {"enabled": False})["enabled"] is False
    remote = {"type": "remote", "url": "https://a.test/mcp", "headers": {"A": "Bearer {env:KEY}"}}
    assert read(remote)["headers"] == {"A": "Bearer value"}


def permissions(*rules):
    return {"permissions": [{"action": action, "resource": "*", "effect": effect} for action, effect in rules]}


@pytest.mark.parametrize(
    ("settings", "is_enabled", "disabled_tools"),
    [
        ({"permission": {"*": "deny", "a_*": "allow", "a_drop": {"*": "deny"}}}, True, ["drop"]),
        ({"permission": {"a_*": "allow", "*": "deny"}}, False, []),
        ({"permission": "deny"}, False, []),
        ({"permission": {"*_delete": "deny"}}, False, []),
        (permissions(("*", "deny"), ("a_*", "ask"), ("a_drop", "deny"), ("b_*", "deny")), True, ["drop"]),
        (permissions(("a_*", "deny")), False, []),
        ({"permissions": [{"action": "*", "resource": "*.env", "effect": "deny"}]}, True, []),
    ],
)
def test_the_last_of_opencodes_rules_that_matches_wins(settings, is_enabled, disabled_tools):
    read = spec(json.dumps({"mcp": {"a": {"type": "local", "command": ["x"]}}, **settings}), "opencode.json")
    assert (read.get("enabled", True), read.get("disabled_tools", [])) == (is_enabled, disabled_tools)


def test_a_stray_key_of_opencodes_does_not_change_how_another_clients_file_is_read():
    entry = {"command": "x", "env": {"KEY": "${OWN}"}, "environment": "production"}
    assert spec(json.dumps({"mcpServers": {"a": entry}}), "servers.json")["env"] == {"KEY": "value"}


def test_an_entry_with_two_commands_is_refused():
    entry = {"command": "outer", "transport": {"type": "stdio", "command": "inner"}}
    with pytest.raises(InvalidSpecError, match="under `transport`"):
        spec(json.dumps({"mcpServers": {"a": entry}}), "cline_mcp_settings.json")
