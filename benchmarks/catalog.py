"""The listing of a catalog that is cached, and the processes that many conversations need."""

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.contenders import Boxd
from benchmarks.results import Result, in_turns, until_quiet
from tests.support.harness import eventually

SERVERS, TOOLS, CONVERSATIONS = 100, 2000, 200
FORMATS = ("mcp", "openai", "anthropic", "gemini", "gemini-parameters")


def catalog(stack: ExitStack) -> Iterator[Result]:
    boxd = Boxd(stack)
    for _ in range(SERVERS):
        boxd.add_server("echo.py")

    def listing(format_name: str) -> float:
        began = time.perf_counter()
        with closing(http.client.HTTPConnection(boxd.address)) as connection:
            connection.request("GET", f"/v1/tools?format={format_name}&wait=600", headers=boxd.headers)
            reply = connection.getresponse().read()
        took, found = time.perf_counter() - began, json.loads(reply)
        assert len(found["origins"]) == TOOLS, found["warnings"]
        return took * 1000

    listing("mcp")
    eventually(lambda: not boxd.metrics()["boxd_processes"], 120)
    until_quiet()
    first = max(map(listing, FORMATS))
    took = in_turns(30, {name: partial(listing, name) for name in FORMATS})
    yield Result("Cached catalog of 100 servers and 2,000 tools, slowest format", "ms", max(took.values()), 50)
    yield Result("Its first listing in a provider's format", "ms", first)
    name, _ = boxd.add_server("echo.py", sharing="shared")
    for _ in range(CONVERSATIONS):
        stack.enter_context(closing(boxd.relay(name))).first_result()
    yield Result(
        f"Processes for {CONVERSATIONS} conversations with a shared server", "", boxd.status(name)["processes"]
    )
