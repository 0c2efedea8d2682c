"""Who can reach the daemon."""

import grp
import os
import re

import httpx2
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


@pytest.fixture(scope="module")
def tokens(module_daemon):
    module_daemon.add({"command": "server", "args": ["private-argument"]}, "saved")
    return {
        "use": module_daemon.cli("token", "create", "use").stdout.removesuffix("\n"),
        "admin": module_daemon.cli("token", "create", "admin", "--admin").stdout.removesuffix("\n"),
    }


def over_tcp(daemon, method, path, token=None, **headers):
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.request(method, f"http://{daemon.tcp}{path}", headers=headers, trust_env=False)


def routes(daemon):
    paths = daemon.request("GET", "/openapi.json")["paths"]
    return {(method.upper(), re.sub("{.*}", "saved", path)) for path, methods in paths.items() for method in methods}


def test_the_socket_is_its_users_alone_unless_a_group_is_configured(daemon, start_daemon):
    assert daemon.socket.stat().st_mode & 0o777 == 0o600
    assert (daemon.home / "state").stat().st_mode & 0o777 == 0o700
    group = grp.getgrgid(os.getegid() or 65534)
    shared = start_daemon({"socket_group": group.gr_name}).socket.stat()
    assert (shared.st_mode & 0o777, shared.st_gid) == (0o660, group.gr_gid)


def test_over_tcp_only_health_and_the_end_of_a_login_need_no_token(daemon):
    for token in (None, "boxd_wrong"):
        replies = {
            path: over_tcp(daemon, method, path, token) for method, path in routes(daemon) | {("GET", "/openapi.json")}
        }
        public = {path for path, reply in replies.items() if reply.status_code != 401}
        assert public == {"/healthz", "/readyz", "/v1/logins/callback/saved"}
        # The page takes a login's `state` instead, and without one it finds no login.
        assert replies["/v1/logins/callback/saved"].status_code == 404
    assert replies["/v1/servers"].json()["error"]["code"] == "unauthorized"


def test_a_token_that_is_not_an_admins_can_only_list_and_use_saved_servers(daemon, tokens):
    allowed = {route for route in routes(daemon) if over_tcp(daemon, *route, tokens["use"]).status_code != 403}
    assert allowed == {
        *(("GET", path) for path in ("/healthz", "/readyz", "/v1/servers", "/v1/servers/saved")),
        ("POST", "/v1/servers/saved/prepare"),
        ("POST", "/v1/servers/saved/discover"),
        ("POST", "/v1/servers/saved/mcp"),
        ("POST", "/v1/console/sign-in"),
        ("GET", "/v1/tools"),
        ("POST", "/v1/tools/call"),
        ("POST", "/v1/mcp"),
        ("GET", "/v1/agents"),
        ("GET", "/v1/agents/saved"),
        ("POST", "/v1/agents/saved/mcp"),
        ("GET", "/v1/servers/saved/ws"),
        ("GET", "/v1/servers/saved/login"),
        ("GET", "/v1/logins"),
        ("GET", "/v1/logins/callback/saved"),
    }
    assert "private-argument" not in over_tcp(daemon, "GET", "/v1/servers", tokens["use"]).text
    assert "private-argument" in over_tcp(daemon, "GET", "/v1/servers", tokens["admin"]).text
    unsaved = daemon.request("POST", "/v1/servers", {"command": "server"})["name"]
    assert over_tcp(daemon, "POST", f"/v1/servers/{unsaved}/prepare", tokens["use"]).status_code == 403


def test_a_token_is_stored_hashed_and_can_be_revoked(daemon):
    token = daemon.cli("token", "create", "brief").stdout.strip()
    assert over_tcp(daemon, "GET", "/v1/servers", token).status_code == 200
    assert not [path for path in daemon.home.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    assert "brief" in daemon.cli("token", "ls").stdout
    assert "already" in daemon.cli("token", "create", "brief", check=False).stderr
    daemon.cli("token", "rm", "brief")
    assert over_tcp(daemon, "GET", "/v1/servers", token).status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "BOXD:5410"}, 200),
        ({"Host": "boxd", "Origin": "http://boxd"}, 200),
        ({"Host": "evil.example"}, 403),
        ({"Host": "localhost.evil.example"}, 403),
        ({"Host": "evil.example@localhost"}, 403),
        ({"Origin": "http://evil.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_host_and_origin_are_checked(daemon, tokens, headers, status):
    assert over_tcp(daemon, "GET", "/v1/servers", tokens["admin"], **headers).status_code == status


def test_the_relay_takes_a_token_in_its_address_which_is_never_logged(daemon, tokens):
    def status(query, **options):
        try:
            with connect(f"ws://{daemon.tcp}/v1/servers/{query}", proxy=None, **options):
                return 101
        except InvalidStatus as refusal:
            return refusal.response.status_code

    query = f"?token={tokens['use']}"
    assert status(f"saved/ws{query}") == 101
    assert status(f"saved/ws{query}", origin="http://evil.example") == 403
    assert (status("saved/ws"), status(f"missing/ws{query}")) == (401, 404)
    assert over_tcp(daemon, "GET", f"/v1/servers{query}").status_code == 401
    assert tokens["use"] not in daemon.output.read_text()
