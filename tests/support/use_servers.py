"""Run by an installed boxd: calls one tool of each server with the official SDK, and prints what it got.

Arguments: the client's module, and a JSON list of [spec, tool, arguments].
"""

import asyncio
import importlib
import json
import sys
from importlib.metadata import version

from mcp import ClientSession

client = importlib.import_module(sys.argv[1])


async def main():
    results = []
    for spec, tool, arguments in json.loads(sys.argv[2]):
        async with client.box_client(spec) as (read, write), ClientSession(read, write) as session:
            await session.initialize()
            assert tool in [each.name for each in (await session.list_tools()).tools]
            results.append((await session.call_tool(tool, arguments)).content[0].text)
    try:
        async with client.box_client("missing"):
            pass
    except client.BoxError as error:
        results.append(error.code)
    print(json.dumps({"mcp": version("mcp"), "client": client.__file__, "results": results}))


asyncio.run(main())
