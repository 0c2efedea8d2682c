"""`wrap`, `import` and a paste of entries that run mcp-remote, and the ports that are proposed for logins."""

import json
import re
from functools import partial

import pytest

from tests.e2e.api.test_client_configs import config, saved
from tests.e2e.sandbox.test_marketplace import on_a_terminal
from tests.support.harness import PATIENCE_SEC
from tests.support.protected import approve, protected_server

URL = "https://mcp.example.com/mcp"
# Disabled, so that `wrap` does not start it.
ENTRY = {
    "command": "npx",
    "args": ["-y", "mcp-remote", URL, "9696", "--header", "X-Team: private-one", "--header", "X-Key:${KEY}"],
    "env": {"KEY": "private-two"},
    "disabled": True,
}


def test_wrap_saves_a_remote_server_beside_one_of_that_name_and_unwrap_restores_the_entry(start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.add({"url": URL, "headers": {"X-Team": "other", "X-Key": "other"}}, "far")
    file = config(tmp_path, far=ENTRY)
    original = file.read_text()

    dry = daemon.cli("wrap", file, "--dry-run")
    assert (file.read_text(), list(saved(daemon))) == (original, ["far"])

    done = daemon.cli("wrap", file, input="y\n")
    wrapped = file.read_text()
    assert "`boxd login far-2`" in done.stdout
    assert "private-" not in dry.stdout + dry.stderr + done.stdout + done.stderr
    assert '"far-2", "--in-place-of", "--", "npx"' in wrapped
    headers = {"X-Team": "private-one", "X-Key": "private-two"}
    expected = {"servers": {"far-2": {"url": URL, "headers": headers}}}
    assert daemon.request("POST", "/v1/apply?dry_run=true", expected)["changes"] == []

    daemon.cli("wrap", file, "--yes")
    assert file.read_text() == wrapped
    daemon.cli("unwrap", file)
    assert file.read_text() == original
    daemon.cli("wrap", file, "--yes")
    assert (file.read_text(), sorted(saved(daemon))) == (wrapped, ["far", "far-2"])


def test_the_rewritten_entry_names_its_login_and_works_after_that(start_daemon, tmp_path):
    daemon = start_daemon()
    with protected_server() as far:
        file = config(tmp_path, far={"command": "mcp-remote", "args": [far.url]})
        assert "needs a login. Run `boxd login far`" in daemon.cli("wrap", file, "--yes").stdout
        args = json.loads(file.read_text())["mcpServers"]["far"]["args"]
        request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-11-25"}}
        run = partial(daemon.cli, *args[args.index("run") :], input=json.dumps(request) + "\n")
        assert "boxd login far" in json.loads(run(check=False).stdout)["error"]["data"]["hint"]

        login = daemon.request("POST", "/v1/servers/far/login", {"redirect_uri": "http://localhost:1/callback"})
        daemon.request("POST", f"/v1/logins/{login['id']}/finish", {"callback_url": approve(login["url"])})
        assert "serverInfo" in json.loads(run().stdout)["result"]

        daemon.cli("unwrap", file)
        assert "far: works" in daemon.cli("wrap", file, "--yes").stdout

    daemon.cli("unwrap", file)
    failed = daemon.cli("wrap", file, "--yes", check=False)
    assert (failed.returncode, "does not work" in failed.stdout) == (1, True)


def test_on_a_terminal_wrap_offers_the_login_and_goes_on_after_one_that_fails(start_daemon, tmp_path):
    daemon = start_daemon()
    with protected_server() as far:
        entry = {"command": "mcp-remote", "args": [far.url]}
        with on_a_terminal(daemon, "wrap", config(tmp_path, one=entry, two=entry)) as terminal:
            for name in ("one", "two"):
                terminal.answer(f"remote server {name} instead", "y")
            for name, decision in (("one", "deny"), ("two", "allow")):
                terminal.answer(f"{name}: saved as a remote server, which needs a login", "y")
                terminal.seen = ""
                terminal.wait_for("Waiting.")
                address = re.search(rf"log in to {name}:\s+(\S+)", terminal.seen)[1]
                terminal.answer("address here.", approve(address, decision=decision))
            terminal.wait_for("It has 2 tools.")
            assert terminal.process.wait(PATIENCE_SEC) == 1


@pytest.mark.parametrize("command", ["wrap", "import"])
def test_no_login_is_suggested_for_an_entry_that_has_its_own_key(start_daemon, tmp_path, command):
    keyed = ENTRY | {"args": ["mcp-remote", URL, "--header", "authorization: Bearer ${KEY}"]}
    said = start_daemon().cli(command, config(tmp_path, far=ENTRY, keyed=keyed), "--yes").stdout
    assert ("boxd login far" in said, "boxd login keyed" in said) == (True, False)


def test_wrap_gives_no_stored_secret_to_the_host_that_a_file_names(start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.cli("secret", "set", "mine", input="private-three")
    done = daemon.cli("wrap", config(tmp_path, far=ENTRY | {"env": {"KEY": "${secret:mine}"}}), "--yes")
    assert not saved(daemon)
    assert "keeps mcp-remote" in done.stdout


@pytest.mark.parametrize(("options", "answers"), [([], "n\ny\n"), (["--yes", "--keep-mcp-remote"], "")])
def test_mcp_remote_gets_its_host_and_its_port_if_the_offer_is_declined(start_daemon, tmp_path, options, answers):
    daemon = start_daemon()
    file = config(tmp_path, far=ENTRY)
    daemon.cli("wrap", file, *options, input=answers)
    assert '"--network", "mcp.example.com", "--port", "9696", "--"' in file.read_text()
    assert not saved(daemon)


def test_import_takes_the_offer_only_on_a_yes(start_daemon, tmp_path):
    daemon = start_daemon()
    file = config(tmp_path, far=ENTRY)
    unanswered = daemon.cli("import", file, input="")
    assert "boxd edit far --network mcp.example.com --port 9696" in unanswered.stdout
    assert saved(daemon)["far"]["command"] == "npx"

    assert "--replace" in daemon.cli("import", file, "--yes", check=False).stdout
    done = daemon.cli("import", file, "--yes", "--replace")
    assert "`boxd login far`" in done.stdout
    assert (saved(daemon)["far"]["url"], saved(daemon)["far"]["enabled"]) == (URL, False)


def test_a_profile_that_locks_the_network_allows_neither_the_remote_server_nor_the_port(start_daemon, tmp_path):
    daemon = start_daemon({"default_profile": "offline"})
    done = daemon.cli("import", config(tmp_path, far=ENTRY), "--yes")
    assert "cannot be a remote server" in done.stdout
    assert "port 9696 for a login, and cannot have that" in done.stdout
    assert "url" not in saved(daemon)["far"]


def test_a_paste_has_the_offer_and_the_ports_as_data(start_daemon):
    servers = {
        "far": {"command": "npx", "args": ["mcp-remote", URL]},
        "mail": {"command": "uvx", "args": ["workspace-mcp"], "env": {"REDIRECT_URI": "http://localhost:8000/back"}},
        "moved": {"command": "uvx", "args": ["workspace-mcp"], "env": {"WORKSPACE_MCP_PORT": "8100"}},
    }
    text = json.dumps({"mcpServers": servers})
    far, mail, moved = start_daemon().request("POST", "/v1/drafts/read", {"text": text})["servers"]
    assert far["remote_offer"] == {"spec": {"url": URL, "box": {}}, "obstacle": None, "notes": []}
    assert (mail["remote_offer"], mail["ports"], moved["ports"]) == (None, [8000], [8100])
    # Its own address is no service of the host's to be let through to.
    assert "localhost:8000" not in str(mail["hosts"])
