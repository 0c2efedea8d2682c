"""Makes this process stand in for a sandboxed one, with its stdio, its signals and its exit status.

The relay is a WebSocket to the daemon. Its text frames are the lines of the server's stdin and stdout. Its binary
frames are events from the daemon, and "eof" or the name of a signal to it.
"""

import asyncio
import contextlib
import json
import os
import select
import signal
import threading
from collections.abc import Mapping
from typing import Any, NoReturn

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from boxd.cli import fixes, output
from boxd.cli.options import ServerOptions
from boxd.cli.refusals import with_option_names
from boxd.client import Address, BoxError, error_from_close, open_relay
from boxd.errors import BOXD_ERROR, HELD_TOOLS

_STDIN = 0
_STDOUT = 1
# A shell reports a process that a signal ended as this number plus the signal's.
SIGNAL_STATUS = 128
FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# A client that probes for the server's protocol version sends two requests before it gives up.
_FIRST_REQUESTS = 2
_FIRST_REQUEST_WAIT_SEC = 0.5
_FIRST_REQUEST_MAX_BYTES = 65536


def serve(
    server: str | Mapping[str, Any], label: str | None, headers: Mapping[str, str], options: ServerOptions
) -> NoReturn:
    """Stand in for a saved server, or for the server of a spec that was made from `options`, and exit when it does."""
    # Until the server runs, Ctrl-C just ends this process. An install goes on without it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_when_stdout_closes, daemon=True).start()
    try:
        asyncio.run(_serve(server, label, headers))
    except BoxError as error:
        fail(vars(with_option_names(error, options)))


def fail(error: Mapping[str, Any], status: int = 1) -> NoReturn:
    """Report an error, which is given as the daemon sends one, and exit.

    An editor shows the answer to its first request, and hides stderr in a log. So the error goes to both.
    """
    hint = fixes.hint_of(error)
    output.failure(error["message"], hint, error["log"])
    if not os.isatty(_STDIN):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # What stdin holds may be anything.
            _refuse_first_requests(error, hint)
    _exit(status)


def _refuse_first_requests(error: Mapping[str, Any], hint: str) -> None:
    refusal = {"code": BOXD_ERROR, "message": f"{error['message']} {hint}", "data": {**error, "hint": hint}}
    for _ in range(_FIRST_REQUESTS):
        readable, _, _ = select.select([_STDIN], [], [], _FIRST_REQUEST_WAIT_SEC)
        if not readable:
            return
        first_line = os.read(_STDIN, _FIRST_REQUEST_MAX_BYTES).splitlines()[0]
        request = json.loads(first_line)
        _write_line(json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": refusal}))


async def _serve(server: str | Mapping[str, Any], label: str | None, headers: Mapping[str, str]) -> NoReturn:
    env = None if isinstance(server, str) else server["env"]
    progress = output.Progress(always=False, env=env)
    address = Address.find(None, None)

    async with open_relay(address, server, progress, label=label, subprotocol="boxd-stdio", headers=headers) as relay:
        forwarded_signals = _forward_signals(relay)
        threading.Thread(target=_forward_stdin, args=(relay, asyncio.get_running_loop()), daemon=True).start()
        try:
            await _forward_output(relay, progress, forwarded_signals)
        except ConnectionClosed as closed:
            if closed.rcvd and closed.rcvd.code == CloseCode.MESSAGE_TOO_BIG:
                hint = "Send less at a time, or raise limits.max_message_mb in boxd.toml."
                raise BoxError("message_too_large", "run", "A line on stdin was far too long.", hint) from None
            raise error_from_close(closed.rcvd, "The connection to the daemon ended.") from None


async def _forward_output(relay: ClientConnection, progress: output.Progress, forwarded_signals: set[int]) -> NoReturn:
    # Each write is made in a thread, since a client that reads slowly must not stop the pings.
    while True:
        frame = await relay.recv()
        if isinstance(frame, str):
            await asyncio.to_thread(_write_line, frame)
            for notice in _held_tool_notices(frame):
                await asyncio.to_thread(progress, {"event": "warning", "message": notice})
            continue

        event = json.loads(frame)
        if event["event"] == "exit":
            _exit_like_the_server(event["status"], event["error"], forwarded_signals)
        if event["event"] in ("output", "warning"):
            await asyncio.to_thread(progress, event)


def _held_tool_notices(frame: str) -> list[str]:
    """Return what the daemon says in a list's `_meta` about the tools that it took out. No editor shows that."""
    if f'"{HELD_TOOLS}"' in frame:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return [str(notice) for notice in json.loads(frame)["result"]["_meta"][HELD_TOOLS]]
    return []


def _exit_like_the_server(status: int | None, error: Mapping[str, Any] | None, forwarded_signals: set[int]) -> NoReturn:
    was_stopped_by_boxd = error is not None and error["code"] not in ("process_exited", "out_of_memory")
    was_signalled_by_client = status is not None and status - SIGNAL_STATUS in forwarded_signals
    has_failed = status != 0 and not was_signalled_by_client
    if error and (was_stopped_by_boxd or has_failed):
        output.failure(error["message"], fixes.hint_of(error), error["log"])

    if was_stopped_by_boxd or status is None:
        _exit(1)
    _exit(status)


def _forward_signals(relay: ClientConnection) -> set[int]:
    """Pass this process's signals on to the server. Each is added to the set that this returns."""
    loop = asyncio.get_running_loop()
    forwarded: set[int] = set()

    def forward(number: signal.Signals) -> None:
        if number in forwarded and number in (signal.SIGINT, signal.SIGTERM):
            # The server ignored the first one. The daemon stops it once this process has gone.
            _exit(SIGNAL_STATUS + number)
        forwarded.add(number)
        asyncio.run_coroutine_threadsafe(_send(relay, number.name.encode()), loop)

    for number in FORWARDED_SIGNALS:
        loop.add_signal_handler(number, forward, number)
    return forwarded


def _forward_stdin(relay: ClientConnection, loop: asyncio.AbstractEventLoop) -> None:
    """Send each line of stdin. This runs in a thread, since stdin may be a file, which an event loop cannot wait on."""
    assert relay.response
    # A line is cut at this length, which is still so far past the daemon's limit that it closes the relay. The three
    # bytes allow for a byte order mark.
    max_line_bytes = 2 * int(relay.response.headers["boxd-max-message-bytes"]) + 3

    with contextlib.suppress(OSError), open(_STDIN, "rb", closefd=False) as stdin:
        for line in iter(lambda: stdin.readline(max_line_bytes), b""):
            text = line.decode("utf-8-sig", errors="replace").strip(" \t\r\n")
            if text:
                asyncio.run_coroutine_threadsafe(_send(relay, text), loop).result()
    asyncio.run_coroutine_threadsafe(_send(relay, b"eof"), loop)


async def _send(relay: ClientConnection, frame: str | bytes) -> None:
    with contextlib.suppress(ConnectionClosed):  # `_serve` reports why it was closed.
        await relay.send(frame)


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of the data to a descriptor, which the client may have made non-blocking."""
    unwritten = memoryview(data)
    while unwritten:
        with contextlib.suppress(BlockingIOError):
            select.select([], [descriptor], [])
            count = os.write(descriptor, unwritten)
            unwritten = unwritten[count:]


def _write_line(message: str) -> None:
    try:
        write_all(_STDOUT, message.encode() + b"\n")
    except OSError:
        _exit(SIGNAL_STATUS + signal.SIGPIPE)


def _exit_when_stdout_closes() -> None:
    """Exit once nobody can read stdout, even if the server still owes a reply."""
    watcher = select.poll()
    watcher.register(_STDOUT, 0)  # With no events asked for, only an error or a hang-up is reported.
    watcher.poll()
    _exit(SIGNAL_STATUS + signal.SIGPIPE)


def _exit(status: int) -> NoReturn:
    # The thread that reads stdin would hold up an ordinary exit.
    os._exit(status)
