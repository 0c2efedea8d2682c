"""Notices a shared process that answers nothing any more, and kills it so that the next request starts another."""

import asyncio
import shlex
from collections.abc import Callable

from boxd import clock
from boxd.errors import ServerFrozenError
from boxd.model.server import TOOL_TIMEOUT_SEC
from boxd.protocol.messages import Message
from boxd.protocol.versions import ENVELOPE, LISTS, Greeting
from boxd.supervisor.process import ServerProcess
from boxd.tasks import Wakeup, is_done_within

# How long a server has for boxd's own request, once the time of every request before that is over.
_CHECK_SEC = 10
# Calls over the relay have no timeout. While no caller has given up, the server gets this many timeouts more.
_TIMEOUTS_OF_PATIENCE = 4

# Sends the server a request of boxd's own, given its method and its params.
Ask = Callable[[str, Message], asyncio.Future[Message]]


class FreezeWatch:
    """Watches one process for silence. It has no timer while the process is idle.

    A server that has said nothing for a whole `tool_timeout_sec` is sent a request of boxd's own. One with a single
    thread comes to that only after the requests before it, so it is frozen only once their time is over too.
    """

    def __init__(self, process: ServerProcess, ask: Ask) -> None:
        self._process = process
        self._ask = ask
        self._timeout_sec = _timeout_of(process)
        # When the time is over for the first request since the server last answered, and for all requests so far.
        self._first_due_at: float | None = None
        self._last_due_at = 0.0
        self._has_a_caller_given_up = False
        self._is_checking = False
        self._changed = Wakeup()
        self._edited = Wakeup()

    def note_request(self) -> None:
        """Note that the server is sent a request that it must answer."""
        due_at = clock.now() + self._timeout_sec
        if due_at > self._last_due_at:
            self._last_due_at = due_at
        if self._first_due_at is None:
            self._first_due_at = due_at
            # A cancellation that came after the last answer says nothing of this silence.
            self._has_a_caller_given_up = False
            self._changed.notify()

    def note_answer(self) -> None:
        """Note that the server has replied, asked something, or reported progress."""
        self._first_due_at = None
        if self._is_checking:
            self._is_checking = False
            self._changed.notify()

    def note_giving_up(self) -> None:
        """Note that a request has timed out or was cancelled."""
        self._has_a_caller_given_up = True
        self._changed.notify()

    def follow_edit(self, *, has_calls: bool) -> None:
        """Go by the server's new timeout. The calls that are running keep the time that they were given."""
        self._timeout_sec = _timeout_of(self._process)
        if not has_calls and self._first_due_at is None:
            self._last_due_at = 0
        self._edited.notify()

    async def run(
        self, greeting: Greeting, has_calls: Callable[[], bool], waits_for_a_user: Callable[[], bool]
    ) -> None:
        """Watch until the process is frozen, and then stop it. One that waits for a user's answer may be silent."""
        while True:
            if self._first_due_at is None and has_calls():
                self.note_request()
            await self._changed.wait_until(lambda: self._first_due_at is not None)
            assert self._first_due_at is not None

            # The sleep lasts until the earliest moment at which the time could be over, so a call resets no timer.
            seconds = self._first_due_at - clock.now()
            if seconds > 0:
                await is_done_within(seconds, self._edited.wait())
            elif waits_for_a_user():
                self._first_due_at = None
            elif not await self._answers_a_check(greeting):
                self._process.stop(self._frozen_error(), at_once=True)
                return

    async def _answers_a_check(self, greeting: Greeting) -> bool:
        seconds = max(0, self._last_due_at - clock.now()) + _CHECK_SEC
        self._is_checking = True
        self._send_check(greeting).add_done_callback(lambda _: self.note_answer())
        await is_done_within(seconds, self._changed.wait_until(lambda: not self._is_checking))

        is_decided = self._changed.wait_until(lambda: not self._is_checking or self._has_a_caller_given_up)
        await is_done_within(_TIMEOUTS_OF_PATIENCE * self._timeout_sec, is_decided)
        return not self._is_checking

    def _send_check(self, greeting: Greeting) -> asyncio.Future[Message]:
        """Ask for something that the server says it has. Some servers ignore a `ping`, and some die of one."""
        if greeting.is_modern:
            return self._ask("server/discover", {"_meta": ENVELOPE})
        kind = next(filter(greeting.has, LISTS), "tools")
        return self._ask(f"{kind}/list", {})

    def _frozen_error(self) -> ServerFrozenError:
        command = f"boxd edit {shlex.quote(self._process.server.label)} --tool-timeout {2 * self._timeout_sec:g}"
        return ServerFrozenError(
            f"The server was frozen, and was killed. It had answered nothing for more than {self._timeout_sec:g} s.",
            f"The next request starts a new process. If it was only busy, run `{command}`.",
        )


def _timeout_of(process: ServerProcess) -> float:
    return process.server.spec.tool_timeout_sec or TOOL_TIMEOUT_SEC
