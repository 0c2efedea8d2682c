"""Decides on each lookup and each connection of one session, and carries the bytes of those that it allows."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from boxd.gate.names import StandInNames
from boxd.gate.refusal import Refusal, RefusedError
from boxd.gate.upstream import Streams, Upstream, UpstreamConnector
from boxd.model.config import GateConfig
from boxd.model.hosts import Rule, entry_for
from boxd.policy.hosts import rule_for
from boxd.streams import limit_unsent, send, send_end

_CHUNK_BYTES = 64 * 1024
_HALF_CLOSED_SEC = 5


class Gate:
    """Its owner closes it once its entrances are closed. `report` hears of each refusal, however often it repeats."""

    def __init__(
        self, rules: Sequence[Rule], config: GateConfig, proxies: Mapping[str, str], report: Callable[[Refusal], None]
    ) -> None:
        self.names = StandInNames(rules)
        self.report = report
        self._rules = rules
        self._outward = UpstreamConnector(Upstream(proxies, config.proxy_resolves))
        self._max_connections = config.max_connections
        self._connections = 0

    def close(self) -> None:
        self._outward.close()

    def look_up(self, packet: bytes) -> bytes | None:
        return self.names.answer(packet, lambda name: self.report(_not_listed(name, None)))

    def note_closed_port(self, address: str, port: int) -> None:
        if (host := self.names.host_at(address)) and port and not rule_for(self._rules, host, port):
            self.report(self._closed_port(host, port))

    async def carry(self, inside: Streams) -> None:
        """The address that a connection was made to tells which name the program looked up."""
        self._connections += 1
        try:
            outside = await self._connect(*inside[1].get_extra_info("sockname"))
            with contextlib.ExitStack() as stack:
                stack.callback(outside[1].transport.abort)
                # Or a far end that vanished would hold one of the session's connections for ever.
                _set_option(outside[1], socket.SO_KEEPALIVE, 1)
                async with asyncio.TaskGroup() as both:
                    both.create_task(_copy(inside[0], outside[1]))
                    both.create_task(_copy(outside[0], inside[1]))
        except* RefusedError as refused:
            for error in refused.exceptions:
                assert isinstance(error, RefusedError)
                self.report(error.refusal)
            _reset(inside[1])
        except* OSError:
            _reset(inside[1])  # Or the program would take a stream that was cut short for a whole one.
        finally:
            self._connections -= 1
            inside[1].transport.abort()

    async def _connect(self, address: str, port: int) -> Streams:
        if (host := self.names.host_at(address)) is None:
            raise RefusedError("Refused a connection to an address that stands for no allowed name.")
        if (rule := rule_for(self._rules, host, port)) is None:
            refusal = self._closed_port(host, port)
            raise RefusedError(refusal.message, refusal.entry)
        if self._connections > self._max_connections:
            raise RefusedError(
                f"Refused a connection: {self._max_connections} are open. "
                "Raise max_connections under [gate] in boxd.toml."
            )
        return await self._outward.connect(rule, host, port)

    def _closed_port(self, host: str, port: int) -> Refusal:
        refusal = _not_listed(host, port)
        if host == "localhost":
            doubt = " A server that only looks for a free port needs nothing."
            return replace(refusal, message=refusal.message + doubt)
        address = next((rule.address for rule in self._rules if rule.host == host and rule.address), None)
        return replace(refusal, entry=f"{refusal.entry}={address}") if address else refusal


def _not_listed(host: str, port: int | None) -> Refusal:
    return Refusal(f"Refused {host}{f':{port}' if port else ''}, which is not among its hosts.", entry_for(host, port))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    limit_unsent(writer.transport, 0)  # So that nothing is left unsent when this ends.
    while chunk := await reader.read(_CHUNK_BYTES):
        if not send(writer, chunk):
            raise ConnectionResetError
        await writer.drain()
    if not writer.can_write_eof():  # TLS to a proxy cannot pass the end on, and a database may never hang up.
        await asyncio.wait_for(writer.wait_closed(), _HALF_CLOSED_SEC)
    else:
        send_end(writer)


def _reset(writer: asyncio.StreamWriter) -> None:
    _set_option(writer, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _set_option(writer: asyncio.StreamWriter, option: int, value: int | bytes) -> None:
    with contextlib.suppress(OSError):
        if not writer.is_closing():
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, option, value)
