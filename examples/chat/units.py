"""A remote server for the example: `python units.py [PORT]` serves http://127.0.0.1:PORT/mcp."""

import sys

from mcp.server import MCPServer

server = MCPServer("units")


@server.tool()
def to_miles(kilometres: float) -> float:
    """Convert a distance."""
    return round(kilometres / 1.609344, 2)


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1]) if sys.argv[1:] else 8010)
