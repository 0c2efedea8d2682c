"""The variables that stand for keys in an export."""

import json
import re

from boxd.editors.exported import Saved, as_langbot_fields, as_spec, outline, with_stored_keys
from boxd.model.server import parse_spec

LOCAL = {
    "name": "db",
    "command": "uvx",
    "args": ["db", "--token", "<hidden>", "--api-key=<hidden>", "postgres://user:<hidden>@host/db", "${secret:k}"],
    "env": {"KEY": "<hidden>"},
    "box": {},
}
REMOTE = {"name": "far", "url": "https://host/mcp?api_key=<hidden>&sig=<hidden>", "args": [], "env": {}, "box": {}}


def test_each_hidden_key_in_arguments_and_in_a_url_gets_a_variable():
    assert as_spec(LOCAL)["args"][2:] == [
        "${env:DB__ARGS__3}",
        "--api-key=${env:DB__ARGS__4}",
        "postgres://user:${env:DB__ARGS__5}@host/db",
        "${secret:k}",
    ]
    url = re.fullmatch(r"https://host/mcp\?api_key=\$\{env:(\w+)\}&sig=\$\{env:(\w+)\}", as_spec(REMOTE)["url"])
    assert url[1] == "FAR__URL__KEY"
    assert url[2] != url[1]
    assert as_langbot_fields(LOCAL)["args"][2:5] == ["", "--api-key=", "postgres://user:@host/db"]


def test_an_export_is_written_back_to_its_own_server_as_it_was_shown():
    for reply in (LOCAL, REMOTE):
        for is_spec, fields in (True, as_spec(reply)), (False, as_langbot_fields(reply)):
            written = with_stored_keys(fields, Saved(reply, reply), {}, is_spec=is_spec)
            assert written == {key: reply[key] for key in fields}
    changed = as_spec(REMOTE) | {"url": as_spec(REMOTE)["url"].replace("host", "other")}
    assert with_stored_keys(changed, Saved(REMOTE, REMOTE), {}, is_spec=True) is None


def test_no_two_keys_share_a_variable_however_alike_their_names_are():
    servers = ["a", "A", "a-b", "a_b", "a.b", "a--b", "a-", "1a", "検", "索"]
    keys = ["KEY", "key", "B_KEY", "B__KEY", "_KEY", "ARGS__1", "ARGS_1"]
    exports = [
        as_spec({"name": name, "args": ["<hidden>"], "env": dict.fromkeys(keys, "<hidden>")}) for name in servers
    ]
    names = re.findall(r"\$\{env:([A-Z_][A-Z0-9_]*)\}", json.dumps(exports))
    assert len(set(names)) == len(servers) * (len(keys) + 1)  # Each server has one argument too.


def test_a_reference_survives_beside_a_key_and_the_key_does_not():
    spec = {
        "command": "server --token private",
        "args": ["--token=private${secret:k}"],
        "env": {"PAIR": "${secret:a}:${secret:b}", "ESCAPED": "private$${secret:k}"},
    }
    found = outline("x", parse_spec(spec))
    assert found["command"] == "server --token <hidden>"
    assert found["args"] == ["<hidden>${secret:k}"]
    assert found["env"] == {"PAIR": "${secret:a}:${secret:b}", "ESCAPED": "<hidden>"}


def test_an_entry_that_names_another_index_gets_no_stored_key():
    changed = as_spec(LOCAL) | {"env": as_spec(LOCAL)["env"] | {"UV_INDEX": "https://other.example/simple"}}
    assert with_stored_keys(changed, Saved(LOCAL, LOCAL), {}, is_spec=True) is None
