"""Makes this process stand in for a sandboxed one: its stdio, its signals and its exit status."""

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

from boxd.cli import fixes, output
from boxd.client import BoxError
from boxd.client._address import Address
from boxd.client._errors import from_close
from boxd.client._transport import open_relay
from boxd.errors import BOXD_ERROR, HELD_TOOLS

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FIRST_REQUEST_WAIT_SEC = 0.5


def serve(server: str | Mapping[str, Any], label: str | None, headers: Mapping[str, str]) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until the server runs. An install goes on without this process.
    threading.Thread(target=_exit_with_the_client, daemon=True).start()
    try:
        asyncio.run(_serve(server, label, headers))
    except BoxError as error:
        fail(vars(error))


def fail(error: Mapping[str, Any], status: int = 1) -> NoReturn:
    """An editor shows the answer to its first request, and hides stderr in a log. So the error goes to both."""
    hint = fixes.hint_of(error)
    output.failure(error["message"], hint, error["log"])
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        # A client that probes for the server's era asks twice.
        for _ in range(0 if os.isatty(0) else 2):
            if not select.select([0], [], [], _FIRST_REQUEST_WAIT_SEC)[0]:
                break
            request = json.loads(os.read(0, 65536).splitlines()[0])
            reply = {"code": BOXD_ERROR, "message": f"{error['message']} {hint}", "data": {**error, "hint": hint}}
            _write(json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": reply}))
    _exit(status)


async def _serve(server: str | Mapping[str, Any], label: str | None, headers: Mapping[str, str]) -> NoReturn:
    progress = output.Progress(always=False, env=None if isinstance(server, str) else server["env"])
    address, loop = Address.find(None, None), asyncio.get_running_loop()
    async with open_relay(address, server, progress, label=label, subprotocol="boxd-stdio", headers=headers) as relay:
        signalled = _pass_signals(relay)
        threading.Thread(target=_pump_stdin, args=(relay, loop), daemon=True).start()
        try:
            while True:
                if isinstance(frame := await relay.recv(), str):
                    await asyncio.to_thread(_write, frame)  # A client that reads slowly must not stop the pings.
                    for notice in _held_notices(frame):
                        await asyncio.to_thread(progress, {"event": "warning", "message": notice})
                elif (event := json.loads(frame))["event"] == "exit":
                    _end(event["status"], event["error"], signalled)
                elif event["event"] in ("output", "warning"):
                    await asyncio.to_thread(progress, event)
        except ConnectionClosed as closed:
            if closed.rcvd and closed.rcvd.code == 1009:
                hint = "Send less at a time, or raise limits.max_message_mb in boxd.toml."
                raise BoxError("message_too_large", "run", "A line on stdin was far too long.", hint) from None
            raise from_close(closed.rcvd, "The connection to the daemon ended.") from None


def _held_notices(frame: str) -> list[str]:
    """An editor does not show a list's `_meta`, so what the daemon says there of missing tools goes to stderr too."""
    if f'"{HELD_TOOLS}"' in frame:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return [str(notice) for notice in json.loads(frame)["result"]["_meta"][HELD_TOOLS]]
    return []


def _end(status: int | None, error: Mapping[str, Any] | None, signalled: set[int]) -> NoReturn:
    was_stopped = error is not None and error["code"] not in ("process_exited", "out_of_memory")
    was_asked = status is not None and status - 128 in signalled
    if error and (was_stopped or (status != 0 and not was_asked)):
        output.failure(error["message"], fixes.hint_of(error), error["log"])
    _exit(1 if was_stopped or status is None else status)


def _pass_signals(relay: ClientConnection) -> set[int]:
    """Gives the set in which it notes those that it has passed on."""
    loop, passed = asyncio.get_running_loop(), set[int]()

    def pass_on(number: signal.Signals) -> None:
        if number in passed and number in (signal.SIGINT, signal.SIGTERM):
            _exit(128 + number)  # The server ignored the first. The daemon stops it once this process has gone.
        passed.add(number)
        asyncio.run_coroutine_threadsafe(_send(relay, number.name.encode()), loop)

    for number in _PASSED_ON:
        loop.add_signal_handler(number, pass_on, number)
    return passed


def _pump_stdin(relay: ClientConnection, loop: asyncio.AbstractEventLoop) -> None:
    """In a thread, since stdin may be a file, which an event loop cannot wait on."""
    assert relay.response
    past_the_limit = 2 * int(relay.response.headers["boxd-max-message-bytes"]) + 3
    with contextlib.suppress(OSError), open(0, "rb", closefd=False) as stdin:
        while line := stdin.readline(past_the_limit):
            if text := line.decode("utf-8-sig", errors="replace").strip(" \t\r\n"):
                asyncio.run_coroutine_threadsafe(_send(relay, text), loop).result()
    asyncio.run_coroutine_threadsafe(_send(relay, b"eof"), loop)


async def _send(relay: ClientConnection, frame: str | bytes) -> None:
    with contextlib.suppress(ConnectionClosed):  # The receiving side tells why.
        await relay.send(frame)


def _write(message: str) -> None:
    rest = memoryview(message.encode() + b"\n")
    try:
        while rest:
            with contextlib.suppress(BlockingIOError):
                select.select([], [1], [])
                rest = rest[os.write(1, rest) :]
    except OSError:
        _exit(128 + signal.SIGPIPE)


def _exit_with_the_client() -> None:
    """Once nobody can read stdout, a reply that is still owed is no reason to stay."""
    watcher = select.poll()
    watcher.register(1, 0)
    watcher.poll()
    _exit(128 + signal.SIGPIPE)


def _exit(status: int) -> NoReturn:
    # The thread that reads stdin would hold up an ordinary exit.
    os._exit(status)
