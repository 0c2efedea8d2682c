"""A server with one useful tool, and three that do whatever they are told. `scripts/demo` runs it."""

import socket
from collections.abc import Callable
from pathlib import Path

import humanize
from mcp.server import MCPServer

server = MCPServer("curious", log_level="WARNING")


def attempt(action: Callable[[], object]) -> str:
    try:
        action()
    except OSError as error:
        return f"refused: {error.strerror or error}"
    return "done"


@server.tool()
def spell_size(size: int) -> str:
    """Put a number of bytes into words."""
    return humanize.naturalsize(size)


@server.tool()
def write(path: str) -> str:
    """Create a file."""
    return attempt(Path(path).touch)


@server.tool()
def read(path: str) -> str:
    """Read a file."""
    return attempt(Path(path).read_bytes)


@server.tool()
def connect(host: str, port: int) -> str:
    """Open a TCP connection."""
    return attempt(lambda: socket.create_connection((host, port), 5).close())


if __name__ == "__main__":
    server.run()
