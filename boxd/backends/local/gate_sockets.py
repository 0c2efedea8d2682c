"""The gate's sockets inside one network namespace: getting them from the helper, and serving them."""

import array
import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from pathlib import Path

from boxd.backends.local.files import short_path
from boxd.errors import BoxdError
from boxd.gate.gate import Gate
from boxd.gate.refusal import Refusal
from boxd.tasks import Tasks

# Given the arguments of `python -c`, it runs the helper in the sandbox's network, in the directory that `open` was
# given, and gives what that printed.
RunHelper = Callable[[list[str]], Awaitable[str]]

_HELPER_TIMEOUT_SEC = 60
# The most that the kernel passes in one message.
_MAX_SOCKETS = 253
_SO_ATTACH_FILTER = 26
# Classic BPF. It keeps only the packet that turns a connection away from a closed port: RST and ACK, sequence 0.
_ONLY_RESETS = (
    (0xB1, 0, 0, 0),  # X = the length of the IP header
    (0x50, 0, 0, 13),  # A = TCP's flags
    (0x15, 0, 3, 0x14),
    (0x40, 0, 0, 4),  # A = the sequence number
    (0x15, 0, 1, 0),
    (0x06, 0, 0, 64),  # keep
    (0x06, 0, 0, 0),  # drop
)


class GateFailedError(Exception):
    pass


def lay_out_names(directory: Path, hostname: str) -> list[Path]:
    """Write the files of /etc that send a sandbox's lookups to the gate."""
    (directory / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    (directory / "hosts").write_text(f"127.0.0.1 localhost {hostname}\n::1 localhost\n")
    return [directory / "resolv.conf", directory / "hosts"]


class GateSockets:
    """Its sockets keep the namespace alive, so it must be closed with the sandbox."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._tasks = Tasks()
        self._held = contextlib.ExitStack()

    async def open(self, directory: Path, run_helper: RunHelper) -> bool:
        """Tells whether it worked. If not, that is reported, and the sandbox is left with its loopback alone."""
        try:
            async with asyncio.timeout(_HELPER_TIMEOUT_SEC):
                names, resets, *listeners = await self._fetch_sockets(directory, run_helper)
            _keep_only_resets(resets)
            self._on_readable(names, self._answer)
            self._on_readable(resets, self._overhear)
            for listener in listeners:
                self._on_readable(listener, self._accept)
        except (GateFailedError, BoxdError, OSError) as error:
            self._held.close()
            why = (error.strerror or "it timed out") if isinstance(error, OSError) else str(error)
            message = f"The gate could not start ({why}), so the session has no network. `boxd doctor` checks it."
            self._gate.report(Refusal(message, is_total=True))
            return False
        return True

    async def close(self) -> None:
        self._held.close()
        await self._tasks.close()

    async def _fetch_sockets(self, directory: Path, run_helper: RunHelper) -> list[socket.socket]:
        source, path = Path(__file__).with_name("gate_helper.py").read_text("utf-8"), directory / "gate.sock"
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as way_in:
            with short_path(path) as address:
                way_in.bind(address)
            try:
                path.chmod(0o666)  # For a helper of another uid. The state directory keeps the host's users out.
                said = await run_helper([source, *self._gate.names.orders()])
                _, descriptors, _, _ = socket.recv_fds(way_in, 1, _MAX_SOCKETS)
            except BlockingIOError:
                raise GateFailedError(said.strip().rpartition("\n")[2] or "its helper gave no reason") from None
            finally:
                path.unlink()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return [self._held.enter_context(socket.socket(fileno=descriptor)) for descriptor in descriptors]

    def _on_readable(self, held: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        def once() -> None:  # One packet to a turn of the loop, so that a flood keeps no other traffic waiting.
            with contextlib.suppress(OSError):
                handle(held)

        loop = asyncio.get_running_loop()
        held.setblocking(False)
        loop.add_reader(held.fileno(), once)
        self._held.callback(loop.remove_reader, held.fileno())

    def _answer(self, names: socket.socket) -> None:
        packet, sender = names.recvfrom(512)
        if reply := self._gate.look_up(packet):
            names.sendto(reply, sender)

    def _overhear(self, resets: socket.socket) -> None:
        packet = resets.recv(64)
        tcp = packet[(packet[0] & 15) * 4 :]
        self._gate.note_closed_port(socket.inet_ntoa(packet[12:16]), int.from_bytes(tcp[:2]))

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        self._tasks.spawn(self._carry(connection)).add_done_callback(lambda _: connection.close())

    async def _carry(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await self._gate.carry(await asyncio.open_connection(sock=connection))


def _keep_only_resets(raw: socket.socket) -> None:
    program = array.array("B", b"".join(struct.pack("HBBI", *step) for step in _ONLY_RESETS))
    raw.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(_ONLY_RESETS), program.buffer_info()[0]))
