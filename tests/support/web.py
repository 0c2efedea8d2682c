"""boxd's web server in the test's own event loop, around an ASGI app of the test's."""

import asyncio
import contextlib

from boxd.api.server import WebServer, tcp_listener
from boxd.model.config import DaemonLimits


@contextlib.asynccontextmanager
async def web_server(app, listener=None, headers_timeout_sec=60, **limits):
    """Gives the server and its address."""
    listener = listener or tcp_listener("127.0.0.1:0")
    server = WebServer(app, DaemonLimits(**limits), headers_timeout_sec=headers_timeout_sec)
    serving = asyncio.create_task(server.serve(listener))
    try:
        yield server, listener.getsockname()
    finally:
        await server.close()
        await serving
