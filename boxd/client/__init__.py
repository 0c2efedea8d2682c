"""The Python client of a boxd daemon.

`box_client` connects the MCP SDK to a sandboxed server, and `Box` manages the daemon. Both raise `BoxError`. Those
three are the documented interface, and the other names here are for boxd's own command line.

This package is also published on its own, as `boxd_client`, so its imports are relative.
"""

from ._address import Address, query, route
from ._box import Box
from ._errors import BoxError, error_from_close, error_from_json
from ._http import follow, json_lines, request, stream_reply
from ._personal import daemon_environment
from ._transport import box_client, open_relay, open_websocket, working_directory

__all__ = [
    "Address",
    "Box",
    "BoxError",
    "box_client",
    "daemon_environment",
    "error_from_close",
    "error_from_json",
    "follow",
    "json_lines",
    "open_relay",
    "open_websocket",
    "query",
    "request",
    "route",
    "stream_reply",
    "working_directory",
]
