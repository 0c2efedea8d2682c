"""State that an earlier release wrote opens whole.

tests/fixtures/schema-3 is the database, as SQL, and the kept HOMEs of a daemon at commit 391870f. Its server `notes`
gives back the note in its HOME, which it finds by an absolute path that it stored there, and then its KEY.
"""

import contextlib
import json
import shutil
import sqlite3

import httpx2
import pytest

from tests.support.harness import REPOSITORY

FIXTURE = REPOSITORY / "tests/fixtures/schema-3"
ANNS_TOKEN = "boxd_-NZlk9G8TlBNnpmJCfo2MWA_EtakcjQUazC92yKGowY"
ADMINS_TOKEN = "boxd_bChPedPD-wVTv-NpXh0D7J9yqxWjASS87v6H0oGSWBQ"


@pytest.fixture
def upgraded(start_daemon, tmp_path):
    state = tmp_path / "home/state"
    shutil.copytree(FIXTURE / "homes", state / "homes")
    with contextlib.closing(sqlite3.connect(state / "boxd.db")) as database:
        database.executescript((FIXTURE / "boxd.sql").read_text())
    return start_daemon({"listen": "127.0.0.1:0"}, folder=tmp_path)


def over_tcp(daemon, token, method, path, body=None):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx2.request(
        method, f"http://{daemon.tcp}{path}", headers=headers, json=body, timeout=120, trust_env=False
    )


def test_servers_secrets_tokens_agents_and_homes(upgraded):
    upgraded.stop()
    upgraded.start()  # A second start finds nothing more to migrate.
    notes, remote = over_tcp(upgraded, ADMINS_TOKEN, "GET", "/v1/servers").json()["servers"]
    assert (remote["url"], remote["enabled"]) == ("https://mcp.example.com/mcp?api_key=<hidden>", False)
    assert over_tcp(upgraded, ANNS_TOKEN, "GET", "/v1/sessions").status_code == 403

    call = {"name": "mcp__notes__swap_note", "arguments": {}}
    for token, wanted in (ADMINS_TOKEN, "the operator's stored-secret"), (ANNS_TOKEN, "ann's anns-key"):
        assert over_tcp(upgraded, token, "POST", "/v1/tools/call", call).json()["content"][0]["text"] == wanted

    asked = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "swap-note", "arguments": {}}}
    ran = upgraded.cli("run", "--name", "jotter", "--persist", "--", "python3", *notes["args"], input=json.dumps(asked))
    assert json.loads(ran.stdout)["result"]["content"][0]["text"] == "the editor's "

    assert upgraded.request("POST", "/v1/daemon/gc")["homes"] == 1
    left = sorted(path.read_text() for path in upgraded.home.rglob("note"))
    assert left == ["ann's", "the editor's", "the operator's"]


def test_names_and_pins(upgraded):
    # With the first of two alike tools off, only the stored names keep the second from taking its name.
    upgraded.request("PATCH", "/v1/servers/notes", {"disabled_tools": ["swap-note"]})
    # The next listing then asks the server, whose tool `shifty` has changed since it was pinned.
    upgraded.request("POST", "/v1/servers/notes/restart")
    catalog = upgraded.request("GET", "/v1/tools?servers=notes")
    assert [tool["name"] for tool in catalog["tools"]] == ["mcp__notes__swap_note_78947ef9"]
    assert catalog["servers"][0]["held"] == ["shifty"]
