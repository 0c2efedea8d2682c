"""Keeps a client that has a process of its own connected when an edit replaces that process.

The old process finishes the client's running calls. The new one is sent the client's handshake again, and then gets its
later requests. What the old one held in memory is lost, as it would be if the client connected again.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from boxd.errors import BoxdError, InputEndedError, StoppedError
from boxd.model.config import MEGABYTE, DaemonLimits
from boxd.protocol.messages import CANCELLED, Message, Text, get_object, has_id, is_reply, is_request, parse, write
from boxd.relay.connection import Client
from boxd.relay.conversation import ClientSetup
from boxd.relay.exclusive_connection import ExclusiveConnection
from boxd.relay.open_requests import error_frame
from boxd.relay.predecessors import start_after
from boxd.relay.process_side import ProcessSide
from boxd.supervisor.buffers import Holding
from boxd.supervisor.lease import Lease
from boxd.tasks import Tasks, Wakeup, first_of
from boxd.telemetry.progress import Listener

# While this much of a client's input waits for the next process, no more is read.
_MAX_WAITING_CHARS = 4 * MEGABYTE


class OwnConnection:
    """A `Connection` to a saved server, through one `ExclusiveConnection` after another. Its maker must `close` it.

    It ends with the process that takes the client's requests, once any older ones have finished their calls.
    """

    _client: Client

    def __init__(self, lease: Lease, limits: DaemonLimits, acquire: Callable[[], Awaitable[Lease]]) -> None:
        """`acquire` gives a process of the server as it is then."""
        self._limits = limits
        self._acquire = acquire
        self._tasks = Tasks()
        self._changed = Wakeup()
        self._output_listener: Listener | None = None
        self._has_input_ended = False
        self._is_running = False

        # The task that carries each process's output, until that process has ended. The oldest is first.
        self._serving: dict[ProcessSide, asyncio.Task[BoxdError | None]] = {}
        self._latest = self._open(lease, is_first=True)
        # The process that takes the client's requests. None from an edit until the next is set up.
        self._current: ProcessSide | None = self._latest
        # The first process's connection, while the client's frames can go to it without a look at them.
        self._direct: ExclusiveConnection | None = None

        self._setup = ClientSetup()
        self._waiting: list[Text] = []
        self._waiting_chars = 0
        self._holding = Holding(self._cut_off, lease.tenant)
        # Why there will be no next process.
        self._failure: BoxdError | None = None

    @property
    def idle_since(self) -> float | None:
        if self._waiting or any(side.connection.idle_since is None for side in self._serving):
            return None
        return self._latest.connection.idle_since

    async def wait_until_ready(self) -> None:
        await self._latest.process.started()
        while self._latest.process.outdated_by:
            self._latest.connection.close()
            self._latest = self._open(await self._acquire(), is_first=True)
            self._current = self._latest
            await self._latest.process.started()
        await self._latest.connection.wait_until_ready()

    async def run(self, client: Client, *, lingers: bool = False) -> BoxdError | None:
        self._client = client
        self._is_running = True
        first = self._latest
        serving = self._serve(first, lingers=lingers)
        # Until an edit, nothing stands between the first process and the client.
        first.connection.client = client
        if first.process.outdated_by:
            self._retire(first)
        try:
            return await first_of(self._carry_from_client(), self._follow_edits(serving))
        finally:
            await self._tasks.close()
            # A side and its connection would keep each other until a garbage collection.
            self._latest.connection.client = client

    def close(self) -> None:
        """Stop every process."""
        self._holding.close()
        for side in (*self._serving, self._latest):
            side.connection.close()

    def end_input(self) -> None:
        self._has_input_ended = True
        if self._current:
            self._current.connection.end_input()
        self._changed.notify()

    async def signal(self, number: int) -> None:
        for side in {*self._serving, self._latest}:
            await side.connection.signal(number)

    def follow_output(self, listener: Listener) -> None:
        self._output_listener = listener
        self._latest.connection.follow_output(listener)

    def exit_status(self, ending: BoxdError) -> int | None:
        if self._failure is None:
            return self._latest.connection.exit_status(ending)
        return 0 if isinstance(ending, InputEndedError) else None

    # The client's messages.

    async def _carry_from_client(self) -> None:
        """Run until the client leaves."""
        while (text := await self._client.receive()) is not None:
            if self._direct:
                await self._direct.take(text, *self._client.receive_buffered())
            else:
                await self._take(text, *self._client.receive_buffered())
            # An idle connection must not keep its last message in memory.
            del text

    async def _take(self, *texts: Text) -> None:
        if self._current and self._current.is_first:
            if self._current.process.has_answered:
                self._direct = self._current.connection
            await self._current.take(*texts)
        else:
            for text in texts:
                await self._sort(text)

    async def _sort(self, text: Text) -> None:
        """Send each reply and each cancellation to the process that it is for, and all else to the current one."""
        messages = parse(text) or []
        rest = [message for message in messages if not await self._pass_to_its_process(message)]
        if len(rest) == len(messages):
            await self._pass_to_the_current(text)
        elif rest:
            await self._pass_to_the_current(write(rest))

    async def _pass_to_its_process(self, message: Message) -> bool:
        """Tell whether the message was meant for a particular process."""
        if is_reply(message):
            for side in self._serving:
                reply = side.as_own_reply(message)
                if reply:
                    await side.connection.take(write(reply))
                    break
            return True

        params = get_object(message, "params")
        if message.get("method") == CANCELLED and has_id(params, "requestId"):
            for side in self._serving:
                if side is not self._current and side.works_on(params["requestId"]):
                    await side.connection.take(write(message))
                    return True
        return False

    async def _pass_to_the_current(self, text: Text) -> None:
        if self._current:
            await self._current.take(text)
        elif self._failure:
            await self._refuse([text], self._failure)
        else:
            self._wait_for_the_next([text])
            await self._changed.wait_until(lambda: self._waiting_chars <= _MAX_WAITING_CHARS)

    def _wait_for_the_next(self, texts: list[Text]) -> None:
        self._waiting += texts
        self._waiting_chars += sum(map(len, texts))
        self._holding.set(self._waiting_chars)
        self._changed.notify()

    def _take_waiting(self) -> list[Text]:
        texts = self._waiting
        self._waiting = []
        self._waiting_chars = 0
        self._holding.set(0)
        self._changed.notify()
        return texts

    def _cut_off(self, error: BoxdError) -> None:
        """End the connection, since the daemon has no memory for the input that waits."""
        self._failure = error
        self._take_waiting()
        for side in self._serving:
            side.process.stop(error)

    async def _refuse(self, texts: list[Text], error: BoxdError) -> None:
        requests = [message for text in texts for message in parse(text) or () if is_request(message)]
        await self._client.send_all([error_frame(request["id"], error) for request in requests])

    # The processes.

    def _open(self, lease: Lease, *, is_first: bool) -> ProcessSide:
        side = ProcessSide(ExclusiveConnection(lease, self._limits), is_first=is_first)
        lease.on_outdated = partial(self._retire, side)
        if self._output_listener:
            side.connection.follow_output(self._output_listener)
        return side

    def _serve(self, side: ProcessSide, *, lingers: bool = False) -> asyncio.Task[BoxdError | None]:
        def forget(task: object) -> None:
            del self._serving[side]
            side.connection.close()
            self._changed.notify()

        side.client = self._client
        side.connection.client = side
        task = self._tasks.spawn(side.connection.serve(lingers=lingers))
        task.add_done_callback(forget)
        self._serving[side] = task
        return task

    def _retire(self, side: ProcessSide) -> None:
        """Give a process that an edit has outdated no more requests, and have it stopped once it has answered all."""
        if side is not self._current or not self._is_running:
            side.process.stop_as_outdated()
            return

        self._current = None
        self._direct = None
        side.connection.client = side
        unanswered = side.take_back()
        if unanswered is None:
            self._setup = side.hand_over()
        self._wait_for_the_next(unanswered or [])

        if side.connection.idle_since is None:
            self._tasks.spawn(self._stop_when_answered(side))
        else:
            side.process.stop_as_outdated()

    async def _stop_when_answered(self, side: ProcessSide) -> None:
        await side.connection.wait_until_answered()
        side.process.stop_as_outdated()
        self._changed.notify()

    async def _follow_edits(self, serving: asyncio.Task[BoxdError | None]) -> BoxdError | None:
        """Replace the current process after each edit. Run until it ends otherwise, and give why."""
        try:
            while True:
                await self._changed.wait_until(lambda: self._current not in self._serving)
                if self._current:
                    break
                serving = await self._start_the_next()
        except BoxdError as error:
            self._failure = error
            await self._refuse(self._take_waiting(), error)

        await self._changed.wait_until(lambda: not self._serving)
        return self._failure or serving.result()

    async def _start_the_next(self) -> asyncio.Task[BoxdError | None]:
        # Two processes share one HOME, so the new one starts beside a busy old one only if the client needs it.
        await self._changed.wait_until(lambda: self._waiting or self._are_all_stopping())
        if self._has_input_ended and not self._waiting:
            raise InputEndedError()
        if not self._setup.is_complete:
            raise StoppedError("The server was edited.", "Connect again for a new process.")
        await start_after([side.process for side in self._serving], self._start_and_set_up)

        side = self._latest
        serving = self._serving[side]
        self._current = side
        for kind in sorted(self._setup.listed):
            side.connection.announce(kind)
        has_input_ended = self._has_input_ended
        await side.take(*self._take_waiting())
        if has_input_ended:
            side.connection.end_input()
        return serving

    async def _start_and_set_up(self) -> None:
        """Make `_latest` a process that is ready for the client. It starts over if that is outdated meanwhile."""
        while True:
            if self._failure:
                raise self._failure
            side = self._open(await self._acquire(), is_first=False)
            self._latest = side
            self._serve(side)
            try:
                await side.set_up(self._setup)
                if side.process.state != "stopping":
                    return
                raise await side.process.ended()
            except BoxdError:
                side.mute()
                side.connection.close()
                if not side.process.outdated_by:
                    raise

    def _are_all_stopping(self) -> bool:
        return all(side.process.state == "stopping" for side in self._serving)
