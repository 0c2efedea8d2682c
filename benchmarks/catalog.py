"""Times the listing of a cached catalog of 100 servers and 2,000 tools, and counts the processes of 200 conversations.

    python benchmarks/catalog.py [ROUNDS]

It needs a running daemon. Each time is that of `Box.catalog`: the connection, the request, and parsing the reply.
"""

import asyncio
import contextlib
import json
import statistics
import sys
import time

from boxd.client import Box
from boxd.client._address import Address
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


async def listing(box: Box, format_name: str) -> float:
    began = time.perf_counter()
    found = await box.catalog(format=format_name, agent="benchmark", wait=600)
    took = time.perf_counter() - began
    assert len(found["origins"]) == SERVERS * TOOLS, found["warnings"]
    return took * 1000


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
        print(f"First listing, which starts every server: {await listing(box, 'mcp') / 1000:.1f} s")
        while any(server["status"]["processes"] for server in await box.servers() if server["name"] in names):
            await asyncio.sleep(0.1)
        first, *times = [[await listing(box, each) for each in FORMATS] for _ in range(rounds + 1)]
        print(f"{'ms':18}{'median':>8}{'worst':>8}{'first':>8}")
        for name, cold, column in zip(FORMATS, first, zip(*times, strict=True), strict=True):
            print(f"{name:18}{statistics.median(column):8.1f}{max(column):8.1f}{cold:8.1f}")
        print(f"Processes for {CONVERSATIONS} conversations: {await processes_for_conversations(box, names[0])}")
    finally:
        await box.remove_agent("benchmark")
        for name in names:
            await box.remove(name)


asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 30))
