"""Tells systemd how the daemon is. Elsewhere it does nothing."""

import asyncio
import contextlib
import os
import socket


class Notifier:
    def __init__(self) -> None:
        """Make it before the backend, which may shut the daemon out of abstract sockets, and starts other programs."""
        address, self._watchdog_usec = os.environ.pop("NOTIFY_SOCKET", ""), os.environ.pop("WATCHDOG_USEC", "0")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        with contextlib.suppress(OSError):
            self._socket.connect(f"\0{address[1:]}" if address.startswith("@") else address)

    def say(self, **state: object) -> None:
        with contextlib.suppress(OSError):
            self._socket.send("\n".join(f"{key.upper()}={value}" for key, value in state.items()).encode())

    async def feed_the_watchdog(self) -> None:
        """From the event loop, so that a loop which hangs is what stops it."""
        while seconds := int(self._watchdog_usec) / 1e6:
            self.say(watchdog=1)
            await asyncio.sleep(seconds / 4)

    def close(self) -> None:
        self._socket.close()
