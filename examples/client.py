"""Runs the notes example in a sandbox and calls it with the official SDK.

Run `boxd allow examples` first.
"""

import asyncio
from pathlib import Path

from mcp import ClientSession

from boxd.client import box_client

SPEC = {
    "command": "python",
    "args": ["server.py"],
    "box": {"host_path": str(Path(__file__).resolve().parent / "notes")},
}


async def main() -> None:
    async with box_client(SPEC) as (read, write), ClientSession(read, write) as session:
        await session.initialize()
        print([tool.name for tool in (await session.list_tools()).tools])
        print((await session.call_tool("add_note", {"text": "buy milk"})).content[0].text)


asyncio.run(main())
