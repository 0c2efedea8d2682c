"""MCP with no I/O: JSON-RPC messages, protocol versions, request ids and tool filters."""
