"""Measures how fast a cached catalog is listed, and how many processes the clients of a shared server need."""

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.contenders import Boxd, keep_open
from benchmarks.results import Result, measure_in_turns, wait_until_quiet
from tests.support.harness import eventually

SERVER_COUNT = 100
# The echo server has 20 tools.
TOOL_COUNT = 20 * SERVER_COUNT
CONVERSATION_COUNT = 200
FORMATS = ("mcp", "openai", "anthropic", "gemini", "gemini-parameters")


def measure_catalog(stack: ExitStack) -> Iterator[Result]:
    boxd = Boxd(stack)
    for _ in range(SERVER_COUNT):
        boxd.add_server("echo.py")

    # The first listing starts every server to fill the cache. Their processes must end before anything is timed.
    _time_listing(boxd, "mcp")
    eventually(lambda: not boxd.metrics()["boxd_processes"], 120)
    wait_until_quiet()

    slowest_first_ms = max(_time_listing(boxd, name) for name in FORMATS)
    median_ms = measure_in_turns(30, {name: partial(_time_listing, boxd, name) for name in FORMATS})
    slowest_ms = max(median_ms.values())
    yield Result("Cached catalog of 100 servers and 2,000 tools, slowest format", "ms", slowest_ms, target=50)
    yield Result("Its first listing in a provider's format", "ms", slowest_first_ms)

    shared_server = boxd.add_server("echo.py", sharing="shared")
    for _ in range(CONVERSATION_COUNT):
        keep_open(stack, boxd.connect_relay(shared_server))
    process_count = boxd.status(shared_server)["processes"]
    yield Result(f"Processes for {CONVERSATION_COUNT} conversations with a shared server", "", process_count)


def _time_listing(boxd: Boxd, format_name: str) -> float:
    """Return how many milliseconds it takes to list the catalog in a format."""
    began = time.perf_counter()
    with closing(http.client.HTTPConnection(boxd.address)) as connection:
        connection.request("GET", f"/v1/tools?format={format_name}&wait=600", headers=boxd.headers)
        reply = connection.getresponse().read()
    elapsed_sec = time.perf_counter() - began

    catalog = json.loads(reply)
    assert len(catalog["origins"]) == TOOL_COUNT, catalog["warnings"]
    return elapsed_sec * 1000
