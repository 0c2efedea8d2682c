import json
from pathlib import Path

import pytest

from boxd.editors.document import parse_document
from boxd.editors.entry import read_any_entry
from boxd.editors.remote_offer import find_remote_offer
from boxd.editors.variables import Variables

URL = "https://mcp.example.com/mcp"


def read(fields, path="/project/.mcp.json"):
    (entry,) = parse_document(json.dumps({"mcpServers": {"x": fields}}), Path(path)).entries
    return read_any_entry(Variables(entry, {}.get, lambda action: True, environment={"SHELLS": "from-shell"}))


def offer_for(*options, **fields):
    return find_remote_offer(read({"command": "npx", "args": ["mcp-remote", URL, *options], **fields}))


@pytest.mark.parametrize(
    "words",
    [
        ["npx", "-y", "mcp-remote@latest"],
        ["npx", "-p", "mcp-remote@0.1.29", "mcp-remote"],
        ["cmd", "/c", "npx", "mcp-remote"],
        ["C:\\nodejs\\npx.cmd", "mcp-remote"],
        ["bunx", "mcp-remote"],
        ["pnpm", "dlx", "mcp-remote"],
        ["npx -y mcp-remote"],
        ["mcp-remote"],
        ["/usr/local/bin/mcp-remote"],
        ["node", "/usr/lib/node_modules/mcp-remote/dist/proxy.js"],
    ],
    ids=" ".join,
)
def test_each_form_of_the_command_is_the_same_remote_server(words):
    args = [*words[1:], URL, "3334", "--header", "Authorization:${AUTH}", "--transport", "sse-only"]
    offer = find_remote_offer(read({"command": words[0], "args": args, "env": {"AUTH": "Bearer a-key"}}))
    assert offer.spec == {"url": URL, "headers": {"Authorization": "Bearer a-key"}, "box": {}}
    assert "--transport, its port" in offer.notes[0]


@pytest.mark.parametrize(
    "args",
    [
        ["other", URL],
        ["mcp-remote"],
        ["@acme/mcp-remote", URL],
        ["-p", "a-fork", "mcp-remote", URL],
        ["-p", "mcp-remote", "mcp-remote-client", URL],
    ],
    ids=" ".join,
)
def test_another_program_gets_no_offer(args):
    assert find_remote_offer(read({"command": "npx", "args": args})) is None


def test_a_registered_application_keeps_its_keys_its_scopes_and_its_callback():
    info = '{"client_id": "app", "client_secret": "${KEY}"}'
    options = ["--static-oauth-client-info", info, "--static-oauth-client-metadata", '{"scope": "read write"}']
    offer = offer_for("9696", *options, "--host", "127.0.0.1", env={"KEY": "a-key"})
    assert offer.spec["oauth"] == {
        "client_id": "app",
        "client_secret": "a-key",
        "scopes": ["read", "write"],
        "redirect_uri": "http://127.0.0.1:9696/oauth/callback",
    }


def test_an_application_can_come_from_a_file(tmp_path):
    (tmp_path / "app.json").write_text('\ufeff{"client_id": "app", "client_secret": "a-key"}')
    offer = offer_for("--static-oauth-client-info", f"@{tmp_path}/app.json", "--client-credentials")
    assert offer.spec["oauth"] == {"client_id": "app", "client_secret": "a-key", "grant": "client_credentials"}


def test_tools_stay_off_whether_mcp_remote_or_the_client_hid_them():
    offer = offer_for("--ignore-tool", "purge", disabledTools=["drop"], disabled=True)
    assert (offer.spec["disabled_tools"], offer.spec["enabled"]) == (["purge", "drop"], False)


@pytest.mark.parametrize(
    ("options", "fields", "named"),
    [
        (["--header-command", "print a-key"], {}, "--header-command"),
        (["--new-option=a-key"], {}, "--new-option"),
        (["a-key"], {}, "one of its arguments"),
        (["--resource", "https://a-key.example.com"], {}, "--resource"),
        (["--ignore-tool", "delete*"], {}, "--ignore-tool"),
        (["--header", "a-key"], {}, "NAME:VALUE"),
        (["--header", "Mcp-Session-Id: a-key"], {}, "boxd sets this header"),
        (["--static-oauth-client-metadata", '{"client_name": "a-key"}'], {}, "takes only scope"),
        (["--static-oauth-client-info", "a-key"], {}, "not a JSON object"),
        (["--static-oauth-client-info", "@a-key.json"], {}, "depends on the folder"),
        ([], {"env": {"NODE_EXTRA_CA_CERTS": "a-key"}}, "NODE_EXTRA_CA_CERTS"),
        ([], {"sandbox": {"network": {"deniedDomains": ["example.com"]}}}, "`sandbox` rules"),
    ],
)
def test_what_has_no_equivalent_is_named_and_no_value_is(options, fields, named):
    offer = offer_for(*options, **fields)
    assert offer.spec is None
    assert named in offer.obstacle
    assert "a-key" not in offer.obstacle


def test_an_address_in_the_clear_needs_the_option_that_mcp_remote_needs():
    args = ["mcp-remote", "http://mcp.example.com/mcp"]
    assert "--allow-http" in find_remote_offer(read({"command": "npx", "args": args})).obstacle
    assert find_remote_offer(read({"command": "npx", "args": [*args, "--allow-http"]})).spec


@pytest.mark.parametrize(
    "fields",
    [
        {"command": f"npx mcp-remote {URL} --header X:${{secret:other}}"},
        {"command": "mcp-remote", "args": [URL, "--header", "X:${A}{secret:other}"], "env": {"A": "$"}},
        {"command": "mcp-remote", "args": [URL, "--header", "X:$${A}"], "env": {"A": "{secret:other}"}},
        {
            "command": "mcp-remote",
            "args": [URL, "--static-oauth-client-info", '{"client_id": "a", "client_secret": "\\u0024{secret:other}"}'],
        },
    ],
)
def test_an_entry_cannot_piece_together_the_name_of_a_stored_secret(fields):
    assert find_remote_offer(read(fields)).spec is None


def test_a_stored_secret_that_the_user_has_allowed_stays_a_reference():
    offer = offer_for("--header", "Authorization: Bearer ${KEY}", env={"KEY": "${secret:mine}"})
    assert offer.spec["headers"] == {"Authorization": "Bearer ${secret:mine}"}
    assert "stored secret mine" in offer.notes[0]


APPLICATION = {"client_id": "app", "client_secret": "from-shell", "scopes": ["a", "b"]}


@pytest.mark.parametrize(
    ("fields", "oauth", "left_out"),
    [
        ({"auth": {"CLIENT_ID": "app", "CLIENT_SECRET": "${env:SHELLS}", "scopes": ["a", "b"]}}, APPLICATION, []),
        (
            {
                "oauth": {
                    "enabled": True,
                    "clientId": "app",
                    "clientSecret": "${SHELLS}",
                    "scope": "a b",
                    "tokenUrl": URL,
                }
            },
            APPLICATION,
            ["oauth.tokenUrl"],
        ),
        (
            {"oauth": {"clientId": "app", "callbackPort": 8080}},
            {"client_id": "app", "redirect_uri": "http://localhost:8080/callback"},
            [],
        ),
        ({"oauth": {"redirect_uri": "https://chat.example.com/back"}}, None, ["oauth.redirect_uri"]),
        ({"scopes": ["a"], "oauth_resource": URL}, {"scopes": ["a"]}, ["oauth_resource"]),
        ({"oauth": False}, None, []),
    ],
    ids=["Cursor", "Gemini CLI", "Claude Code", "LibreChat", "Codex", "opencode"],
)
def test_a_clients_own_oauth_settings_are_read(fields, oauth, left_out):
    reading = read({"url": URL, **fields})
    assert (reading.spec.get("oauth"), reading.left_out) == (oauth, left_out)


@pytest.mark.parametrize(
    ("oauth", "redirect_uri"),
    [
        ({"callbackPort": 8080}, "http://127.0.0.1:8080/mcp/oauth/callback"),
        ({"redirect_uri": "http://localhost:9000/back", "callback_port": 8080}, "http://localhost:9000/back"),
    ],
)
def test_opencodes_callback_is_at_the_address_that_opencode_would_use(oauth, redirect_uri):
    text = json.dumps({"mcp": {"far": {"type": "remote", "url": URL, "oauth": oauth}}})
    (entry,) = parse_document(text, Path("opencode.json")).entries
    reading = read_any_entry(Variables(entry, {}.get, lambda action: True))
    assert reading.spec["oauth"] == {"redirect_uri": redirect_uri}


def test_librechats_own_callback_is_left_out_though_it_is_on_the_loopback():
    reading = read({"url": URL, "oauth": {"redirect_uri": "http://localhost:3080/api/mcp/far/oauth/callback"}})
    assert (reading.spec.get("oauth"), reading.left_out) == (None, ["oauth.redirect_uri"])
