"""What boxd's own protocols add to uvicorn: the deadline for headers, the peer's uid, and WebSockets."""

import asyncio
import contextlib
import os

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from websockets.asyncio.client import connect, unix_connect
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode

from boxd.api.server import unix_listener
from boxd.api.websocket_asgi import connection_of
from tests.support.web import web_server

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60)]

SHORT_SEC = 0.5
GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


async def tell_the_client(request):
    await asyncio.sleep(float(request.query_params.get("wait", 0)))
    return JSONResponse(request.scope["client"])


async def echo(socket):
    await socket.accept()
    while (message := await socket.receive())["type"] == "websocket.receive":
        await socket.send(message | {"type": "websocket.send"})


def app(on_websocket=echo):
    return Starlette(routes=[Route("/", tell_the_client), WebSocketRoute("/", on_websocket)])


def open_websocket(address, **options):
    return connect(f"ws://{address[0]}:{address[1]}/", proxy=None, max_size=None, **options)


@contextlib.asynccontextmanager
async def raw_connection(address, first_bytes=b""):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(first_bytes)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def drip_headers_until_hung_up_on(reader, writer):
    """Gives what was received meanwhile. The connection is never silent for long, so only a deadline can end it."""
    writer.write(b"GET / HTTP/1.1\r\nHost: a\r\nSlow: ")
    reading = asyncio.create_task(reader.read())
    while not reading.done():
        if not writer.is_closing():
            writer.write(b"x")
        await asyncio.wait([reading], timeout=SHORT_SEC / 5)
    return b"" if isinstance(reading.exception(), ConnectionError) else reading.result()


async def test_a_new_connection_that_is_silent_or_slow_is_hung_up_on():
    async with web_server(app(), headers_timeout_sec=SHORT_SEC) as (_, address):
        async with raw_connection(address) as (reader, _):
            assert await reader.read() == b""
        async with raw_connection(address) as (reader, writer):
            assert await drip_headers_until_hung_up_on(reader, writer) == b""


async def test_a_websocket_request_that_cannot_be_parsed_gets_an_answer():
    chunked = UPGRADE.replace(b"Host: a", b"Host: a\r\nTransfer-Encoding: chunked")
    async with web_server(app()) as (_, address), raw_connection(address, chunked) as (reader, _):
        assert (await reader.read()).startswith(b"HTTP/1.1 400 ")


async def test_a_kept_connection_that_is_slow_with_its_next_headers_is_hung_up_on():
    async with (
        web_server(app(), headers_timeout_sec=SHORT_SEC) as (_, address),
        raw_connection(address, GET) as (reader, writer),
    ):
        assert (await reader.readuntil(b"]")).startswith(b"HTTP/1.1 200")
        assert await drip_headers_until_hung_up_on(reader, writer) == b""


async def test_a_slow_response_and_a_websocket_outlast_the_deadline_for_headers():
    pipelined = GET + GET.replace(b"/ ", b"/?wait=%f " % (3 * SHORT_SEC))
    async with (
        web_server(app(), headers_timeout_sec=SHORT_SEC) as (_, address),
        open_websocket(address) as socket,
        raw_connection(address, pipelined) as (reader, _),
    ):
        assert (await reader.read()).count(b"HTTP/1.1 200") == 2
        await socket.send("still here")
        assert await socket.recv() == "still here"


async def test_on_a_unix_socket_the_client_is_a_uid_and_a_pid(tmp_path):
    async def tell(socket):
        await socket.accept()
        await socket.send_text("{} {}".format(*socket.scope["client"]))

    path = tmp_path / "socket"
    async with web_server(app(tell), unix_listener(path, None)):
        async with httpx2.AsyncClient(transport=httpx2.AsyncHTTPTransport(uds=str(path))) as http:
            assert (await http.get("http://a/")).json() == [f"uid {os.geteuid()}", os.getpid()]
        async with unix_connect(str(path)) as socket:
            assert await socket.recv() == f"uid {os.geteuid()} {os.getpid()}"


async def test_over_tcp_the_client_is_an_address():
    async with web_server(app()) as (_, address), raw_connection(address, GET) as (reader, writer):
        port = writer.get_extra_info("sockname")[1]
        assert (await reader.readuntil(b"]")).endswith(b'["127.0.0.1",%d]' % port)


async def test_messages_of_every_shape_arrive_whole_and_a_ping_is_answered():
    async with web_server(app()) as (_, address), open_websocket(address) as socket:
        for sent in ("", "天気", "x" * 300_000, b"\xff"):
            await socket.send(sent)
            assert await socket.recv() == sent
        await socket.send(["", "in ", "pieces"])
        assert await socket.recv() == "in pieces"
        await (await socket.ping())


async def test_the_texts_of_one_read_are_taken_together_up_to_a_binary_message():
    async def count(socket):
        await socket.accept()
        connection = connection_of(socket.scope)
        taken.set_result([await connection.receive(), connection.take_texts(), await connection.receive()])

    taken = asyncio.Future()
    frames = [Frame(Opcode.TEXT, b"%d" % number) for number in range(3)] + [Frame(Opcode.BINARY, b"end")]
    async with web_server(app(count)) as (_, address), raw_connection(address, UPGRADE) as (reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"".join(frame.serialize(mask=True) for frame in frames))
        assert await taken == ["0", ["1", "2"], b"end"]


@pytest.mark.parametrize(("payload", "code"), [(b"\xff", 1007), (b"x" * (2 * 2**20 + 1), 1009)], ids=["bad", "large"])
async def test_a_text_that_is_not_allowed_closes_the_websocket(payload, code):
    frame = Frame(Opcode.TEXT, payload).serialize(mask=True)
    async with web_server(app(), max_message_mb=1) as (_, address), raw_connection(address, UPGRADE) as streams:
        reader, writer = streams
        await reader.readuntil(b"\r\n\r\n")
        writer.write(frame[:100])
        close_frame = await reader.read()
        assert (close_frame[0], int.from_bytes(close_frame[2:4])) == (0x88, code)


async def refuse_with_a_body(socket):
    await socket.send_denial_response(JSONResponse("No.", 401))


async def refuse(socket):
    await socket.close()


async def crash(socket):
    raise KeyError


@pytest.mark.parametrize(
    ("route", "status", "body"),
    [(refuse_with_a_body, 401, b'"No."'), (refuse, 403, b"Forbidden\n"), (crash, 500, b"Internal Server Error\n")],
)
async def test_a_websocket_that_is_not_accepted_gets_an_http_response(route, status, body):
    async with web_server(app(route)) as (_, address):
        with pytest.raises(InvalidStatus) as refusal:
            await open_websocket(address)
    assert (refusal.value.response.status_code, refusal.value.response.body) == (status, body)


async def test_an_opening_request_that_is_not_valid_is_refused():
    short_key = UPGRADE.replace(b"AAAA", b"")
    long_header = UPGRADE.replace(b"Host: a", b"Host: a\r\nLong: " + b"x" * 9000)
    async with web_server(app()) as (_, address):
        async with raw_connection(address, short_key) as (reader, _):
            assert (await reader.read()).startswith(b"HTTP/1.1 400")
        async with raw_connection(address, long_header) as (reader, _):
            # Before version 17, websockets hangs up without a response.
            assert (await reader.read())[:12] in (b"HTTP/1.1 431", b"")


@pytest.mark.parametrize("is_flooded", [False, True])
async def test_a_client_that_answers_no_ping_is_cut_off_even_with_data_waiting_for_it(is_flooded):
    async def talk(socket):
        await socket.accept()
        connection = connection_of(socket.scope)
        while is_flooded and connection.is_open:
            await connection.send_texts(["x" * 2**20])
        ending.set_result(await socket.receive())

    ending = asyncio.Future()
    async with (
        web_server(app(talk), client_timeout_sec=SHORT_SEC) as (server, address),
        raw_connection(address, UPGRADE),
    ):
        assert await ending == {"type": "websocket.disconnect", "code": 1006}
        assert not server.has_unsent_data


async def test_a_client_that_answers_pings_is_kept():
    async with web_server(app(), client_timeout_sec=1) as (_, address), open_websocket(address) as socket:
        await asyncio.sleep(2)
        await socket.send("still here")
        assert await socket.recv() == "still here"


async def test_a_client_is_kept_while_its_answer_is_among_what_the_route_has_left_unread():
    async def read_late(socket):
        await socket.accept()
        await asyncio.sleep(2)
        sizes = [len(await socket.receive_text()) for _ in range(3)]
        await socket.send_json(sizes)

    async with web_server(app(read_late), client_timeout_sec=1) as (_, address), open_websocket(address) as socket:
        for _ in range(3):
            await socket.send("x" * 2**20)
        assert await socket.recv() == f"[{2**20},{2**20},{2**20}]"


async def test_a_websocket_that_is_open_when_the_server_closes_is_told():
    async with web_server(app()) as (_, address):
        socket = await open_websocket(address)
    with pytest.raises(ConnectionClosed) as closed:
        await socket.recv()
    assert closed.value.rcvd.code == 1012
