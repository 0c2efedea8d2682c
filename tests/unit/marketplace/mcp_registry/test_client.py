"""The registry's client, against the stand-in."""

import gzip
import json
import threading

import pytest
import trustme

from boxd.errors import (
    DisabledError,
    InvalidRequestError,
    NotFoundError,
    RegistryUnavailableError,
    SecretUnavailableError,
)
from boxd.marketplace.mcp_registry import client as registry_client
from boxd.marketplace.mcp_registry import http as registry_http
from boxd.marketplace.mcp_registry.client import MAX_PAGES, RegistryClient
from boxd.model.config import MEGABYTE, Config
from tests.support import mocks
from tests.support.mcp_registry import OFFICIAL, Reply, mcp_registry, server_json

pytestmark = pytest.mark.anyio

TIME = "com.example/time"
TOKEN = "the-companys-token"


def client_for(url, token=None, **table):
    config = Config(registry={"url": url, "token_secret": None if token is None else "registry", **table})
    return RegistryClient(lambda: config, {"registry": token}.__getitem__)


def names(answer):
    return [record.name for record in answer.records]


@pytest.fixture
def registry():
    with mcp_registry(server_json(TIME)) as registry:
        yield registry


@pytest.fixture
def client(registry):
    return client_for(registry.url)


async def test_a_search_reads_every_page_and_gives_only_latest_versions(registry, client):
    registry.max_page_size = 2
    registry.add(*(server_json(f"com.example/runtime{number}") for number in range(4)), server_json(TIME, "2.0.0"))
    registry.add(server_json("com.example/weather"))

    answer = await client.search("Time")

    assert names(answer) == [TIME, *(f"com.example/runtime{number}" for number in range(4))]
    assert answer.records[0].version == "2.0.0"
    assert answer.is_complete
    assert len(registry.exchanges) == 3


async def test_several_words_are_found_in_any_order_if_one_is_in_the_name(registry, client):
    registry.add(
        server_json("com.example/calendar", description="Events in Acme's calendar."),
        server_json("com.acme/agenda", title="Calendar"),
        server_json("org.example/calendar"),
    )
    for text in ("acme calendar", "calendar  ACME mcp server"):
        assert set(names(await client.search(text))) == {"com.example/calendar", "com.acme/agenda"}


async def test_a_word_that_is_too_short_for_the_registry_is_matched_by_boxd(registry, client):
    registry.add(server_json("com.example/s3-files"), server_json("com.example/files"))
    assert names(await client.search("s3 files")) == ["com.example/s3-files"]
    assert [each.target.partition("&")[0] for each in registry.exchanges] == ["/v0.1/servers?search=files"]


async def test_a_word_that_most_names_begin_with_still_finds_its_servers(registry, client):
    registry.max_page_size = 2
    registry.add(*(server_json(f"io.github.alice/notes{number}") for number in range(3 * MAX_PAGES)))
    registry.add(server_json("io.github.zed/mcp-github-stats"), server_json("io.github.github/github-mcp-server"))

    answer = await client.search("github")

    assert names(answer) == ["io.github.github/github-mcp-server", "io.github.zed/mcp-github-stats"]
    assert not answer.is_complete


@pytest.mark.parametrize(("cursor", "requests"), [(lambda count: "same", 2), (lambda count: f"c{count}", MAX_PAGES)])
async def test_paging_ends_though_the_registry_always_has_a_next_page(registry, client, cursor, requests):
    registry.override = lambda _: Reply(
        {"servers": [{"server": server_json(TIME)}], "metadata": {"nextCursor": cursor(len(registry.exchanges))}}
    )
    answer = await client.versions(TIME)
    assert (names(answer), answer.is_complete, len(registry.exchanges)) == ([TIME], False, requests)


async def test_a_slow_registry_gives_the_pages_that_came_in_time(registry, client, monkeypatch):
    monkeypatch.setattr(registry_client, "PAGING_SEC", 0)
    registry.max_page_size = 1
    registry.add(server_json("com.example/uptime"))
    answer = await client.search("time")
    assert (names(answer), answer.is_complete) == ([TIME], False)


async def test_malformed_entries_are_counted_and_spoil_no_other(registry, client):
    malformed = [
        None,
        {"server": []},
        {"server": {"name": "com.example/time2"}},
        {"server": server_json("com.example/time\x1b[2J")},
        {"server": server_json("--time")},
        {"server": server_json("com.example/time3", "1\n2")},
        {"server": server_json("com.example/time4"), "_meta": {OFFICIAL: {"status": "blocked"}}},
    ]
    odd = {"server": server_json(TIME, description=7, title="\ud800" * 5000), "_meta": {OFFICIAL: []}}
    registry.override = Reply({"servers": [*malformed, odd], "metadata": None})

    answer = await client.search("time")

    assert (names(answer), answer.unreadable) == ([TIME], len(malformed))
    assert (answer.records[0].description, len(answer.records[0].title)) == ("", 1000)


@pytest.mark.parametrize("value", [b"[" * 2000 + b"]" * 2000, b"9" * 5000, b'"\xff"'], ids=["deep", "long", "bytes"])
async def test_a_value_that_python_cannot_parse_spoils_no_entry(registry, client, value):
    description = '\\"' + "[" * 100
    servers = [{"server": server_json(TIME, description=description, _meta={"x": "VALUE"}, title="Time")}]
    registry.override = Reply(json.dumps({"servers": servers}).encode().replace(b'"VALUE"', value))
    (record,) = (await client.search("time")).records
    assert (record.description, record.document["title"]) == (description, "Time")


@pytest.mark.parametrize("version", ["1.0.0+build.5", "2026/01", "1 ?#%2F"])
async def test_names_and_versions_are_encoded(registry, client, version):
    document = server_json(TIME, version, packages=[{"identifier": "time"}])
    registry.add(document, server_json(TIME, "9"))
    assert (await client.get(TIME, version)).record.document == document
    assert "+" not in registry.exchanges[0].target


@pytest.mark.parametrize(("name", "version"), [("..", None), ("a/b/c", None), ("", None), (TIME, ".."), (TIME, "")])
async def test_what_is_no_name_or_version_is_never_sent(registry, client, name, version):
    with pytest.raises(InvalidRequestError):
        await client.get(name, version)
    assert not registry.exchanges


async def test_deprecated_and_deleted_versions_say_so(registry, client):
    registry.add(server_json(TIME, "2.0.0"))
    registry.deprecate(TIME, "1.0.0", "Use the clock.")
    registry.delete(TIME, "2.0.0", "It had malware.")

    listed = [(each.version, each.status, each.status_message) for each in (await client.versions(TIME)).records]
    assert listed == [("2.0.0", "deleted", "It had malware."), ("1.0.0", "deprecated", "Use the clock.")]
    assert (await client.get(TIME, "2.0.0")).record.status == "deleted"
    assert (await client.get(TIME)).record.version == "1.0.0"
    assert [record.status for record in (await client.search("time")).records] == ["deprecated"]


async def test_a_deleted_server_is_found_only_by_its_full_name(registry, client):
    registry.delete(TIME)
    assert names(await client.search("time")) == []
    assert names(await client.search("example/time")) == []
    assert [record.status for record in (await client.search(TIME)).records] == ["deleted"]
    assert (await client.get(TIME)).record.status == "deleted"


async def test_a_publisher_cannot_set_its_own_status(registry, client):
    registry.add(server_json(TIME, "2", status="active", _meta={OFFICIAL: {"status": "active"}}))
    registry.delete(TIME)
    assert (await client.get(TIME, "2")).record.status == "deleted"


async def test_what_the_registry_lacks_is_not_found(client):
    with pytest.raises(NotFoundError, match=r"no server named com\.example/clock"):
        await client.get("com.example/clock")
    with pytest.raises(NotFoundError, match=r"no server named com\.example/clock"):
        await client.versions("com.example/clock")
    with pytest.raises(NotFoundError, match="no version 3 of") as missing:
        await client.get(TIME, "3")
    assert f"`boxd info {TIME} --versions`" in missing.value.hint


@pytest.mark.parametrize("sent", [server_json("com.example/other", "2"), server_json(TIME, "3")])
async def test_another_entry_than_was_asked_for_is_refused(registry, client, sent):
    registry.override = Reply({"server": sent})
    with pytest.raises(RegistryUnavailableError, match="another server or version"):
        await client.get(TIME, "2")


async def test_a_wrong_address_is_not_taken_for_a_missing_server(registry):
    with pytest.raises(RegistryUnavailableError, match="does not answer like an MCP registry"):
        await client_for(f"{registry.url}/wrong").get(TIME)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Reply(b"", 503), "is down (HTTP 503)"),
        (Reply(b"", 429, {"Retry-After": "17"}), "Try again in 17 s"),
        (Reply(b"", 429, {"Retry-After": "soon"}), "too many requests"),
        (Reply(b"", 401), "token_secret"),
        (Reply(b"", 422), "three letters"),
        (Reply(b"", 404), "does not answer like an MCP registry"),
        (Reply(b"<html>Sign in</html>"), "does not answer like an MCP registry"),
        (Reply({"servers": "none"}), "does not answer like an MCP registry"),
        (Reply(b"[" * 100_000), "does not answer like an MCP registry"),
        (Reply(b" " * (4 * MEGABYTE + 1)), "more than 4 MB"),
        (Reply(gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"}), "compressed"),
        (Reply(b"{", headers={"Content-Length": "9"}), "broke off"),
        (Reply(b"", 302, {"Location": "/again"}), "redirects in a loop"),
        (Reply(b"", 302, {"Location": "http://127.0.0.1:port"}), "not valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_each_failure_has_its_own_words(registry, client, reply, words):
    registry.override = reply
    with pytest.raises(RegistryUnavailableError) as raised:
        await client.search("time zone")
    assert words in f"{raised.value.message} {raised.value.hint}"


async def test_a_registry_that_never_answers_is_given_up(registry, client, monkeypatch):
    monkeypatch.setattr(registry_http, "REPLY_TIMEOUT_SEC", 0.05)
    test_is_over = threading.Event()
    registry.override = lambda _: test_is_over.wait() and None
    with pytest.raises(RegistryUnavailableError, match="did not answer within"):
        await client.get(TIME)
    test_is_over.set()


async def test_an_answer_is_reused_and_stands_in_while_the_registry_is_down(registry, client):
    assert (await client.get(TIME)).stale is None
    registry.add(server_json(TIME, "2"))
    assert (await client.get(TIME)).record.version == "1.0.0"
    assert (await client.get(TIME, refresh=True)).record.version == "2"

    registry.is_down = True
    found = await client.get(TIME, refresh=True)
    assert found.record.version == "2"
    assert "broke off" in found.stale.reason
    with pytest.raises(RegistryUnavailableError):
        await client.search("time")


async def test_after_a_reload_no_answer_of_the_earlier_registry_is_used(registry):
    config = Config(**registry.config)
    client = RegistryClient(lambda: config, None)
    assert names(await client.search("time")) == [TIME]
    with mcp_registry(server_json("org.example/time")) as other:
        config = Config(**other.config)
        assert names(await client.search("time")) == ["org.example/time"]


async def test_a_registry_that_is_switched_off_is_not_asked(registry):
    with pytest.raises(DisabledError):
        await client_for(registry.url, enabled=False).search("time")
    assert not registry.exchanges


async def test_a_companys_registry_has_a_path_and_a_token():
    with mcp_registry(server_json(TIME), base_path="/teams/mcp", token=TOKEN) as registry:
        assert names(await client_for(f"{registry.url}/v0.1/", f"{TOKEN}\n").search("time")) == [TIME]

        with pytest.raises(RegistryUnavailableError, match="refused the token") as raised:
            await client_for(registry.url, "an-old-token").search("time")
        assert "an-old-token" not in str(raised.value.as_json())

        with pytest.raises(SecretUnavailableError) as raised:
            await client_for(registry.url, f"{TOKEN}\r\nX: y").search("time")
        assert TOKEN not in str(raised.value.as_json())


async def test_a_redirect_is_followed_only_within_the_registrys_origin(registry):
    client = client_for(f"{registry.url}/old", TOKEN)

    def move_to(url):
        registry.override = lambda target: target.startswith("/old") and Reply(b"", 308, {"Location": url + target[4:]})

    with mcp_registry(server_json(TIME)) as other:
        move_to(other.url)
        with pytest.raises(RegistryUnavailableError, match=f"redirects to {other.url}"):
            await client.get(TIME)
        assert not other.exchanges

    move_to(registry.url)
    assert (await client.get(TIME)).record.name == TIME
    assert registry.exchanges[-1].headers["authorization"] == f"Bearer {TOKEN}"


async def test_the_daemons_proxy_and_certificates_are_used(monkeypatch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with (
        mcp_registry(server_json(TIME), certificate=authority.issue_cert("registry.example.com")) as registry,
        mocks.proxy(int(registry.url.rpartition(":")[2])) as proxy,
    ):
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "localhost")
        client = client_for("https://registry.example.com")
        with pytest.raises(RegistryUnavailableError, match=r"cannot be reached.*certificate"):
            await client.get(TIME)

        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert (await client.get(TIME)).record.name == TIME
        assert set(proxy.seen) == {"registry.example.com:443"}


async def test_a_proxy_that_cannot_be_used_is_named_without_its_password(client, monkeypatch):
    monkeypatch.setenv("https_proxy", "gopher://me:hunter2@proxy.example.com")
    with pytest.raises(RegistryUnavailableError, match="proxy") as raised:
        await client.get(TIME)
    assert "hunter2" not in str(raised.value.as_json())
