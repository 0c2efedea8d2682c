"""Where the daemon is reached: its socket, its `listen` address, and a port for the console where that will not do."""

import asyncio
import logging
import socket
import ssl
from ipaddress import ip_address

from starlette.types import ASGIApp

from boxd.api.server import WebServer, tcp_listener, unix_listener
from boxd.api.sign_ins import SignIns
from boxd.daemon.policy import Policy
from boxd.model.home import Home

logger = logging.getLogger("boxd")


class Listeners:
    """The daemon's web servers, one for each socket that it listens on."""

    def __init__(self, sign_ins: SignIns, policy: Policy) -> None:
        # The URL of the `listen` address, once that is open.
        self.url: str | None = None
        self._serving: dict[WebServer, asyncio.Task[None]] = {}
        self._sign_ins = sign_ins
        self._policy = policy
        self._one_has_ended = asyncio.Event()
        self._limits = policy().limits
        self._local_url: str | None = None

    @property
    def has_unsent_data(self) -> bool:
        """Whether any client has not been sent all that was written for it."""
        return any(server.has_unsent_data for server in self._serving)

    async def until_one_ends(self) -> None:
        """Return if a web server stops by itself. `close` raises its error."""
        await self._one_has_ended.wait()

    def open(self, app: ASGIApp, home: Home) -> str:
        """Start serving `app`. Gives the addresses, in words for the log."""
        self._app = app
        config = self._policy()
        where = str(home.socket)
        tcp = tcp_listener(config.listen) if config.listen else None
        self._serve(unix_listener(home.socket, config.socket_group))
        if tcp:
            host, port = tcp.getsockname()[:2]
            self._serve(tcp, self._policy.certificate.context if self._policy.certificate else None)
            self.url = _url("https" if config.tls else "http", host, port)
            where += f" and on {host}:{port}"
            local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
            if not config.tls and ip_address(local).is_loopback:
                self._local_url = _url("http", local, port)
            if not config.tls and not ip_address(host).is_loopback:
                logger.warning(
                    "Tokens and messages cross the network in the clear. Set [tls] in boxd.toml, or use a TLS proxy"
                )
        return where

    def local_url(self) -> str:
        """A plain HTTP address for a browser on this machine, which a certificate would not name."""
        if self._local_url is None:
            listener = tcp_listener("127.0.0.1:0")
            self._serve(listener)
            self._sign_ins.own_address = listener.getsockname()
            self._local_url = _url("http", *listener.getsockname())
            logger.info("The console is at %s/console/", self._local_url)
        return self._local_url

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._serving))
        await asyncio.gather(*self._serving.values())

    def _serve(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        server = WebServer(self._app, self._limits, tls)
        self._serving[server] = asyncio.create_task(server.serve(listener))
        self._serving[server].add_done_callback(lambda _: self._one_has_ended.set())


def _url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
