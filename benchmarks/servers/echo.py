"""The least that an MCP server can be: it parses each call, and gives its text back."""

import json
import sys

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "echo", "version": "1"}}
FIELD = {"type": "string", "description": "One of the arguments, described in a sentence of usual length."}
SCHEMA = {"type": "object", "properties": dict.fromkeys(("text", "query", "limit"), FIELD), "required": ["text"]}
NAMES = ["echo", *(f"tool_{number}" for number in range(19))]
TOOLS = {"tools": [{"name": name, "description": "Does a thing. " * 12, "inputSchema": SCHEMA} for name in NAMES]}

for line in sys.stdin.buffer:
    request = json.loads(line)
    if "id" not in request:
        continue
    reply = {"jsonrpc": "2.0", "id": request["id"]}
    if request["method"] == "tools/call":
        reply["result"] = {"content": [{"type": "text", "text": request["params"]["arguments"]["text"]}]}
    elif result := {"initialize": HELLO, "tools/list": TOOLS}.get(request["method"]):
        reply["result"] = result
    else:
        reply["error"] = {"code": -32601, "message": "Method not found"}
    sys.stdout.buffer.write(json.dumps(reply).encode() + b"\n")
    sys.stdout.buffer.flush()
