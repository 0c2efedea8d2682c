"""Drives the relay's rules between a client and a process. Each direction waits for its reader."""

import asyncio
import contextlib
import json
from typing import Protocol

from boxd import __version__, clock
from boxd.diagnostics import Notice, NoticeCode
from boxd.errors import (
    BoxdError,
    InputEndedError,
    MessageTooLargeError,
    ProcessExitedError,
    ShuttingDownError,
    StoppedError,
)
from boxd.model.config import MEGABYTE, DaemonLimits
from boxd.relay.calls import Calls
from boxd.relay.exchange import Exchange, Routed
from boxd.relay.tool_guard import ToolGuard
from boxd.relay.tool_screen import ToolScreen
from boxd.supervisor.process import GRACE_SEC, ServerProcess

# Early frames past this are left unread until the process runs.
_HELD_BYTES = 4 * MEGABYTE
# A server can fail before its client has asked anything, and a client that probes asks twice. Both should hear why.
_FIRST_REQUEST_WAIT_SEC = 5.0
_NEXT_REQUEST_WAIT_SEC = 1.0
# After the end of a client's input.
LAST_REPLIES_WAIT_SEC = 300
_OWN_EXIT_WAIT_SEC = 10
# For a page of the list of tools that boxd asks for before it lets a call through.
_LIST_WAIT_SEC = 10
# A longer reply is no error message, and is not worth searching.
_OVERHEARD_CHARS = 4096


class Client(Protocol):
    async def receive(self) -> str | None:
        """None once the client has gone."""

    async def send(self, frame: str) -> None:
        """Does nothing once the client has gone."""

    def at_hand(self) -> list[str]:
        """The frames after the one that was just received, if they can be had without waiting."""
        return []

    async def send_all(self, frames: list[str]) -> None:
        for frame in frames:
            await self.send(frame)


class Relay:
    def __init__(
        self,
        client: Client,
        process: ServerProcess,
        limits: DaemonLimits,
        *,
        linger: bool = True,
        for_a_hub: bool = False,
        stays: bool = False,
    ) -> None:
        """`linger` keeps the connection for a moment after a failed start, so that a first request can be told why.

        With `stays` the process outlasts a drain, until the daemon itself stops.
        """
        self._stays = stays
        self._linger = linger
        self._input_ended = asyncio.Event()
        self._client = client
        self._process = process
        self._patience_sec = limits.client_timeout_sec
        self.calls = Calls(process)
        self._for_a_hub = for_a_hub
        self._approved = asyncio.Event()
        self._asked_for_the_list = asyncio.Event()
        self.guard = None if process.pins is None else ToolGuard(process, process.pins, self._approved.set)
        self._screen = ToolScreen(self.guard) if self.guard else None
        mask = (lambda text: process.journal.clean_secrets.mask(text)) if process.spec.secret_names() else None
        self._exchange = Exchange(
            limits.max_message_mb * MEGABYTE,
            process.spec.tool_filter(),
            mask,
            self.calls,
            self._screen,
            for_a_hub=for_a_hub,
        )
        self._held: list[bytes] | None = []
        self._flowing = asyncio.Event()
        self._error: BoxdError | None = None
        self._told = False

    async def run(self) -> BoxdError | None:
        """Relay until the client leaves, or until the process ends, which gives the reason."""
        pumps = asyncio.create_task(self._from_client()), asyncio.create_task(self._from_server())
        chores = [asyncio.create_task(self._finish()), asyncio.create_task(self._drain())]
        if self._screen:
            chores.append(asyncio.create_task(self._announce_approvals(self._screen)))
            chores.append(asyncio.create_task(self._bound_waits_for_the_list(self._screen)))
        try:
            done, _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            for pump in done:
                pump.result()
            return self._error
        finally:
            self._process.release()
            self.calls.end_all("cancelled")
            if self.guard:
                self.guard.close()
            for task in (*pumps, *chores):
                task.cancel()
            await asyncio.wait([*pumps, *chores])

    def end_input(self) -> None:
        """The client will send nothing more, and still wants its replies."""
        self._input_ended.set()

    def abandon_requests(self) -> None:
        """Nobody waits for their replies any more."""
        self.calls.end_all("cancelled")
        self._exchange.fail(InputEndedError())

    async def _finish(self) -> None:
        # A server on the official SDKs drops the calls it is working on when its stdin ends, so that must wait.
        await self._input_ended.wait()
        await self._flowing.wait()
        deadline = clock.now() + LAST_REPLIES_WAIT_SEC
        while self._exchange.owed_replies and clock.now() < deadline:
            await asyncio.sleep(0.02)
        self._process.close_stdin()
        await asyncio.wait([self._process.task], timeout=_OWN_EXIT_WAIT_SEC)
        if self._process.state != "stopping":
            message = f"The server is stopped, {_OWN_EXIT_WAIT_SEC} s after the end of its input."
            self._process.journal.warn(Notice(NoticeCode.STOPPED_AFTER_INPUT, message))
            self._process.stop(InputEndedError())

    async def _drain(self) -> None:
        await self._process.draining.wait()
        self._exchange.closed_with = ShuttingDownError()
        while self._exchange.owed_replies:
            await asyncio.sleep(0.02)
        if self._stays:
            self._process.drained.set()
        else:
            self._process.stop(ShuttingDownError())

    async def _announce_approvals(self, screen: ToolScreen) -> None:
        while await self._approved.wait():
            self._approved.clear()
            await self._deliver(Routed(to_client=screen.announcements(to_a_hub=self._for_a_hub)), "boxd")

    async def _bound_waits_for_the_list(self, screen: ToolScreen) -> None:
        await self._flowing.wait()
        while await self._asked_for_the_list.wait():
            self._asked_for_the_list.clear()
            while request := screen.asking:
                await asyncio.sleep(_LIST_WAIT_SEC)
                if screen.asking == request:
                    await self._deliver(self._exchange.stop_waiting_for_the_list(), "boxd")

    async def _from_client(self) -> None:
        held_bytes = 0
        while (frame := await self._client.receive()) is not None:
            routed = self._exchange.from_client(frame, *self._client.at_hand())
            if self._error:
                routed.to_server.clear()
                routed.to_client += self._exchange.fail(self._error)
                self._told |= bool(routed.to_client)
            elif self._held is not None:
                self._held += routed.to_server
                held_bytes += sum(map(len, routed.to_server))
                routed.to_server.clear()
                if held_bytes > _HELD_BYTES:
                    await self._flowing.wait()
            elif not self._exchange.server_spoke and self._exchange.waiting:
                self._process.expect_answer()
            await self._deliver(routed, "boxd")
            if self._screen and self._screen.asking:
                self._asked_for_the_list.set()
                while self._screen.waiting_bytes > _HELD_BYTES:
                    await asyncio.sleep(0.02)

    async def _from_server(self) -> None:
        if await self._process.started():
            self._process.watch.metrics.to_server.inc(len(self._held or ()))
            early, self._held = b"".join(self._held or ()), None
            self._flowing.set()
            if self._exchange.waiting:
                self._process.expect_answer()
            await self._process.write(early, None)
            await self._pump_stdout()
        self._error = await self._process.ended()
        self._flowing.set()
        replies = self._exchange.fail(self._error)
        self._told |= bool(replies)
        await self._deliver(Routed(to_client=replies), "boxd")
        on_purpose = isinstance(self._error, StoppedError | MessageTooLargeError)
        if self._linger and not self._exchange.server_spoke and not on_purpose:
            for _ in range(int(_FIRST_REQUEST_WAIT_SEC / _NEXT_REQUEST_WAIT_SEC)):
                told_in_time = self._told
                await asyncio.sleep(_NEXT_REQUEST_WAIT_SEC)
                if told_in_time:
                    break

    async def _pump_stdout(self) -> None:
        while True:
            data = await self._process.read()
            routed = self._exchange.from_server(data)
            if self._exchange.server_spoke:
                self._process.answered()
            for frame in routed.to_client:
                if len(frame) < _OVERHEARD_CHARS and ('"error"' in frame or '"isError"' in frame):
                    self._process.overhear(frame)
            await self._deliver(routed, "stdout")
            if self._exchange.overflowed:
                self._process.stop(self._exchange.too_large("server"))
                return
            if not data:
                break
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.ended(), GRACE_SEC)
        # It may well have exited, since a busy engine can take longer than that to tell.
        self._process.stop(ProcessExitedError("The server's stdout has ended.", "Look at its log, and connect again."))

    async def _deliver(self, routed: Routed, source: str) -> None:
        if routed.released:
            # At once, so that no later frame overtakes these. Waiting for room could keep the server's output unread.
            await self._process.write(b"".join(routed.released), None)
        if routed.to_log:
            self._process.journal.record(source, routed.to_log)
        watch = self._process.watch
        for code, message in routed.refusals:
            watch.refused(code, message)
        if routed.to_client:
            await self._client.send_all(routed.to_client)
            watch.metrics.to_client.inc(len(routed.to_client))
        if routed.to_server:
            await self._process.write(b"".join(routed.to_server), self._patience_sec)
            watch.metrics.to_server.inc(len(routed.to_server))


async def try_out(process: ServerProcess, limits: DaemonLimits) -> None:
    """Raise unless the process speaks MCP. Any reply will do, since a server of the other era answers with an error."""
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "boxd", "version": __version__},
    }
    exchange = Exchange(limits.max_message_mb * MEGABYTE)
    if await process.started():
        request = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello}
        process.expect_answer()
        await process.write(exchange.from_client(json.dumps(request)).to_server[0], None)
        while data := await process.read():
            process.journal.record("stdout", exchange.from_server(data).to_log)
            if not exchange.waiting:
                process.answered()
                return
    raise await process.ended()
