"""A server that is published in several versions. Whoever packs it sets VERSION and TOOLS before this text.

Each of its tools tells what it was started with, and how many calls its HOME has seen.
"""

import json
import os
import sys
from pathlib import Path

VERSION = globals().get("VERSION", "0")
TOOLS = globals().get("TOOLS", {})


def report():
    calls = Path.home() / "calls"
    calls.write_text(calls.read_text() + "." if calls.exists() else ".")
    folders = {path: os.listdir(path) for path in sys.argv[1:] if os.path.isdir(path)}
    return {"version": VERSION, "env": dict(os.environ), "folders": folders, "calls": len(calls.read_text())}


def main():
    if not TOOLS:
        sys.exit("This version is broken.")
    for line in sys.stdin:
        request = json.loads(line)
        reply = {"error": {"code": -32601, "message": "Method not found"}}
        if request["method"] == "initialize":
            about = {"serverInfo": {"name": "notes", "version": VERSION}, "capabilities": {"tools": {}}}
            reply = {"result": {"protocolVersion": request["params"]["protocolVersion"], **about}}
        elif request["method"] == "tools/list":
            schema = {"type": "object"}
            tools = [{"name": name, "description": text, "inputSchema": schema} for name, text in TOOLS.items()]
            reply = {"result": {"tools": tools}}
        elif request["method"] == "tools/call":
            reply = {"result": {"content": [{"type": "text", "text": json.dumps(report())}]}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    main()
