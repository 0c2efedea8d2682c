"""A server that counts its calls, and misbehaves in the way that its first argument names."""

import contextlib
import json
import os
import socket
import sys

habit = sys.argv[1] if len(sys.argv) > 1 else ""
if habit == "key":
    os.environ["WEATHER_API_KEY"]
elif habit == "http":
    print("INFO:     Uvicorn running on http://127.0.0.1:8000", file=sys.stderr)
    sys.stdin.read()
elif habit == "chatty":
    print("Starting up")

count = 0
for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params", {})
    if request["method"] == "initialize":
        info = {"name": "stateful", "version": "1"}
        reply = {"result": {"protocolVersion": params["protocolVersion"], "capabilities": {}, "serverInfo": info}}
    elif request["method"] == "tools/call":
        count += 1
        reply = {"result": {"content": [{"type": "text", "text": f"call {count}"}]}}
        if "host" in params["arguments"]:
            with contextlib.suppress(OSError):
                socket.getaddrinfo(params["arguments"]["host"], 443)
        if params["name"] == "write":
            try:
                open(os.environ["DATA_DIR"] + "/notes", "w").close()
            except OSError as error:  # It reports that as a good result.
                reply["result"]["content"][0]["text"] = str(error)
        elif params["name"] == "picture":
            reply["result"]["content"] = [{"type": "image", "mimeType": "image/png", "data": "iVBORw=="}]
        elif params["name"] == "fail":
            reply = {"error": {"code": -32603, "message": "fetch failed"}}
        elif params["name"] == "hang":
            continue
    else:
        continue
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
