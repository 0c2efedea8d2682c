"""A server with no dependencies that does what a test tells it, from inside the sandbox."""

import json
import os
import subprocess
import sys


def send(message):
    sys.stdout.buffer.write(json.dumps(message, ensure_ascii=False).encode() + b"\n")
    sys.stdout.buffer.flush()


def attempt(action):
    """ "ok", or the name of the errno that `action` failed with."""
    import errno

    try:
        action()
    except OSError as error:
        return errno.errorcode.get(error.errno, type(error).__name__)
    return "ok"


def sh(line):
    return subprocess.run(line, shell=True, capture_output=True, text=True).stdout


def kill_all(host_namespace):
    """The check spares the desktop of whoever runs the tests with a sandbox that is broken."""
    assert os.readlink("/proc/self/ns/pid") != host_namespace
    attempt(lambda: os.kill(-1, 9))


scope = {**globals()}


def answer(request):
    params = request.get("params") or {}
    match request["method"]:
        case "echo":
            return params
        case "run":
            scope.update(params["variables"], id=request["id"], result=None)
            exec(params["code"], scope)
            return scope["result"]
        case "initialize":
            info = {"name": "probe", "version": "1"}
            return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
        case "tools/list":
            return {"tools": [{"name": "say", "description": "Says \x1b[2Jit", "inputSchema": {"type": "object"}}]}
        case "tools/call":
            arguments = params["arguments"]
            if "exit" in arguments:
                sys.exit(arguments["exit"])
            return {"content": [{"type": "text", "text": arguments["text"]}], "isError": "fail" in arguments}
    raise LookupError(request["method"])


for line in sys.stdin.buffer:
    request = json.loads(line)
    scope["last_line"] = line.decode()
    if "method" in request and "id" in request:
        try:
            reply = {"result": answer(request)}
        except Exception as error:
            reply = {"error": {"code": -32601, "message": repr(error)}}
        if not scope.pop("stay_silent", False):
            # The id goes last, as the TypeScript SDK has it.
            send({**reply, "jsonrpc": "2.0", "id": request["id"]})
