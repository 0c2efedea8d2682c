"""Times the start of a server whose environment is cached, through boxd and bare.

    python benchmarks/startup.py [ROUNDS]

It needs a running daemon that allows `examples`. The server is examples/notes, on the official SDK, and each time
runs up to its reply to `initialize`. The cases take turns. Bare, it runs on this Python and not on the image's.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from boxd.client import Box
from boxd.client._address import Address
from boxd.client._transport import open_relay

SCRIPT = str(Path(__file__).resolve().parents[1] / "examples/notes/server.py")
PARAMS = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}
HELLO = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": PARAMS})
CASES = {
    "shared": {},
    "private": {"session": "private"},
    "private-network": {"session": "private", "network": "on"},
    "private-hosts": {"session": "private", "network": ["example.com"]},
}


def bare() -> tuple[float, float]:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        launched = time.perf_counter()
        print(HELLO, file=server.stdin, flush=True)
        assert "result" in json.loads(server.stdout.readline())
        return launched - began, time.perf_counter() - began


async def boxed(name: str) -> tuple[float, float]:
    began = time.perf_counter()
    async with open_relay(Address.find(None, None), name, None) as relay:
        launched = time.perf_counter()
        await relay.send(HELLO)
        assert "result" in json.loads(await relay.recv())
        answered = time.perf_counter()
    while (await Box().get(name))["status"]["processes"]:
        await asyncio.sleep(0.05)
    return launched - began, answered - began


async def main(rounds: int) -> None:
    for case, box in CASES.items():
        await Box().put(f"benchmark-{case}", {"command": "python", "args": [SCRIPT], "box": box})
        await boxed(f"benchmark-{case}")
    times = [[bare(), *[await boxed(f"benchmark-{case}") for case in CASES]] for _ in range(rounds)]
    for case in CASES:
        await Box().remove(f"benchmark-{case}")
    print(f"{'median seconds':18}{'to launch':>10}{'to reply':>10}")
    for case, column in zip(["bare", *CASES], zip(*times, strict=True), strict=True):
        launch, reply = map(statistics.median, zip(*column, strict=True))
        print(f"{case:18}{launch:10.2f}{reply:10.2f}")


asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 15))
