"""`boxd login` and `boxd logout`."""

import json
import signal
import socket
from urllib.parse import urlsplit

import httpx2
import pytest

from boxd.cli.commands.logins import name_for
from tests.support.harness import eventually
from tests.support.protected import approve, protected_server
from tests.support.protected.command import logging_in
from tests.support.protected.issuer import Consent
from tests.support.protected.web import Answer
from tests.support.stage import catalog, run, said


@pytest.fixture
def far():
    with protected_server() as server:
        yield server


@pytest.fixture
def name(daemon, far):
    return daemon.add({"url": far.url})


def visit(address):
    return httpx2.get(address, trust_env=False)


def state_in_ls(daemon, name):
    return next(line for line in daemon.cli("ls").stdout.splitlines() if line.startswith(f"{name} "))


def test_each_step_from_a_url_names_the_next(daemon, far):
    assert "`boxd test notes`" in daemon.cli("add", "notes", "--url", far.url).stderr
    assert "`boxd login notes`" in daemon.cli("test", "notes", check=False).stderr
    assert "needs a login" in state_in_ls(daemon, "notes")

    with logging_in(daemon, "notes", "--no-browser") as login:
        page = visit(approve(login.address))
        assert login.status() == 0
        assert login.stderr.endswith("Logged in to notes.\nIt has 2 tools.\n")
    assert "boxd is now logged in to notes" in page.text
    assert page.headers["referrer-policy"] == "no-referrer"
    assert "logged in" in state_in_ls(daemon, "notes")

    assert daemon.cli("logout", "notes").stderr == "Logged out of notes.\n"
    assert [consent.is_revoked for consent in far.issuer.consents] == [True]
    assert "no login" in daemon.cli("logout", "notes").stderr


def test_tools_that_only_a_login_brings_out_are_named_with_the_way_to_accept_them(daemon, far, name):
    def list_one_tool_to_anyone(request):
        if request.path != "/mcp" or request.headers["Authorization"] or "tools/call" in request.body:
            return None
        request.headers["Authorization"] = "Bearer anyone"
        answer = far.answer(request)
        if "tools/list" in request.body:
            del answer.body["result"]["tools"][0]
        return answer

    consent_for = far.issuer.consent_for
    anyone = Consent("none", "anyone", ["read"], far.url)
    far.issuer.consent_for = lambda token: anyone if token == "anyone" else consent_for(token)
    far.intercept = list_one_tool_to_anyone
    assert [tool["name"] for tool in daemon.request("POST", f"/v1/servers/{name}/discover")["tools"]] == ["write"]

    with logging_in(daemon, name, "--no-browser") as login:
        login.paste(approve(login.address))
        assert login.status() == 0
        assert "It has 1 tool that can be used now.\n" in login.stderr
        assert login.stderr.endswith(f"until you accept them with `boxd trust {name}`: whoami\n")
    daemon.request("POST", f"/v1/servers/{name}/trust")
    assert said(run(daemon, f"mcp__{name}__whoami"))["user"] == "alice"


@pytest.mark.parametrize("code", [-32022, -32600])
def test_a_server_that_has_no_handshake_still_asks_for_the_login(daemon, far, name, code):
    refusal = Answer(400, {"jsonrpc": "2.0", "id": 0, "error": {"code": code, "message": "only 2026-07-28"}})

    def refuse_older_clients(request):
        is_for_sse = (request.method, request.path) == ("GET", "/mcp")
        return refusal if is_for_sse or '"initialize"' in request.body else None

    far.intercept = refuse_older_clients
    assert catalog(daemon, servers=name)["servers"][0]["error"]["code"] == "login_required"


def test_a_url_is_saved_once_and_logged_in_to(daemon, far):
    for user in ("alice", "bob"):
        with logging_in(daemon, far.url, "--no-browser") as login:
            login.paste(approve(login.address, user))
            assert login.status() == 0
            assert ("Saved remote." in login.stderr) == (user == "alice")
        assert said(run(daemon, "mcp__remote__whoami"))["user"] == user

    assert "already" in daemon.cli("login", "remote", "--url", f"{far.url}/other", check=False).stderr
    assert daemon.request("GET", "/v1/servers/remote")["url"] == far.url
    with protected_server() as other, logging_in(daemon, other.url, "--no-browser") as login:
        assert "Saved remote-2." in login.stderr


def test_a_url_is_saved_only_if_it_answers_as_mcp_or_wants_a_key(daemon, far):
    def refusal(url):
        return daemon.cli("login", "typo", "--url", url, "--timeout", "0.05", check=False).stderr

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "connection attempts failed. Nothing was saved." in refusal(f"http://127.0.0.1:{deaf.getsockname()[1]}/")
    assert "answered HTTP 404" in refusal(f"{far.origin}/mpc")
    far.intercept = lambda request: Answer(401 if request.path == "/mcp" else 404)
    assert "Saved typo." in refusal(far.url)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://mcp.example.com/mcp", "example"),
        ("https://tickets.example.co.uk/", "tickets"),
        ("http://[::1]:8000/mcp", "remote"),
    ],
)
def test_a_name_comes_from_the_host(url, name):
    assert name_for(url) == name


def test_only_the_answer_ends_the_wait_when_it_is_pasted(daemon, name):
    with logging_in(daemon, name, "--no-browser") as login:
        callback = approve(login.address)
        for slip in ("what?", login.address, callback.replace("state=", "state=x")):
            login.paste(slip)
        eventually(lambda: login.stderr.count("not this login's answer") == 3)
        login.paste(f" '{callback.removeprefix('http://')}' \r")
        assert login.status() == 0


def test_stray_requests_and_a_closed_stdin_leave_it_waiting(daemon, name):
    with logging_in(daemon, name, "--no-browser") as login:
        login.stdin.close()
        target = urlsplit(login.parameter("redirect_uri"))
        for stray in ("/favicon.ico", f"{target.path}?code=a&state=b", f"{target.path}?error=access_denied"):
            assert visit(f"http://{target.netloc}{stray}").status_code == 404
        address = (target.hostname, target.port)
        with socket.create_connection(address), socket.create_connection(address) as noisy:
            noisy.sendall(b"\x16\x03\x01" * 30_000)
            assert visit(approve(login.address)).status_code == 200
            assert login.status() == 0


def test_half_a_line_on_stdin_does_not_keep_the_browser_waiting(daemon, name):
    with logging_in(daemon, name, "--no-browser") as login:
        print("http://", end="", file=login.stdin, flush=True)
        assert visit(approve(login.address)).status_code == 200


def test_a_denial_is_told_to_the_browser_and_to_the_terminal(daemon, name):
    with logging_in(daemon, name, "--no-browser") as login:
        assert "has failed" in visit(approve(login.address, decision="deny")).text
        assert login.status() == 1
        assert "Access was declined" in login.stderr


def test_it_ends_at_ctrl_c_at_its_timeout_and_when_the_server_is_removed(daemon, name):
    with logging_in(daemon, name, "--no-browser") as login:
        login.process.send_signal(signal.SIGINT)
        assert login.status() == 130
        assert "cancelled" in login.stderr

    late = daemon.cli("login", name, "--no-browser", "--timeout", "0.05", "--port", "0", check=False)
    assert late.returncode == 1
    assert (
        f"not finished within 0.05 s.\nhint: To try again, run `boxd login {name} --port 0 --no-browser`" in late.stderr
    )

    with logging_in(daemon, name, "--no-browser") as login:
        daemon.request("DELETE", f"/v1/servers/{name}")
        assert login.status() == 1


def test_a_registered_client_comes_back_to_its_own_address(daemon, far):
    far.issuer.allows_registration = False
    assert "http://127.0.0.1:5417/callback" in daemon.cli("login", daemon.add({"url": far.url}), check=False).stderr
    name = daemon.add({"url": far.url, "oauth": {"client_id": "ours", "client_secret": "its-secret"}})
    assert daemon.request("GET", f"/v1/servers/{name}/login")["redirect_uri"] == "http://127.0.0.1:5417/callback"

    with socket.create_server(("127.0.0.1", 0)) as taken:
        registered = f"http://localhost:{taken.getsockname()[1]}/back"
        daemon.request("PATCH", f"/v1/servers/{name}", {"oauth": {"redirect_uri": registered}})
        assert "Address already in use" in daemon.cli("login", name, check=False).stderr
    far.issuer.add_client("ours", "its-secret", [registered])
    with logging_in(daemon, name, "--no-browser") as login:
        visit(approve(login.address))
        assert login.status() == 0
    assert said(run(daemon, f"mcp__{name}__whoami"))["client"] == "ours"


def test_a_server_that_takes_no_login_says_why(daemon, far):
    def refusal(spec):
        done = daemon.cli("login", daemon.add(spec), "--no-browser", check=False)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr

    assert "local server" in refusal({"command": "true"})
    credentials = {"client_id": "robot", "client_secret": "its-secret", "grant": "client_credentials"}
    assert "needs no login" in refusal({"url": far.url, "oauth": credentials})
    far.intercept = lambda request: Answer(404)
    assert "answered HTTP 404" in refusal({"url": far.url})
    far.intercept = lambda request: Answer(401 if request.path == "/mcp" else 404)
    assert "If it takes a key" in refusal({"url": far.url})

    def answer_without_a_token(request):
        if not request.body:
            return Answer(404)
        result = {"supportedVersions": ["2026-07-28"], "capabilities": {}, "resultType": "complete"}
        return Answer(200, {"jsonrpc": "2.0", "id": json.loads(request.body).get("id"), "result": result})

    far.intercept = answer_without_a_token
    assert "it may need none" in refusal({"url": far.url})
