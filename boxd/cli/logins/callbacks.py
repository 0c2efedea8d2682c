"""Gets the address that a login's browser was sent to: from the browser itself, or pasted by the user.

The command listens, and not the daemon, since the daemon may be another user's or on another machine.
"""

import asyncio
import contextlib
import os
import re
import socket
import sys
from collections.abc import AsyncIterator
from http import HTTPStatus
from urllib.parse import parse_qs, urlsplit

from boxd import login_page
from boxd.cli import output
from boxd.client import Box, BoxError
from boxd.errors import ConflictError
from boxd.tasks import Tasks

_STDIN = 0
_MAX_ADDRESS_BYTES = 64 * 1024
_REQUEST_TIMEOUT_SEC = 10
_SCHEME_AND_HOST = re.compile(r"\A(https?://)?[^/]*")
# What may stand around an address: spaces, quotes, and the rest of a request's first line.
_SEPARATOR = re.compile(r"[\s'\"<>#]")


def open_listener(redirect_uri: str, port: int | None) -> tuple[socket.socket | None, str]:
    """Listen at a redirect URI, or on its host at another `port`. Return the socket and the URI that leads to it.

    There is no socket for an HTTPS address, which is some web server's.
    """
    parts = urlsplit(redirect_uri)
    if parts.scheme != "http":
        return None, redirect_uri

    wanted_port = port if port is not None else parts.port
    host, family = ("::1", socket.AF_INET6) if parts.hostname == "::1" else ("127.0.0.1", socket.AF_INET)
    try:
        listener = socket.create_server((host, 80 if wanted_port is None else wanted_port), family=family)
    except OSError as error:
        raise ConflictError(
            f"Cannot listen for the browser on port {wanted_port or 80}: {os.strerror(error.errno or 0)}.",
            "End any other `boxd login`. If the provider accepts another port, name that with --port.",
        ) from None
    if wanted_port is None:
        return listener, redirect_uri
    written_host = "[::1]" if parts.hostname == "::1" else parts.hostname
    return listener, parts._replace(netloc=f"{written_host}:{listener.getsockname()[1]}").geturl()


class CallbackReceiver:
    """Passes the callback of one login to the daemon. Anything else that it is sent leaves the login waiting."""

    def __init__(self, box: Box, login_id: str, state: str, redirect_uri: str) -> None:
        self._box = box
        self._login_id = login_id
        self._state = state
        self._origin = "{0.scheme}://{0.netloc}".format(urlsplit(redirect_uri))
        self._redirect_uri = redirect_uri
        # It is held until the browser has its page.
        self._answering = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket | None) -> AsyncIterator[None]:
        """Take the callback from the listener and from stdin while the block runs."""
        tasks = Tasks()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            tasks.spawn(self._answer(reader, writer))

        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(tasks.close)
            if listener:
                server = await asyncio.start_server(accept, sock=listener, limit=_MAX_ADDRESS_BYTES)
                stack.callback(server.close)
            tasks.spawn(self._read_pasted_addresses())
            yield

    async def until_answered(self) -> None:
        """Wait until a browser that has come back has been told the outcome."""
        async with self._answering:
            pass

    def _callback_in(self, text: str) -> str | None:
        """Return the whole address, if the text has this login's answer. The address to open has its state too."""
        before, _, after = text.partition("?")
        path = _SCHEME_AND_HOST.sub("", _SEPARATOR.split(before)[-1])
        query = _SEPARATOR.split(after)[0]
        parameters = parse_qs(query)
        is_an_answer = "code" in parameters or "error" in parameters
        if not is_an_answer or parameters.get("state") != [self._state]:
            return None
        return f"{self._origin}{path}?{query}"

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        not_a_request = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
        with contextlib.closing(writer), contextlib.suppress(*not_a_request):
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_TIMEOUT_SEC)
            callback = self._callback_in(head.decode("latin-1").partition("\r\n")[0])
            if callback is None:
                page = login_page.failure_page("No login is waiting at this address.", "Open the newest link.")
                await _send(writer, HTTPStatus.NOT_FOUND, page)
                return

            async with self._answering:
                try:
                    login = await self._box.finish_login(self._login_id, callback)
                except BoxError as error:
                    await _send(writer, HTTPStatus.BAD_REQUEST, login_page.failure_page(error.message, error.hint))
                else:
                    await _send(writer, HTTPStatus.OK, login_page.success_page(login["server"], login["agent"]))

    async def _read_pasted_addresses(self) -> None:
        while line := await _read_line():
            callback = self._callback_in(line)
            if callback:
                # The wait for the login reports a failure.
                with contextlib.suppress(BoxError):
                    await self._box.finish_login(self._login_id, callback)
                    return
            elif line.strip():
                output.note(f"That is not this login's answer. Paste all of the address at {self._redirect_uri}.")


async def _send(writer: asyncio.StreamWriter, status: HTTPStatus, page: bytes) -> None:
    headers = login_page.HEADERS | {"Content-Length": str(len(page)), "Connection": "close"}
    lines = [f"HTTP/1.1 {status.value} {status.phrase}", *(f"{name}: {value}" for name, value in headers.items())]
    writer.write("\r\n".join(lines).encode() + b"\r\n\r\n" + page)
    await writer.drain()


async def _read_line() -> str:
    """Return the next line of stdin. It is empty if stdin has ended, cannot be read, or has no lines of text.

    It reads a byte at a time and in no thread, so that it leaves a later question all of its answer.
    """
    # If stdin was closed at the start, its number now belongs to another file.
    if sys.stdin is None:
        return ""
    loop = asyncio.get_running_loop()
    has_ended = asyncio.Event()
    line = bytearray()

    def read_a_byte() -> None:
        try:
            byte = os.read(_STDIN, 1)
        except OSError:
            byte = b""
        line.extend(byte)
        if byte in (b"", b"\n") or len(line) > _MAX_ADDRESS_BYTES:
            loop.remove_reader(_STDIN)
            has_ended.set()

    loop.add_reader(_STDIN, read_a_byte)
    try:
        await has_ended.wait()
    finally:
        loop.remove_reader(_STDIN)
    return "" if len(line) > _MAX_ADDRESS_BYTES else line.decode(errors="replace")
