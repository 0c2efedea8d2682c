"""What `boxd call` says when its connection ends."""

import contextlib

import anyio
import pytest

from boxd.cli.commands import tools
from boxd.client import Box, BoxError


async def no_details(box, name):
    return {}


@contextlib.asynccontextmanager
async def closing_transport(*args, **kwargs):
    to_sdk, read_stream = anyio.create_memory_object_stream(0)
    write_stream, from_sdk = anyio.create_memory_object_stream(10)
    to_sdk.close()
    with read_stream, write_stream, from_sdk:
        yield read_stream, write_stream


@pytest.mark.parametrize(
    ("reply", "message"),
    [(None, "The connection to the daemon was lost."), ({}, "The connection ended before the server answered.")],
)
def test_a_connection_that_ends_is_put_down_to_the_daemon_if_that_has_gone(monkeypatch, reply, message):
    monkeypatch.setattr(Box, "get", no_details)
    monkeypatch.setattr(tools, "box_client", closing_transport)
    monkeypatch.setattr(tools, "ask_if_running", lambda method, path: reply)
    with pytest.raises(BoxError) as raised:
        tools.call("notes", ["add"], timeout=5)
    assert raised.value.message == message
