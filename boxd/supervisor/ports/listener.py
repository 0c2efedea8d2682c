"""Listens on one port of the host's loopback."""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Callable

# A browser may try either for `localhost`.
_LOOPBACK_ADDRESSES = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
# The kernel does not tell when a port becomes free.
_TRY_AGAIN_SEC = 1


class LoopbackListener:
    """The sockets of one port, on 127.0.0.1 and ::1. While it cannot have them, it keeps trying.

    `on_connection` is given each accepted socket, and must close it.
    """

    def __init__(self, port: int, on_connection: Callable[[socket.socket], None]) -> None:
        self.is_listening = False
        # Why it last had to stop listening or could not begin, in the system's words.
        self.failure = ""
        self._port = port
        self._on_connection = on_connection
        self._loop = asyncio.get_running_loop()
        self._held = contextlib.ExitStack()

    def open(self) -> None:
        """Listen, unless it does already. If another program has either address, it takes neither."""
        if self.is_listening:
            return
        self._held.close()
        try:
            for family, address in _LOOPBACK_ADDRESSES.items():
                self._listen(family, address)
        except OSError as error:
            self._try_again_later(error)
        else:
            self.is_listening = True

    def close(self) -> None:
        """Free the port. The connections that were accepted go on."""
        self.is_listening = False
        self._held.close()

    def _listen(self, family: socket.AddressFamily, address: str) -> None:
        try:
            listener = self._held.enter_context(socket.create_server((address, self._port), family=family))
        except OSError as error:
            if family == socket.AF_INET6 and error.errno in _NO_IPV6:
                return
            raise
        listener.setblocking(False)
        self._loop.add_reader(listener.fileno(), self._accept, listener)
        self._held.callback(self._loop.remove_reader, listener.fileno())

    def _accept(self, listener: socket.socket) -> None:
        """Take one connection in each turn of the loop, so that a flood keeps no other traffic waiting."""
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            # With no descriptor to be had, the loop would call this again without end.
            self._try_again_later(error)
            return
        self._on_connection(connection)

    def _try_again_later(self, error: OSError) -> None:
        self.close()
        self.failure = os.strerror(error.errno or 0)
        self._held.callback(self._loop.call_later(_TRY_AGAIN_SEC, self.open).cancel)
