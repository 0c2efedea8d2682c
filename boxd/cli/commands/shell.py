"""The `boxd shell` command. `boxd/api/shell.py` describes the frames that it exchanges with the daemon."""

import asyncio
import contextlib
import json
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from typer import Argument, Exit, Option
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from boxd.cli import fixes, output
from boxd.cli.bridge import FORWARDED_SIGNALS, SIGNAL_STATUS, write_all
from boxd.cli.connection import find_daemon
from boxd.cli.parameters import AsAgent, ServerName
from boxd.client import error_from_close, error_from_json, open_websocket, query, route

_STDIN = 0
_STDOUT = 1
_STDERR = 2
_PIECE_BYTES = 65536


def shell(
    name: ServerName,
    command: Annotated[list[str] | None, Argument(metavar="[-- COMMAND [ARGS]...]", help="What to run.")] = None,
    agent: AsAgent = None,
    port: Annotated[list[int] | None, Option(help="Offer this port too, beside the server's own.")] = None,
) -> None:
    """Open a shell, or run one command, in a sandbox like a server's. The server itself is not started."""
    # Until the command runs, Ctrl-C just ends this process. An install goes on without it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    raise Exit(asyncio.run(_run(name, command or [], agent, port or [])))


async def _run(name: str, command: list[str], agent: str | None, ports: list[int]) -> int:
    request: dict[str, Any] = {"command": command}
    if ports:
        request["ports"] = ports
    # A terminal merges the streams and rewrites their bytes, so a command gets one only if none is redirected.
    if all(map(os.isatty, (_STDIN, _STDOUT, _STDERR))):
        request |= {"size": _terminal_size(), "terminal_type": os.environ.get("TERM") or "dumb"}

    path = route("servers", name) + "/shell" + query(agent=agent)
    async with await open_websocket(find_daemon(), path) as socket:
        try:
            await socket.send(json.dumps(request))
            progress = output.Progress(always=False)
            started = await _wait_until_running(socket, progress)
            if "size" in request and not command:
                _greet(started)
            with _raw_terminal() if started["has_terminal"] else contextlib.nullcontext():
                ending = await _RemoteCommand(socket, progress, has_terminal=started["has_terminal"]).run()
        except ConnectionClosed as closed:
            raise error_from_close(closed.rcvd, "The connection to the daemon ended.") from None

    error = ending.get("error")
    if error:
        output.failure(error["message"], fixes.hint_of(error))
    status = ending.get("status")
    return 1 if status is None else int(status)


async def _wait_until_running(socket: ClientConnection, progress: output.Progress) -> dict[str, Any]:
    """Show the events of the start, and return its last."""
    while True:
        event: dict[str, Any] = json.loads(await socket.recv())
        if event["event"] == "done":
            return event
        if event["event"] == "error":
            raise error_from_json(event["error"])
        progress(event)


def _greet(started: Mapping[str, Any]) -> None:
    output.note(f"The server's command here is: {started['servers_command']}")
    if not started["has_terminal"]:
        output.warning("The image has neither python3 nor script, so this shell has no terminal.")


def _terminal_size() -> dict[str, int]:
    size = os.get_terminal_size(_STDOUT)
    return {"rows": size.lines, "columns": size.columns}


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    """Leave the echo, and keys like Ctrl-C, to the sandbox's terminal while the block runs."""
    settings = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        # This drops unread input. The sandbox may have had the terminal type a reply, which the user's shell would run.
        with contextlib.suppress(termios.error):
            termios.tcsetattr(_STDIN, termios.TCSAFLUSH, settings)


class _RemoteCommand:
    """A command that runs in a sandbox, and has this process's streams and signals."""

    def __init__(self, socket: ClientConnection, progress: output.Progress, *, has_terminal: bool) -> None:
        self._socket = socket
        self._progress = progress
        self._has_terminal = has_terminal
        self._loop = asyncio.get_running_loop()
        self._input_taken = threading.Semaphore(0)
        self._forwarded_signals: set[int] = set()

    async def run(self) -> dict[str, Any]:
        """Return the event that tells how it ended."""
        for number in FORWARDED_SIGNALS:
            self._loop.add_signal_handler(number, self._on_signal, number)
        if self._has_terminal:
            self._loop.add_signal_handler(signal.SIGWINCH, lambda: self._order(size=_terminal_size()))
        # Stdin may be a file, which an event loop cannot wait on.
        threading.Thread(target=self._forward_stdin, daemon=True).start()

        while True:
            frame = await self._socket.recv()
            if isinstance(frame, bytes):
                try:
                    # A reader that is slow must not stop the pings or the signals.
                    await asyncio.to_thread(write_all, frame[0], frame[1:])
                except OSError:
                    return {"status": SIGNAL_STATUS + signal.SIGPIPE}
                self._order(taken=True)
                continue

            event: dict[str, Any] = json.loads(frame)
            if event["event"] in ("exit", "error"):
                return event
            if event["event"] == "taken":
                self._input_taken.release()
            elif event["event"] == "warning":
                self._warn(event)

    def _warn(self, event: dict[str, Any]) -> None:
        if self._has_terminal:
            # A raw terminal does not go back to the start of the line by itself.
            write_all(_STDERR, f"\r\nwarning: {output.plain(fixes.text_of(event))}\r\n".encode())
        else:
            self._progress(event)

    def _on_signal(self, number: signal.Signals) -> None:
        was_ignored = number in self._forwarded_signals and number in (signal.SIGINT, signal.SIGTERM)
        if was_ignored and not self._has_terminal:
            # The daemon stops the command once this process has gone.
            os._exit(SIGNAL_STATUS + number)
        self._forwarded_signals.add(number)
        self._order(signal=number.value)

    def _forward_stdin(self) -> None:
        while piece := _read_stdin():
            self._send(bytes([_STDIN]) + piece)
            self._input_taken.acquire()
        self._send(bytes([_STDIN]))

    def _order(self, **order: object) -> None:
        self._send(json.dumps(order))

    def _send(self, frame: str | bytes) -> None:
        """Send a frame from any thread. If the connection has ended, `run` reports that."""

        def send_on_the_loop() -> None:
            asyncio.run_coroutine_threadsafe(self._socket.send(frame), self._loop)

        with contextlib.suppress(RuntimeError):  # The loop has closed, since the command has ended.
            self._loop.call_soon_threadsafe(send_on_the_loop)


def _read_stdin() -> bytes:
    """Return the next piece of stdin, which may be non-blocking or closed. It is empty at the end."""
    try:
        while True:
            select.select([_STDIN], [], [])
            with contextlib.suppress(BlockingIOError):
                return os.read(_STDIN, _PIECE_BYTES)
    except OSError:
        return b""
