"""A far end may go at any moment, and uvloop then raises where asyncio would do nothing."""

import asyncio
import contextlib
import socket
import struct
from ipaddress import IPv4Address

import pytest
import uvloop

from boxd.backends import Endpoint
from boxd.backends.streams import SocketStream
from boxd.gate import Gate
from boxd.model.config import GateConfig
from boxd.model.hosts import parse_rule
from boxd.streams import send


@contextlib.asynccontextmanager
async def connection_that_was_reset(listener):
    with socket.create_connection(listener.getsockname()) as far:
        reader, writer = await asyncio.open_connection(sock=listener.accept()[0])
        far.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    with pytest.raises(ConnectionResetError):
        await writer.wait_closed()
    yield reader, writer


def test_what_is_sent_to_a_stream_that_has_closed_is_dropped():
    async def use():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with connection_that_was_reset(listener) as (_, writer):
                with pytest.raises(RuntimeError, match="handler is closed"):
                    writer.write(b"late")
                return send(writer, b"late")

    assert uvloop.run(use()) is False


def test_the_gate_hangs_up_on_the_host_when_the_sandbox_has_gone_before_the_host_answered():
    async def use():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            _, port = listener.getsockname()
            gate = Gate([parse_rule(f"localhost:{port}")], GateConfig(), {}, refusals.append)
            with contextlib.closing(gate):
                async with connection_that_was_reset(listener) as inside:
                    await gate.connect(Endpoint(IPv4Address("127.0.0.1"), port), SocketStream(*inside))
            await asyncio.sleep(0.01)
            with listener.accept()[0] as outside:
                outside.settimeout(30)
                return outside.recv(1)

    refusals = []
    assert (uvloop.run(use()), refusals) == (b"", [])
