"""The MCP server that the fake backend runs. Its command's arguments say how it behaves.

--crash       it exits with status 1 before it reads anything
--silent      it never answers
--stubborn    it stays when its input ends

Its tools are `echo`, `sleep` (for `seconds`) and `exit` (with `status`).
"""

import asyncio
import json

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "sleep", "exit")]
GREETING = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "fake"}}


async def serve(process):
    """Run until the server exits, and return its status."""
    if "--crash" in process.argv:
        process.print("it crashed")
        return 1
    status = asyncio.get_running_loop().create_future()
    async with asyncio.TaskGroup() as calls:

        async def read():
            while line := await process.read_line():
                request = json.loads(line)
                process.received.append(request)
                if "id" in request and "--silent" not in process.argv:
                    running.append(calls.create_task(_answer(process, request, status)))
            if "--stubborn" not in process.argv:
                status.set_result(0)

        running = [calls.create_task(read())]
        await status
        for task in running:
            task.cancel()
    return status.result()


async def _answer(process, request, status):
    reply = {"jsonrpc": "2.0", "id": request["id"]}
    params = request.get("params") or {}
    arguments = params.get("arguments", {})
    match request["method"], params.get("name"):
        case "initialize", _:
            reply["result"] = GREETING
        case "tools/list", _:
            reply["result"] = {"tools": TOOLS}
        case "tools/call", "exit":
            status.set_result(arguments["status"])
            return
        case "tools/call", _:
            await asyncio.sleep(arguments.get("seconds", 0))
            reply["result"] = {"content": [], "process": process.number, "env": dict(process.env)}
        case _:
            reply["error"] = {"code": -32601, "message": "Method not found"}
    process.write_line(json.dumps(reply))
