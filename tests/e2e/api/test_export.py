"""`export` and then `import`: no key is in the file, and each server ends up with its own."""

import contextlib
import json
import re
import sqlite3

import pytest

SPECS = {
    "a": {
        "command": "uvx",
        "args": ["a", "--token", "${secret:k}", "--api-key=private-a-arg", "$${secret:k}", "$${env:HOME}"],
        "env": {"API_KEY": "private-a", "SHARED": "${secret:k}", "DB": "private-a-user:${secret:k}", "PATH": "/opt"},
        "warm": 1,
        "enabled": False,
    },
    "b": {"command": "uvx", "args": ["b", "postgres://me:private-b-arg@db/x"], "env": {"API_KEY": "private-b"}},
    "far": {
        "url": "https://far.test/${secret:k}/mcp?api_key=private-url",
        "headers": {"Authorization": "Bearer ${secret:k}", "X-Key": "private-header"},
    },
}
VALUES = {
    "A__API_KEY": "private-a",
    "A__ARGS__4": "private-a-arg",
    "A__DB": "private-a-user:",
    "A__PATH": "/opt",
    "B__API_KEY": "private-b",
    "B__ARGS__2": "private-b-arg",
    "FAR__URL__KEY": "private-url",
    "FAR__HEADERS__X_KEY": "private-header",
}


def stored(daemon):
    """The specs with their keys, which no reply has."""
    with contextlib.closing(sqlite3.connect(f"file:{daemon.home}/state/boxd.db?mode=ro", uri=True)) as database:
        return {name: json.loads(spec) for name, spec in database.execute("SELECT name, spec FROM servers")}


@pytest.fixture
def filled(daemon):
    for name, spec in SPECS.items():
        daemon.add(spec, name)
    return daemon


def test_an_export_has_no_key_and_gives_each_server_its_own_in_a_fresh_daemon(filled, start_daemon):
    text = filled.cli("export", "--specs").stdout
    assert "private" not in text
    assert set(re.findall(r"(?<!\$)\$\{env:(\w+)\}", text)) == set(VALUES)

    fresh = start_daemon()
    refused = fresh.cli("import", "--yes", "-", input=text, env={"API_KEY": "unrelated"}, check=False)
    assert (refused.returncode, stored(fresh)) == (1, {})
    assert "It needs the variable B__API_KEY" in refused.stdout
    done = fresh.cli("import", "--yes", "-", input=text, env=VALUES)
    assert stored(fresh) == stored(filled)
    assert "private" not in done.stdout + done.stderr


@pytest.mark.parametrize("form", [["--specs"], ["--client", "langbot"]])
def test_an_export_that_replaces_its_own_servers_keeps_their_keys(filled, form):
    def keys():
        return {
            name: [spec.get(field) for field in ("url", "headers")] + [spec["args"][:4], spec["env"].get("API_KEY")]
            for name, spec in stored(filled).items()
        }

    before = keys()
    text = filled.cli("export", *form).stdout
    assert "private" not in text
    filled.cli("import", "--yes", "--replace", "-", input=text, env={"API_KEY": "unrelated"})
    assert keys() == before
    assert stored(filled)["a"]["env"]["DB"] == SPECS["a"]["env"]["DB"]


def test_a_variable_that_is_set_changes_just_its_own_key(filled):
    expected = stored(filled)
    expected["b"]["env"]["API_KEY"] = "new"
    text = filled.cli("export", "--specs").stdout
    filled.cli("import", "--yes", "--replace", "-", input=text, env={"B__API_KEY": "new"})
    assert stored(filled) == expected


def test_another_server_does_not_inherit_keys_by_taking_a_name(filled):
    before = stored(filled)
    others = {
        "b": {"command": "uvx", "args": ["other"], "env": {"API_KEY": "${env:B__API_KEY}"}, "box": {}},
        "far": {"url": "https://other.test/mcp", "headers": {"X-Key": "<hidden>"}, "box": {}},
    }
    done = filled.cli("import", "--yes", "--replace", "-", input=json.dumps({"mcpServers": others}), check=False)
    assert done.stdout.count(": refused.") == 2
    assert stored(filled) == before
