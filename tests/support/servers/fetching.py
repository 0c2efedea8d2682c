"""A server with no dependencies, whose tools fetch a URL, write a file, read a variable and take their time."""

import json
import os
import sys
import time
import urllib.request
from pathlib import Path

TOOLS = {
    "get": lambda url: urllib.request.urlopen(url, timeout=30).read().decode(),
    "write": lambda path: Path(path).write_text("written"),
    "variable": lambda name: os.environ[name][::-1],
    "slow": lambda seconds: print("working", file=sys.stderr) or time.sleep(seconds) or "finished",
}

for line in sys.stdin:
    request = json.loads(line)
    params, result = request.get("params"), {"tools": []}
    if request["method"] == "initialize":
        info = {"name": "fetching", "version": "1"}
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
    elif request["method"] == "tools/call":
        try:
            text = str(TOOLS[params["name"]](**params["arguments"]))
        except OSError as error:
            text = f"failed: {error}"
        result = {"content": [{"type": "text", "text": text}]}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
