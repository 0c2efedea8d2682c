"""A minimal MCP server, which parses each call and returns its text.

It lists 20 tools of a usual size, so that it can also fill a catalog.
"""

import json
import sys

METHOD_NOT_FOUND = -32601

ARGUMENT = {"type": "string", "description": "One of the arguments, described in a sentence of usual length."}
SCHEMA = {
    "type": "object",
    "properties": {"text": ARGUMENT, "query": ARGUMENT, "limit": ARGUMENT},
    "required": ["text"],
}
TOOL_NAMES = ["echo"] + [f"tool_{number}" for number in range(19)]
TOOLS = [{"name": name, "description": "Does a thing. " * 12, "inputSchema": SCHEMA} for name in TOOL_NAMES]
FIXED_RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "echo", "version": "1"},
    },
    "tools/list": {"tools": TOOLS},
}

for line in sys.stdin.buffer:
    request = json.loads(line)
    # A message without an id is a notification, which gets no reply.
    if "id" not in request:
        continue

    reply = {"jsonrpc": "2.0", "id": request["id"]}
    if request["method"] == "tools/call":
        reply["result"] = {"content": [{"type": "text", "text": request["params"]["arguments"]["text"]}]}
    elif request["method"] in FIXED_RESULTS:
        reply["result"] = FIXED_RESULTS[request["method"]]
    else:
        reply["error"] = {"code": METHOD_NOT_FOUND, "message": "Method not found"}

    sys.stdout.buffer.write(json.dumps(reply).encode() + b"\n")
    sys.stdout.buffer.flush()
