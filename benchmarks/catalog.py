"""Times the listing of a cached catalog of 100 servers and 2,000 tools, and counts the processes of 200 conversations.

    python benchmarks/catalog.py [ROUNDS]

It needs a running daemon. Each listing has its own connection, and is timed to its last byte and until it is parsed.
"""

import asyncio
import contextlib
import json
import statistics
import sys
import time

from boxd.client import Box
from boxd.client._address import Address
from boxd.client._http import _exchange
from boxd.client._transport import open_relay

SERVERS, TOOLS, CONVERSATIONS = 100, 20, 200
FORMATS = ("mcp", "openai", "anthropic", "gemini", "gemini-parameters")
SERVER = f"""
import json, sys
field = {{"type": "string", "description": "One of the arguments, described in a sentence of usual length."}}
schema = {{"type": "object", "properties": dict.fromkeys(("path", "query", "limit"), field), "required": ["path"]}}
tools = [{{"name": f"tool_{{n}}", "description": "Does a thing. " * 12, "inputSchema": schema}} for n in range({TOOLS})]
hello = dict(protocolVersion="2025-11-25", capabilities={{"tools": {{}}}}, serverInfo=dict(name="b", version="1"))
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = {{"initialize": hello, "tools/list": {{"tools": tools}}}}.get(request["method"], {{"content": []}})
        print(json.dumps({{"jsonrpc": "2.0", "id": request["id"], "result": result}}), flush=True)
"""
CALL = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "tool_0"}})


async def listing(format_name: str) -> tuple[float, float]:
    path, began = f"/v1/tools?format={format_name}&agent=benchmark&wait=600", time.perf_counter()
    reply = b"".join([chunk async for chunk in _exchange(Address.find(None, None), "GET", path, None, {})])
    received, found, parsed = time.perf_counter(), json.loads(reply), time.perf_counter()
    assert len(found["origins"]) == SERVERS * TOOLS, found["warnings"]
    return (received - began) * 1000, (parsed - began) * 1000


async def processes_for_conversations(box: Box, name: str) -> int:
    async with contextlib.AsyncExitStack() as stack:
        address = Address.find(None, None)
        relays = [await stack.enter_async_context(open_relay(address, name, None)) for _ in range(CONVERSATIONS)]
        await asyncio.gather(*(relay.send(CALL) for relay in relays))
        assert all("result" in json.loads(reply) for reply in await asyncio.gather(*(each.recv() for each in relays)))
        return (await box.get(name))["status"]["processes"]


async def main(rounds: int) -> None:
    box, names = Box(), [f"benchmark-{number}" for number in range(SERVERS)]
    for name in names:
        await box.put(name, {"command": "python3", "args": ["-c", SERVER], "sharing": "shared"})
    await box.put_agent("benchmark", {"servers": {name: {} for name in names}})
    try:
        print(f"First listing, which starts every server: {(await listing('mcp'))[1] / 1000:.1f} s")
        while any(server["status"]["processes"] for server in await box.servers() if server["name"] in names):
            await asyncio.sleep(0.1)
        first, *times = [[await listing(each) for each in FORMATS] for _ in range(rounds + 1)]
        print(f"{'median ms':18}{'received':>10}{'parsed':>10}{'first use':>10}")
        for name, cold, column in zip(FORMATS, first, zip(*times, strict=True), strict=True):
            received, parsed = map(statistics.median, zip(*column, strict=True))
            print(f"{name:18}{received:10.1f}{parsed:10.1f}{cold[0]:10.1f}")
        print(f"Processes for {CONVERSATIONS} conversations: {await processes_for_conversations(box, names[0])}")
    finally:
        await box.remove_agent("benchmark")
        for name in names:
            await box.remove(name)


asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 30))
