"""An MCP server on the official SDK, with the same `echo` tool as echo.py."""

from mcp.server import MCPServer

server = MCPServer("echo")


@server.tool()
def echo(text: str) -> str:
    return text


server.run()
