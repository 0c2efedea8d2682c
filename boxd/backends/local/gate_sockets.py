"""Connects a sandbox to its gate, through sockets that the daemon holds inside the sandbox's network namespace."""

import array
import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from boxd.backends import Egress, EgressRoutes, Endpoint
from boxd.backends.local.dns_answers import answer_query
from boxd.backends.local.helper_sockets import HelperFailedError, RunHelper, fetch_sockets
from boxd.backends.streams import SocketStream
from boxd.tasks import Tasks

_MAX_QUERY_BYTES = 512
_RESET_HEADER_BYTES = 64
_SO_ATTACH_FILTER = 26
# This is a program in classic BPF, which keeps only the packets that turn a connection away from a closed port.
# Each step has an operation, how many steps to skip if its test holds, how many if not, and an operand.
_ONLY_RESETS = (
    (0xB1, 0, 0, 0),  # X = the length of the IP header
    (0x50, 0, 0, 13),  # A = TCP's flags
    (0x15, 0, 3, 0x14),  # drop unless A is RST and ACK
    (0x40, 0, 0, 4),  # A = the sequence number
    (0x15, 0, 1, 0),  # drop unless A is 0
    (0x06, 0, 0, _RESET_HEADER_BYTES),  # keep
    (0x06, 0, 0, 0),  # drop
)


@dataclass(frozen=True)
class NameFiles:
    """The files of a sandbox's /etc that send its lookups to the gate."""

    resolv_conf: Path
    hosts: Path


def write_name_files(directory: Path, hostname: str) -> NameFiles:
    """Write resolv.conf and hosts into a directory of the daemon's, for the sandbox to mount."""
    written = NameFiles(directory / "resolv.conf", directory / "hosts")
    written.resolv_conf.write_text("nameserver 127.0.0.1\n")
    written.hosts.write_text(f"127.0.0.1 localhost {hostname}\n::1 localhost\n")
    return written


def helper_orders(routes: EgressRoutes) -> list[str]:
    """Return the arguments that make `gate_helper` set up these routes."""
    orders = [f"address:{interface.ip}:{interface.netmask}" for interface in routes.addresses]
    orders += [f"listen:{listener.address}:{listener.port}" for listener in routes.listeners]
    return [*orders, "gate"]


class GateSockets:
    """The gate's sockets in one network namespace. They keep that namespace alive, so close them with the sandbox."""

    def __init__(self, egress: Egress) -> None:
        self._egress = egress
        self._connections = Tasks()
        self._held = contextlib.ExitStack()

    async def open(self, directory: Path, run_helper: RunHelper) -> bool:
        """Have the helper make the sockets, start serving them, and return whether that worked.

        If it did not, the gate is told why, and the sandbox is left with its loopback alone.
        """
        try:
            sockets = await fetch_sockets(directory, run_helper, helper_orders(self._egress.routes))
            *listeners, dns_socket, reset_socket = [self._held.enter_context(each) for each in sockets]
            _keep_only_resets(reset_socket)
            self._serve(dns_socket, self._answer_query)
            self._serve(reset_socket, self._note_reset)
            for listener in listeners:
                self._serve(listener, self._accept)
        except (HelperFailedError, OSError) as error:
            self._held.close()
            self._egress.note_failure(str(error))
            return False
        return True

    async def close(self) -> None:
        """Close the sockets, and end the connections that they accepted."""
        self._held.close()
        await self._connections.close()

    def _serve(self, held: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        """Handle one packet or connection in each turn of the loop, so that a flood keeps no other traffic waiting."""

        def handle_one() -> None:
            with contextlib.suppress(OSError):
                handle(held)

        loop = asyncio.get_running_loop()
        held.setblocking(False)
        loop.add_reader(held.fileno(), handle_one)
        self._held.callback(loop.remove_reader, held.fileno())

    def _answer_query(self, dns_socket: socket.socket) -> None:
        packet, sender = dns_socket.recvfrom(_MAX_QUERY_BYTES)
        reply = answer_query(packet, self._egress.resolve)
        if reply:
            dns_socket.sendto(reply, sender)

    def _note_reset(self, reset_socket: socket.socket) -> None:
        """Tell the gate of a connection to a closed port. A reset comes from the endpoint that the program tried."""
        packet = reset_socket.recv(_RESET_HEADER_BYTES)
        ip_header_bytes = (packet[0] & 0x0F) * 4
        source_address = IPv4Address(packet[12:16])
        source_port = int.from_bytes(packet[ip_header_bytes : ip_header_bytes + 2])
        self._egress.note_closed_port(Endpoint(source_address, source_port))

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        carrying = self._connections.spawn(self._carry(connection))
        # The task may be cancelled before it has begun, so it cannot close the socket itself.
        carrying.add_done_callback(lambda _: connection.close())

    async def _carry(self, connection: socket.socket) -> None:
        """Hand an accepted connection to the gate. Its local address is the one that the program asked for."""
        with contextlib.suppress(OSError):
            address, port = connection.getsockname()
            reader, writer = await asyncio.open_connection(sock=connection)
            with contextlib.closing(SocketStream(reader, writer)) as inside:
                await self._egress.connect(Endpoint(IPv4Address(address), port), inside)


def _keep_only_resets(raw: socket.socket) -> None:
    program = array.array("B", b"".join(struct.pack("HBBI", *step) for step in _ONLY_RESETS))
    program_address, _ = program.buffer_info()
    raw.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(_ONLY_RESETS), program_address))
