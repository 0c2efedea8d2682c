import httpx2
import pytest

from tests.support.stage import HELLO


def test_at_its_expiry_a_tokens_session_ends_and_it_is_told_why_also_after_a_restart(start_daemon):
    daemon = start_daemon({"listen": "127.0.0.1:0"})
    lasting = daemon.cli("token", "create", "lasting", "--expires-in", "30d").stdout.strip()

    def client(token):
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
        return httpx2.Client(base_url=f"http://{daemon.tcp}", headers=headers, trust_env=False, timeout=60)

    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    # The first session loads the SDK, which would use up much of the short token's time.
    with client(lasting) as http:
        assert http.post("/v1/mcp", json=hello).is_success
    brief = daemon.request("POST", "/v1/tokens", {"name": "brief", "expires_in_sec": 2})["token"]
    with client(brief) as http:
        opened = http.post("/v1/mcp", json=hello)
        # On a very slow machine the token has expired already, and this is a plain refusal.
        listening = http.get("/v1/mcp", headers={"Mcp-Session-Id": opened.headers.get("mcp-session-id", "")})
        assert "The token has expired." in listening.text

    daemon.stop()
    daemon.start()
    with client(brief) as refused, client(lasting) as admitted:
        assert refused.get("/v1/tools").json()["error"]["message"] == "The token has expired."
        assert admitted.get("/v1/tools").is_success
    rows = daemon.cli("token", "ls").stdout.splitlines()
    assert [row.split()[0] for row in rows if "expired" in row] == ["brief"]


@pytest.mark.parametrize("seconds", [0, -1, 1e30, "1h", True])
def test_a_lifetime_that_makes_no_sense_is_refused(daemon, seconds):
    reply = daemon.http.post("/v1/tokens", json={"name": "odd", "expires_in_sec": seconds})
    assert (reply.status_code, "expires_in_sec" in reply.text) == (400, True)
