"""A backend connects to a port on the loopback of a session that has no network."""

import asyncio
import contextlib
from dataclasses import replace

from tests.contract.driver import PRIVATE, read_all, read_line, real_backends_only

# The session has a loopback of its own, so these are free.
PORT = 3334
PLAN = replace(PRIVATE, ports=(PORT,))

# It begins to listen at the first line of its input, and answers that many connections once each has ended its half.
SERVER = f"""
import socket, sys
print("waiting", flush=True)
count = int(input())
listener = socket.create_server(("127.0.0.1", {PORT}), backlog=count)
print("listening", flush=True)
for _ in range(count):
    with listener.accept()[0] as connection:
        connection.sendall(connection.makefile("rb").read().upper())
"""


async def start_server(driver):
    session = await driver.open(PLAN)
    process = await driver.exec(session, "python3", "-c", SERVER)
    assert await read_line(process.stdout) == b"waiting\n"
    return session, process


async def begin_to_listen(process, count):
    process.stdin.write(b"%d\n" % count)
    assert await read_line(process.stdout) == b"listening\n"


async def test_nothing_listens_in_a_new_session_or_a_closed_one(driver):
    session = await driver.open(PLAN)
    process = await driver.exec(session, "cat")
    assert not session.has_hosts_loopback
    assert await session.connect(PORT) is None
    await process.stop(0)
    await session.aclose()
    assert await session.connect(PORT) is None


@real_backends_only
async def test_many_connections_carry_their_bytes_and_their_ends(driver):
    session, process = await start_server(driver)
    assert await session.connect(PORT) is None
    await begin_to_listen(process, 21)

    async def shout(text):
        with contextlib.closing(await session.connect(PORT)) as stream:
            await stream.write(text)
            await stream.write_eof()
            return await read_all(stream)

    texts = [b"code %d" % number for number in range(20)]
    assert await asyncio.gather(*map(shout, texts)) == [text.upper() for text in texts]

    # The last reply outlasts the session.
    with contextlib.closing(await session.connect(PORT)) as stream:
        await stream.write(b"last")
        await stream.write_eof()
        await process.wait()
        await process.stop(0)
        await session.aclose()
        assert await read_all(stream) == b"LAST"
