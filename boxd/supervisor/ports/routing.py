"""Chooses the process that gets a connection to a port.

A callback carries a login, and nothing in it says whose. So where it could be meant for two servers or two agents,
nobody gets it.
"""

import asyncio
import contextlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from boxd.backends import OwnedStream, Session
from boxd.diagnostics import Notice, NoticeCode
from boxd.registry.references import Server


@dataclass(eq=False)
class PortHolder:
    """A running process that has ports."""

    server: Server
    session: Session
    is_warm: Callable[[], bool]
    warn: Callable[[Notice], None]
    # Set once it must lose its connections at once.
    revoked: asyncio.Event
    has_left: asyncio.Event = field(default_factory=asyncio.Event)
    # The ports that another agent's process has had at the same time. That agent's callback may still come after its
    # process has ended, so this one never gets these ports back.
    contested_ports: set[int] = field(default_factory=set)
    # The ports on which a connection has reached it, or another process with the same login.
    reached_ports: set[int] = field(default_factory=set)
    _warnings_given: set[Notice] = field(default_factory=set)

    @property
    def login_owner(self) -> tuple[object, ...]:
        """What the processes that have one login have in common. Each `boxd run` of a command has another name."""
        return (self.server.agent, self.server.home or self.server.name)

    def warn_once(self, code: NoticeCode, message: str) -> None:
        """Warn its client and its log. Whoever connects can cause a warning, and must not be able to fill the log."""
        notice = Notice(code, message)
        if notice not in self._warnings_given:
            self._warnings_given.add(notice)
            self.warn(notice)


@dataclass(frozen=True)
class Delivery:
    """A connection to the process that is to get a callback."""

    holder: PortHolder
    stream: OwnedStream


def note_contest(port: int, holders: Sequence[PortHolder]) -> None:
    """Mark the agents' processes among the holders of a port, if they are not all of one agent."""
    if _has_several_agents(holders):
        for holder in holders:
            if holder.server.agent:
                holder.contested_ports.add(port)


async def connect_to_holder(port: int, holders: Sequence[PortHolder]) -> Delivery | None:
    """Connect to the one of these processes that is to get a callback, or else warn them and return None.

    The oldest holder comes first. It raises SessionFailedError if it cannot tell whether one of them listens.
    """
    if _has_several_agents(holders):
        _warn_of_agents(port, holders)
        return None

    with contextlib.ExitStack() as unused:
        found: dict[object, Delivery] = {}
        for holder in _likeliest_first(holders):
            stream = None if holder.login_owner in found else await holder.session.connect(port)
            if stream:
                unused.callback(stream.close)
                found[holder.login_owner] = Delivery(holder, stream)

        listening = [delivery.holder for delivery in found.values()]
        if not listening:
            # A server stops listening once it has its callback, and the browser then still asks for the page's icon.
            if not any(port in holder.reached_ports for holder in holders):
                _warn_all(holders, port, "nothing listens on it in the sandbox.")
        elif len(listening) > 1:
            names = " and ".join(sorted(_describe(holder.server) for holder in listening))
            reason = f"{names} listen there. Give each server its own port, or stop one with `boxd restart`."
            _warn_all(listening, port, reason)
        elif port in listening[0].contested_ports:
            _warn_of_agents(port, listening)
        else:
            unused.pop_all()
            _note_delivery(port, listening[0], holders)
            return found[listening[0].login_owner]
    return None


def _note_delivery(port: int, receiver: PortHolder, holders: Sequence[PortHolder]) -> None:
    """The receiver may be a login command, which exits while the server's other processes keep the port."""
    for holder in holders:
        if holder.login_owner == receiver.login_owner:
            holder.reached_ports.add(port)


def _likeliest_first(holders: Sequence[PortHolder]) -> list[PortHolder]:
    """Of a server's processes, the newest has begun the last login. But nobody has been shown a warm one's address."""
    newest_first = list(reversed(holders))
    return sorted(newest_first, key=lambda holder: holder.is_warm())


def _has_several_agents(holders: Sequence[PortHolder]) -> bool:
    agents = {holder.server.agent for holder in holders if holder.server.agent}
    return len(agents) > 1


def _describe(server: Server) -> str:
    return f"{server.label} for the agent {server.agent}" if server.agent else server.label


def _warn_of_agents(port: int, holders: Sequence[PortHolder]) -> None:
    for holder in holders:
        restart = shlex.join(["boxd", "restart", holder.server.name])
        reason = (
            "several agents have had that port at once, and boxd cannot tell whose login this is. "
            f"Run `{restart}`, and log in while no other agent uses a server with that port."
        )
        _warn_all([holder], port, reason)


def _warn_all(holders: Sequence[PortHolder], port: int, reason: str) -> None:
    for holder in holders:
        holder.warn_once(NoticeCode.CALLBACK_REFUSED, f"Refused a connection to port {port}: {reason}")
