"""Reports the daemon's state to systemd, by the protocol of sd_notify(3)."""

import asyncio
import contextlib
import os
import socket

_MICROSECONDS_IN_A_SECOND = 1_000_000
# With several pings in each of the watchdog's periods, one that is late does no harm.
_PINGS_PER_PERIOD = 4


class Notifier:
    """The daemon's socket to systemd. If systemd has not started the daemon, its methods do nothing.

    Make it before the backend, for two reasons. The backend may shut the daemon out of abstract sockets. And it starts
    other programs, which must not inherit systemd's variables, so this takes them out of the environment.
    """

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._watchdog_usec = os.environ.pop("WATCHDOG_USEC", "0")

        # systemd writes the leading NUL of an abstract socket's address as "@".
        if address.startswith("@"):
            address = "\0" + address.removeprefix("@")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        with contextlib.suppress(OSError):
            self._socket.connect(address)

    def send(self, **state: object) -> None:
        """Send systemd one message. For example, `ready=1` is sent as `READY=1`."""
        lines = [f"{key.upper()}={value}" for key, value in state.items()]
        with contextlib.suppress(OSError):
            self._socket.send("\n".join(lines).encode())

    async def feed_the_watchdog(self) -> None:
        """Ping systemd's watchdog until cancelled, or return at once if there is none.

        The pings come from the event loop. So if the loop hangs, they stop, and systemd notices.
        """
        period_sec = int(self._watchdog_usec) / _MICROSECONDS_IN_A_SECOND
        if not period_sec:
            return
        while True:
            self.send(watchdog=1)
            await asyncio.sleep(period_sec / _PINGS_PER_PERIOD)

    def close(self) -> None:
        self._socket.close()
