"""Where a server may send the daemon. Names are resolved by a table, and no request leaves the test."""

import contextlib
from ipaddress import ip_address

import httpx2
import pytest
import trustme
from mcp.client.oauth import OAuthError

from boxd.errors import ProfileViolationError
from boxd.logins.sdk import network
from boxd.logins.target import LoginTarget
from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.remote import make_remote_plan
from boxd.registry.references import Server
from boxd.supervisor.buffers import Holding
from boxd.supervisor.remote.http import RemoteHttp
from tests.support import mocks
from tests.unit.logins.conftest import REDIRECT_URI, log_in, save

pytestmark = pytest.mark.anyio

ADDRESSES = {
    "public": ["93.184.216.34"],
    "private": ["10.1.2.3"],
    "loopback": ["127.0.0.1"],
    "metadata": ["169.254.169.254"],
    "mapped": ["::ffff:10.1.2.3"],
    "mixed": ["10.1.2.3", "93.184.216.34"],
}


@pytest.fixture
def sent(monkeypatch):
    """The requests that would have been sent."""

    async def resolve(host):
        if host.split(".")[0] not in ADDRESSES:
            raise OSError
        return [ip_address(text) for text in ADDRESSES[host.split(".")[0]]]

    async def record(self, request):
        requests.append(request)
        return httpx2.Response(200)

    requests = []
    monkeypatch.setattr(network, "resolve", resolve)
    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", record)
    for name in ("https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return requests


def client_for(url, config=None, **oauth):
    spec = parse_spec({"url": url, "oauth": oauth})
    config = Config.model_validate(config or {})
    target = LoginTarget(Server("a", "a", spec, None), make_remote_plan("a", spec, config, {}))
    transport = network.GuardedTransport(target, lambda: config, httpx2.create_ssl_context())
    return httpx2.AsyncClient(transport=transport, trust_env=False)


async def get(server, host, config=None, **oauth):
    async with client_for(f"https://{server}.example.com/mcp", config, **oauth) as http:
        await http.get(f"https://{host}.example.net/token")


@pytest.mark.parametrize(
    ("server", "reached"),
    [
        ("public", {"public", "mixed"}),
        ("mixed", {"public", "mixed"}),
        ("unknown", {"public", "mixed"}),
        ("private", {"public", "mixed", "private", "mapped"}),
        ("loopback", {"public", "mixed", "private", "mapped", "loopback"}),
    ],
)
async def test_a_server_leads_nowhere_more_private_than_itself(sent, server, reached):
    for host in ADDRESSES:
        sent.clear()
        if host in reached:
            await get(server, host)
            name = f"{host}.example.net"
            assert ip_address(sent[-1].url.host) == ip_address(ADDRESSES[host][-1])
            assert (sent[-1].headers["host"], sent[-1].extensions["sni_hostname"]) == (name, name)
        else:
            with pytest.raises(OAuthError, match="may not lead to"):
                await get(server, host)
            assert [request for request in sent if request.method == "GET"] == []


async def test_a_server_must_answer_at_the_private_address_that_it_claims(sent, monkeypatch):
    async def fail(self, request):
        sent.append(request)
        raise httpx2.ConnectError("certificate verify failed")

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", fail)
    with pytest.raises(httpx2.ConnectError):
        await get("private", "private")
    assert [request.extensions["sni_hostname"] for request in sent] == ["private.example.com"]


async def test_the_operator_can_name_a_private_issuer(sent):
    await get("public", "private", issuer="https://private.example.net")
    assert len(sent) == 1


async def test_behind_a_proxy_a_name_is_checked_unless_the_proxy_is_trusted_to(sent, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.example.com:3128")
    for host in ("private", "unknown"):
        with pytest.raises(OAuthError):
            await get("public", host)
    await get("public", "public")
    await get("public", "unknown", {"gate": {"proxy_resolves": True}})
    assert [request.url.host for request in sent] == ["public.example.net", "unknown.example.net"]


@pytest.mark.parametrize("name", ["login.example.com", "other.example.com"])
async def test_a_certificate_is_checked_against_the_name_and_not_the_address(monkeypatch, tmp_path, name):
    async def resolve(host):
        return [ip_address("127.0.0.1")]

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(network, "resolve", resolve)
    with mocks.web(authority.issue_cert("login.example.com")) as web:
        async with client_for("http://127.0.0.1:1/mcp") as http:
            if name == "login.example.com":
                assert (await http.get(f"https://{name}:{web.port}/")).text == f"hello {name}"
            else:
                with pytest.raises(httpx2.ConnectError, match="certificate"):
                    await http.get(f"https://{name}:{web.port}/")


async def test_the_profile_bounds_the_authorization_server_too(rig, far):
    async def allow(*origins):
        hosts = [f"127.0.0.1:{origin.port}" for origin in origins]
        await rig.reload(profiles={"bounded": {"ceilings": {"network": hosts}}})
        await save(rig, far.url, box={"profile": "bounded"})

    await allow(far)
    with pytest.raises(ProfileViolationError, match=str(far.issuer.port)):
        await rig.services.logins.start("far", None, REDIRECT_URI)
    assert far.issuer.seen == []
    await allow(far, far.issuer)
    assert (await log_in(rig)).state == "signed_in"


def bounded_to(*hosts, **config):
    profile = {"defaults": {"network": "deny"}, "ceilings": {"network": list(hosts)}}
    return {"profiles": {"bounded": profile}, "default_profile": "bounded", **config}


async def ask_the_server(host, config):
    plan = make_remote_plan("a", parse_spec({"url": f"https://{host}/mcp"}), Config.model_validate(config), {})
    http = RemoteHttp(plan, httpx2.create_ssl_context(), 1000, Holding(print), None)
    async with contextlib.aclosing(http), http.request("GET", plan.url, {}):
        pass


@pytest.mark.parametrize("entry", ["*.example.com", "{host}=public"])
@pytest.mark.parametrize("kind", ["private", "loopback", "mapped"])
async def test_a_url_leads_to_no_private_address_where_its_profile_wants_a_public_one(sent, entry, kind):
    host = f"{kind}.example.com"
    config = bounded_to(entry.format(host=host))
    with pytest.raises(ProfileViolationError, match="must be public"):
        await ask_the_server(host, config)
    async with client_for(f"https://{host}/mcp", config) as http:
        with pytest.raises(OAuthError, match="must be public"):
            await http.get(f"https://{host}/token")
    assert sent == []

    await ask_the_server(host, bounded_to(host))
    assert [request.url.host for request in sent] == [host]


async def test_a_url_that_must_be_public_is_sent_to_the_address_that_was_checked(sent):
    await ask_the_server("mixed.example.com", bounded_to("*"))
    (request,) = sent
    assert request.url.host == ADDRESSES["public"][0]
    assert request.headers["host"] == request.extensions["sni_hostname"] == "mixed.example.com"


async def test_a_proxy_resolves_a_url_that_must_be_public_only_if_it_is_trusted_to(sent, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.example.com:3128")
    with pytest.raises(ProfileViolationError, match="proxy_resolves"):
        await ask_the_server("unknown.example.com", bounded_to("*"))
    await ask_the_server("unknown.example.com", bounded_to("*", gate={"proxy_resolves": True}))
    assert [request.url.host for request in sent] == ["unknown.example.com"]
