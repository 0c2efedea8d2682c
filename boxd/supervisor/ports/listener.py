"""Listens on one port of the host's loopback."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable

# A browser may try either for `localhost`.
_LOOPBACK_ADDRESSES = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_PAUSE_SEC = 1


class LoopbackListener:
    """The sockets of one port, on 127.0.0.1 and ::1.

    `on_connection` is given each accepted socket, and must close it.
    """

    def __init__(self, port: int, on_connection: Callable[[socket.socket], None]) -> None:
        self._port = port
        self._on_connection = on_connection
        self._loop = asyncio.get_running_loop()
        self._sockets: list[socket.socket] = []

    def open(self) -> None:
        """Listen, unless it does already. If either address is taken, it takes neither and raises OSError."""
        if self._sockets:
            return
        for family, address in _LOOPBACK_ADDRESSES.items():
            try:
                listener = socket.create_server((address, self._port), family=family)
            except OSError as error:
                if family == socket.AF_INET6 and error.errno in _NO_IPV6:
                    continue
                self.close()
                raise
            listener.setblocking(False)
            self._sockets.append(listener)
            self._watch(listener)

    def close(self) -> None:
        """Free the port. The connections that were accepted go on."""
        while self._sockets:
            with contextlib.closing(self._sockets.pop()) as listener:
                self._loop.remove_reader(listener.fileno())

    def _watch(self, listener: socket.socket) -> None:
        # It may have been closed during a pause.
        if listener in self._sockets:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        """Take one connection in each turn of the loop, so that a flood keeps no other traffic waiting."""
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            # With no descriptor to be had, the loop would call this again without end.
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(_PAUSE_SEC, self._watch, listener)
            return
        self._on_connection(connection)
