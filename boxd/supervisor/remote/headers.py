"""The headers in which MCP 2026-07-28 repeats parts of a request, so that a proxy can route it. Free of I/O."""

from typing import Any

from mcp.shared import inbound
from mcp.types import PROTOCOL_VERSION_META_KEY, JSONRPCRequest

# For a server's URL and a tool's name: the path of each argument that is wanted in a header too, and that header.
MirroredArguments = dict[tuple[str, str], dict[tuple[str, ...], str]]


def version_in(request: JSONRPCRequest) -> str | None:
    """The protocol version that a request names. Only those of 2026-07-28 and later name one."""
    meta = (request.params or {}).get("_meta")
    version = meta.get(PROTOCOL_VERSION_META_KEY) if isinstance(meta, dict) else None
    return version if isinstance(version, str) else None


def version_header(version: str) -> dict[str, str]:
    return {inbound.MCP_PROTOCOL_VERSION_HEADER: inbound.encode_header_value(version)}


def routing_headers(request: JSONRPCRequest, url: str, mirrored: MirroredArguments) -> dict[str, str]:
    """Empty for a request of an older version."""
    version = version_in(request)
    if version is None:
        return {}
    params = request.params or {}
    headers = version_header(version)
    headers[inbound.MCP_METHOD_HEADER] = inbound.encode_header_value(request.method)
    name = params.get(inbound.NAME_BEARING_METHODS.get(request.method, ""))
    if isinstance(name, str):
        headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
    arguments = params.get("arguments")
    if request.method == "tools/call" and isinstance(arguments, dict):
        headers |= inbound.mcp_param_headers(mirrored.get((url, str(name)), {}), arguments)
    return headers


def note_mirrored_arguments(result: dict[str, Any], url: str, mirrored: MirroredArguments) -> None:
    """If the result lists tools, remember which of their arguments are wanted in headers."""
    tools = result.get("tools")
    if not isinstance(tools, list):
        return
    for tool in tools:
        schema = tool.get("inputSchema") if isinstance(tool, dict) else None
        if not schema:
            continue
        key = (url, str(tool.get("name")))
        wanted = {} if inbound.find_invalid_x_mcp_header(schema) else inbound.x_mcp_header_map(schema)
        if wanted:
            mirrored[key] = wanted
        else:
            mirrored.pop(key, None)
