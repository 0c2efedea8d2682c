"""A proxy that does not plainly open the tunnel gives no connection, and its password is in no error."""

import asyncio
import contextlib

import pytest

from boxd.gate.proxy import open_tunnel

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def proxy_that_says(reply):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"ada:hunter2@127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_what_follows_the_proxys_consent_is_the_tunnel():
    async with proxy_that_says(b"HTTP/1.1 200 OK\r\n\r\nhello") as proxy:
        tunnel = await open_tunnel(proxy, "example.test", 443)
        assert await tunnel.read(9) == b"hello"
        tunnel.reset()


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (b"", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\n", "not HTTP"),
        (b"SSH-2.0-server\r\n\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\nLong: " + b"x" * 100_000, "not HTTP"),
        (b"HTTP/1.1 403 Forbidden\r\n\r\n", "proxy_resolves"),
        (b"HTTP/1.1 407 Log in\r\n\r\n", "407 to CONNECT example.test:443"),
    ],
    ids=["silence", "cut short", "another protocol", "endless", "forbidden", "login"],
)
async def test_any_other_reply_is_a_failure(reply, said):
    async with proxy_that_says(reply) as proxy:
        with pytest.raises(ConnectionError, match=said) as error:
            await open_tunnel(proxy, "example.test", 443)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(("form", "said"), [("socks5://{}", "only to http"), ("http://{}x", "not valid")])
async def test_a_proxy_that_cannot_be_used_is_a_failure(form, said):
    async with proxy_that_says(b"HTTP/1.1 200 OK\r\n\r\n") as proxy:
        with pytest.raises(ConnectionError, match=said) as error:
            await open_tunnel(form.format(proxy), "example.test", 443)
    assert "hunter2" not in str(error.value)
