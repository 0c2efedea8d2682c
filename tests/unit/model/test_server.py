"""Validating the spec of a server."""

import pytest

from boxd.errors import InvalidSpecError
from boxd.model.server import parse_spec


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({}, "command: required"),
        ({"command": "x", "box": {"netwrok": "off"}}, "box: unknown key 'netwrok'; did you mean 'network'?"),
        ({"command": "x", "network": "on"}, "belongs inside 'box'"),
        ({"command": "x", "box": {"network": "yes"}}, "box.network: must be 'on', 'off', 'deny' or a list of hosts"),
        ({"command": "x", "box": {"network": ["https://example.com"]}}, "box.network: give a host alone"),
        ({"command": "x", "disabled_tool": ["rm"]}, "unknown key 'disabled_tool'"),
        ({"command": "x", "box": {"host_path": "~/x"}}, "box.host_path: '~/x' must be an absolute path"),
        ({"command": "x", "box": {"mounts": [{"source": "/a", "mode": "w"}]}}, "box.mounts.0.mode"),
        ({"command": "x", "box": {"memory_mb": 0}}, "box.memory_mb"),
        ({"command": "x", "box": {"cpus": float("nan")}}, "box.cpus"),
        ({"command": "x", "box": {"startup_timeout_sec": -1}}, "box.startup_timeout_sec"),
        ({"command": "x", "box": {"image": "../../containers/x"}}, "box.image"),
        ({"command": "x", "box": {"constraints": ["--index-url x"]}}, "box.constraints.0"),
        ({"command": "x", "box": {"exclude_newer": "01/07/2026"}}, "box.exclude_newer"),
        ({"command": "x", "box": "ro"}, "box: must be an object"),
        ({"command": "x", "args": "a b"}, "args: Input should be a valid list"),
        ({"command": "x", "args": ["a\0"]}, "args.0: must not contain a NUL"),
        ({"command": "x", "args": ["\ud800"]}, "args.0"),
        ({"command": "x", "env": {"A=B": "c"}}, "env.A=B: a variable's name"),
        ({"command": "x", "env": {"A": "${secret:a b}"}}, "env.A: write a secret as"),
        ({"command": "x", "env": {"A": "<hidden>"}}, "env.A: '<hidden>' keeps a stored value"),
        ({"url": "example.com/mcp"}, "url: must be an address"),
        ({"mode": "sse", "extra_args": {}}, "mode: must be 'stdio' beside a command"),
        ([], "A spec is a JSON object"),
    ],
)
def test_a_bad_spec_is_refused_by_field(spec, said):
    with pytest.raises(InvalidSpecError) as error:
        parse_spec(spec)
    assert said in error.value.message
    assert error.value.hint


@pytest.mark.parametrize("value", [["hunter2"], "hunter2\0", "hunter2" * 20_000, "hunter2\ud800"])
def test_a_refusal_never_quotes_an_env_value(value):
    with pytest.raises(InvalidSpecError) as error:
        parse_spec({"command": "x", "env": {"KEY": value}})
    assert "env.KEY" in error.value.message
    assert "hunter2" not in error.value.message


def test_langbots_wrapping_and_untidy_values_mean_the_same_as_the_clean_spec():
    clean = {"command": "x", "args": ["80"], "env": {"A": "true"}, "enabled": False, "box": {"network": "on"}}
    inner = {"command": "x", "args": [80], "cwd": None, "box": {"network": True, "image": "", "env": {"A": True}}}
    assert parse_spec({"name": "n", "enable": False, "mode": "stdio", "extra_args": inner}) == parse_spec(clean)


def test_a_mount_is_written_in_three_ways():
    mounts = parse_spec(
        {"command": "x", "box": {"mounts": ["/a:b", "/c:rw", {"source": "/d", "target": "/e"}]}}
    ).box.mounts
    assert [tuple(dict(mount).values()) for mount in mounts] == [
        ("/a:b", None, "ro"),
        ("/c", None, "rw"),
        ("/d", "/e", "ro"),
    ]


@pytest.mark.parametrize(
    ("written", "left_on"),
    [
        ("mcp__files__delete_all", ["read", "undelete-all"]),
        ("mcp__files__delete_al_0123abcd", ["read", "undelete-all"]),
        ("mcp__files__other", ["read", "delete-all", "undelete-all"]),
    ],
)
def test_a_tool_is_disabled_by_its_name_in_the_catalog_too(written, left_on):
    allows = parse_spec({"command": "files", "disabled_tools": [written]}).tool_filter()
    assert list(filter(allows, ["read", "delete-all", "undelete-all"])) == left_on


@pytest.mark.parametrize("key", ["build", "setup"])
@pytest.mark.parametrize("command", ["HF_TOKEN=hunter python fetch.py", ["fetch", "--token", "hunter"]])
def test_a_key_in_an_install_command_is_hidden_and_kept(key, command):
    spec = parse_spec({"command": "server", "box": {key: command}})
    shown = spec.shown()
    assert "hunter" not in str(shown)
    assert "fetch" in str(shown)
    assert spec.box.written_keys() == ["hunter"]
    assert parse_spec(shown, spec) == spec
    with pytest.raises(InvalidSpecError, match=f"box.{key}: '<hidden>' keeps a stored key"):
        parse_spec(shown)


def test_writing_out_that_a_server_does_not_prefer_the_older_protocol_is_no_edit():
    assert parse_spec({"command": "server", "legacy_protocol": False}) == parse_spec({"command": "server"})
