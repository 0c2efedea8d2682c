"""Compares what each route costs a large daemon with what it costs one of a tenth of the size."""

import http.client
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

from benchmarks.tenants.population import QUIET_AGENT, Population
from tests.support.tenants.clients import INITIALIZE, PROTOCOL_VERSION

_ROUNDS = 21
# Times of a millisecond differ by this much between two daemons of one size.
MAX_GROWTH = 1.5
_AS_AGENT = f"agent={QUIET_AGENT}"
_CALL = {"name": "mcp__server0__echo", "arguments": {"text": "x"}}


@dataclass(frozen=True)
class Route:
    """One request. `body` is given a number that is new each time, so that an edit always changes something."""

    method: str
    path: str
    body: Callable[[int], object] = lambda _: None

    @property
    def is_mcp(self) -> bool:
        return self.path.endswith("/mcp")


@dataclass(frozen=True)
class Cost:
    """The median time of a route, and the size of its reply."""

    milliseconds: float
    reply_bytes: int


@dataclass(frozen=True)
class RouteResult:
    """What one route costs the small daemon and the large one."""

    route: Route
    small: Cost
    large: Cost

    @property
    def growth(self) -> float:
        """How many times faster the time grew than the reply."""
        reply_growth = max(1.0, self.large.reply_bytes / self.small.reply_bytes)
        return self.large.milliseconds / self.small.milliseconds / reply_growth

    @property
    def holds(self) -> bool:
        return self.growth <= MAX_GROWTH


def _list_tools(number: int) -> object:
    return {"jsonrpc": "2.0", "id": number, "method": "tools/list"}


ROUTES = (
    Route("GET", "/readyz"),
    Route("GET", "/metrics"),
    Route("GET", "/v1/servers"),
    Route("GET", "/v1/servers?details=true"),
    Route("GET", f"/v1/servers?{_AS_AGENT}"),
    Route("GET", "/v1/servers/server0"),
    Route("GET", "/v1/servers/server0/logs?tail=5"),
    Route("GET", "/v1/agents"),
    Route("GET", f"/v1/agents/{QUIET_AGENT}"),
    Route("GET", "/v1/tools"),
    Route("GET", "/v1/tools?format=openai"),
    Route("GET", "/v1/tools?servers=server0"),
    Route("GET", f"/v1/tools?format=anthropic&{_AS_AGENT}"),
    Route("POST", "/v1/mcp", _list_tools),
    Route("POST", f"/v1/agents/{QUIET_AGENT}/mcp", _list_tools),
    Route("POST", "/v1/tools/call", lambda _: _CALL),
    Route("POST", f"/v1/tools/call?{_AS_AGENT}", lambda _: _CALL),
    Route("GET", "/v1/calls?server=server0&tail=20"),
    Route("GET", "/v1/audit?tail=20"),
    Route("GET", "/v1/secrets"),
    Route("POST", "/v1/tokens", lambda number: {"name": f"token{number}"}),
    Route("PATCH", "/v1/servers/server9", lambda number: {"tool_timeout_sec": 100 + number}),
    Route("PATCH", "/v1/agents/agent9", lambda number: {"limits": {"calls_per_minute": 100 + number}}),
)


def compare_routes(small: Population, large: Population) -> Iterator[RouteResult]:
    """Time each route on both daemons, which take turns."""
    numbers = itertools.count()
    for route in ROUTES:
        with closing(_Timer(small, route)) as on_small, closing(_Timer(large, route)) as on_large:
            for _ in range(_ROUNDS):
                on_small.sample(next(numbers))
                on_large.sample(next(numbers))
            yield RouteResult(route, on_small.cost(), on_large.cost())


class _Timer:
    """Times one route of one daemon, as an admin."""

    def __init__(self, population: Population, route: Route) -> None:
        self._route = route
        self._connection = http.client.HTTPConnection(population.admin.address)
        self._headers = {
            "Authorization": f"Bearer {population.admin.token}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        self._times: list[float] = []
        self._reply_bytes = 0

    def sample(self, number: int) -> None:
        # The other daemon's turn may take longer than this one keeps an idle connection.
        self._connection.close()
        self._connection.connect()
        if self._route.is_mcp and not self._times:
            self._open_session()

        began = time.perf_counter()
        self._reply_bytes = len(self._send(self._route.body(number)).read())
        self._times.append(time.perf_counter() - began)

    def cost(self) -> Cost:
        return Cost(statistics.median(self._times) * 1000, self._reply_bytes)

    def close(self) -> None:
        self._connection.close()

    def _open_session(self) -> None:
        reply = self._send({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": INITIALIZE})
        reply.read()
        self._headers |= {"Mcp-Session-Id": reply.headers["Mcp-Session-Id"], "MCP-Protocol-Version": PROTOCOL_VERSION}
        self._send({"jsonrpc": "2.0", "method": "notifications/initialized"}).read()

    def _send(self, body: object) -> http.client.HTTPResponse:
        content = None if body is None else json.dumps(body)
        self._connection.request(self._route.method, self._route.path, content, self._headers)
        reply = self._connection.getresponse()
        assert reply.status < 300, (self._route.path, reply.read()[:500])
        return reply
