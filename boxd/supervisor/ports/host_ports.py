"""Holds a port of the host for as long as a process has it, and carries the connections that come."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from boxd.backends.streams import SocketStream, copy_both_ways
from boxd.diagnostics import NoticeCode
from boxd.errors import BoxdError
from boxd.supervisor.ports.listener import LoopbackListener
from boxd.supervisor.ports.routing import PortHolder, connect_to_holder, note_contest
from boxd.tasks import Tasks, first_of, in_thread, is_done_within
from boxd.tcp_peers import find_peer_uid

# At this many connections to one port the oldest gives way, so that idle ones cannot keep a callback out.
MAX_CONNECTIONS = 32
# A login command exits as soon as it has written its reply, which must still reach the browser.
_LAST_REPLY_SEC = 2
_ROOT_UID = 0


@dataclass
class _OfferedPort:
    """A port that some process has. Both lists have the oldest first."""

    listener: LoopbackListener
    holders: list[PortHolder] = field(default_factory=list)
    connections: list[asyncio.Task[None]] = field(default_factory=list)


class HostPorts:
    """The ports that the daemon offers on the host's loopback for its processes.

    While `serves_one_user()` is true, only the daemon's own user and root may connect.
    """

    def __init__(self, serves_one_user: Callable[[], bool]) -> None:
        self._serves_one_user = serves_one_user
        self._offered: dict[int, _OfferedPort] = {}
        self._tasks = Tasks()
        self._finding_a_user = asyncio.Lock()

    @contextlib.contextmanager
    def offer(self, ports: Sequence[int], holder: PortHolder) -> Iterator[None]:
        """Carry connections to these ports into the holder's session, until the block ends.

        A port that cannot be had is only a warning, since a server that has logged in already does not need it.
        """
        with contextlib.ExitStack() as held:
            held.callback(holder.has_left.set)
            for port in ports:
                self._add_holder(port, holder)
                held.callback(self._remove_holder, port, holder)
            yield

    async def close(self) -> None:
        """End the connections that are left. Call it once every process has ended."""
        await self._tasks.close()

    def _add_holder(self, port: int, holder: PortHolder) -> None:
        if port not in self._offered:
            self._offered[port] = _OfferedPort(LoopbackListener(port, partial(self._take_connection, port)))
        offered = self._offered[port]
        offered.holders.append(holder)
        note_contest(port, offered.holders)

        try:
            offered.listener.open()
        except OSError as error:
            # Only a new start tries again. Otherwise a program that restarts would lose its port to the sandbox.
            holder.warn_once(
                NoticeCode.PORT_UNAVAILABLE,
                f"Port {port} cannot be offered on this machine ({os.strerror(error.errno or 0)}). "
                "The program that has it would get a login's callback. "
                "To log in, stop that program, and start the server again.",
            )

    def _remove_holder(self, port: int, holder: PortHolder) -> None:
        offered = self._offered[port]
        offered.holders.remove(holder)
        if not offered.holders:
            offered.listener.close()
            del self._offered[port]

    def _take_connection(self, port: int, connection: socket.socket) -> None:
        offered = self._offered[port]
        offered.connections = [task for task in offered.connections if not task.done()]
        if len(offered.connections) >= MAX_CONNECTIONS:
            offered.connections.pop(0).cancel()

        serving = self._tasks.spawn(self._serve(port, list(offered.holders), connection))
        # The task may be cancelled before it has begun, so it cannot close the socket itself.
        serving.add_done_callback(lambda _: connection.close())
        offered.connections.append(serving)

    async def _serve(self, port: int, holders: list[PortHolder], connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if not await self._is_from_an_allowed_user(connection):
                message = f"Refused a connection to port {port}: it came from another user of this machine."
                _warn_of_refusal(holders, message)
                return

            outside = SocketStream(*await asyncio.open_connection(sock=connection))
            is_complete = False
            try:
                is_complete = await _carry(port, holders, outside)
            finally:
                # The browser must not take a reply that was cut short for a whole one.
                if not is_complete:
                    outside.reset()
                outside.close()

    async def _is_from_an_allowed_user(self, connection: socket.socket) -> bool:
        if not self._serves_one_user():
            return True
        # A thread cannot be cancelled. Without the lock, a flood's connections would stay after they have given way.
        async with self._finding_a_user:
            uid = await in_thread(find_peer_uid, connection.getpeername()[:2], connection.getsockname()[:2])
        return uid in (os.geteuid(), _ROOT_UID)


async def _carry(port: int, holders: list[PortHolder], outside: SocketStream) -> bool:
    """Carry a connection to the process that is to get it, and tell whether both sides ended it in order."""
    try:
        delivery = await connect_to_holder(port, holders)
    except BoxdError as error:
        _warn_of_refusal(holders, f"Refused a connection to port {port}. {error.message} {error.hint}")
        return False
    if delivery is None:
        return False

    with contextlib.closing(delivery.stream):
        is_complete = False
        try:
            if not delivery.holder.has_left.is_set():
                is_complete = await first_of(copy_both_ways(outside, delivery.stream), _until_cut_off(delivery.holder))
        finally:
            if not is_complete:
                delivery.stream.reset()
    return is_complete


async def _until_cut_off(holder: PortHolder) -> bool:
    await holder.has_left.wait()
    await is_done_within(_LAST_REPLY_SEC, holder.revoked.wait())
    return False


def _warn_of_refusal(holders: list[PortHolder], message: str) -> None:
    for holder in holders:
        holder.warn_once(NoticeCode.CALLBACK_REFUSED, message)
