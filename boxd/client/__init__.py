"""The Python client of a boxd daemon.

`box_client` connects the MCP SDK to a sandboxed server, and `Box` manages the daemon. Both raise `BoxError`.

This package is also published on its own, as `boxd_client`, so its imports are relative.
"""

from ._box import Box
from ._errors import BoxError
from ._transport import box_client

__all__ = ["Box", "BoxError", "box_client"]
