"""A server on the SDK whose tools take every kind of argument, and give every kind of result."""

import io
import socket
import struct
import sys
import wave
import zlib
from typing import Annotated, Literal

from mcp.server.mcpserver import Audio, Image, MCPServer
from pydantic import BaseModel, Field

server = MCPServer("studio", log_level="WARNING")


class Size(BaseModel):
    width: int
    height: int = 60


@server.tool()
def order(
    title: Annotated[str, Field(description="What the piece is called. 作品の題名。")],
    copies: int,
    paper: Literal["matte", "glossy"] = "matte",
    framed: bool = False,
    scale: float | None = None,
    tags: list[str] | None = None,
    size: Size | None = None,
    extra: dict | None = None,
) -> dict[str, object]:
    """Order prints of a piece, and get the order back."""
    return dict(locals())


@server.tool(structured_output=False)
def paint() -> list:
    """Paint a gradient, and play a moment of silence. 绘制渐变图并播放声音。"""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + b"".join(bytes((x, 160, 2 * y)) for x in range(240)) for y in range(90))
    header = struct.pack(">IIBBBBB", 240, 90, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(32000))
    return ["Here it is.", Image(data=png, format="png"), Audio(data=sound.getvalue(), format="wav")]


@server.tool()
def connect(host: str, port: int) -> str:
    """Open a TCP connection."""
    print(f"connecting to {host}", file=sys.stderr)
    socket.create_connection((host, port), 5).close()
    return "connected"


@server.resource("studio://palette", mime_type="text/plain")
def palette() -> str:
    """The colours in stock."""
    return "teal"


@server.prompt()
def critique(title: str) -> str:
    """Ask for a review of a piece."""
    return f"Review {title}."


server.run()
