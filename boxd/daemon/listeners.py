"""The sockets on which the daemon listens: its Unix socket, its `listen` address, and a port for the console."""

import asyncio
import logging
import socket
import ssl
from ipaddress import ip_address

from starlette.types import ASGIApp

from boxd.api.server import WebServer, tcp_listener, unix_listener
from boxd.api.sign_ins import SignIns
from boxd.daemon.config_in_force import ConfigInForce
from boxd.model.home import Home

logger = logging.getLogger("boxd")

# A socket that listens on all addresses is also reached at the loopback address of its family.
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listeners:
    """The daemon's web servers, one for each socket that it listens on."""

    # `open` sets this.
    _app: ASGIApp

    def __init__(self, sign_ins: SignIns, config: ConfigInForce) -> None:
        # The URL of the `listen` address, once that is open.
        self.url: str | None = None
        self._sign_ins = sign_ins
        self._config = config
        self._limits = config().limits
        self._serving: dict[WebServer, asyncio.Task[None]] = {}
        self._one_has_ended = asyncio.Event()
        self._local_url: str | None = None

    @property
    def has_unsent_data(self) -> bool:
        """Whether any client has not been sent all that was written for it."""
        return any(server.has_unsent_data for server in self._serving)

    def open(self, app: ASGIApp, home: Home) -> str:
        """Serve `app` on the Unix socket and the `listen` address. Return the addresses, worded for the log."""
        self._app = app
        config = self._config()

        # The port is bound first. If it is taken, no client has yet seen the Unix socket of a daemon that cannot start.
        tcp_socket = tcp_listener(config.listen) if config.listen else None
        self._serve(unix_listener(home.socket, config.socket_group))
        if tcp_socket is None:
            return str(home.socket)

        self._serve_listen_address(tcp_socket)
        host, port = tcp_socket.getsockname()[:2]
        return f"{home.socket} and on {host}:{port}"

    def local_url(self) -> str:
        """Return a plain HTTP address at which a browser on this machine reaches the console.

        The `listen` address will not do if it has TLS, since its certificate would not name the loopback address. In
        that case, or if it is not reached by loopback, the first call opens another port.
        """
        if self._local_url is None:
            listener = tcp_listener("127.0.0.1:0")
            self._serve(listener)
            host, port = listener.getsockname()
            self._sign_ins.own_address = (host, port)
            self._local_url = _format_url("http", host, port)
            logger.info("The console is at %s/console/", self._local_url)
        return self._local_url

    async def until_one_ends(self) -> None:
        """Return if a web server stops by itself. `close` raises its error."""
        await self._one_has_ended.wait()

    async def close(self) -> None:
        """Stop every web server, and wait until all have ended."""
        await asyncio.gather(*(server.close() for server in self._serving))
        await asyncio.gather(*self._serving.values())

    def _serve_listen_address(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        certificate = self._config.certificate
        if certificate:
            self._serve(listener, certificate.context)
            self.url = _format_url("https", host, port)
            return

        self._serve(listener)
        self.url = _format_url("http", host, port)
        local_host = _LOOPBACK_FOR_WILDCARD.get(host, host)
        if ip_address(local_host).is_loopback:
            self._local_url = _format_url("http", local_host, port)
        if not ip_address(host).is_loopback:
            logger.warning(
                "Tokens and messages cross the network in the clear. Set [tls] in boxd.toml, or use a TLS proxy"
            )

    def _serve(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        server = WebServer(self._app, self._limits, tls)
        task = asyncio.create_task(server.serve(listener))
        task.add_done_callback(lambda _: self._one_has_ended.set())
        self._serving[server] = task


def _format_url(scheme: str, host: str, port: int) -> str:
    is_ipv6 = ":" in host
    if is_ipv6:
        return f"{scheme}://[{host}]:{port}"
    return f"{scheme}://{host}:{port}"
