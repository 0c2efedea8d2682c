import json

import pytest

from boxd.model.config import MEGABYTE, Config
from boxd.store import Snapshot
from boxd.telemetry.history import CallOrigin, History
from boxd.telemetry.metrics import Metrics
from boxd.telemetry.redactor import Redactor
from boxd.tenants import tenant_of

pytestmark = pytest.mark.anyio


def open_history(folder, **settings):
    config = Config(history=settings)
    return History(folder / "calls", lambda: config, Metrics("fake", lambda: Snapshot({}, {}, {}, {})), None)


def record(history, tool="tool", arguments=None, result=None, *, server="a", agent=None, token=None, secrets=()):
    call = history.begin(CallOrigin(server, tenant_of(agent, token)), tool, arguments, {})
    history.end(call, Redactor(secrets=secrets), "ok", result)


async def read(history, count=100_000, **wanted):
    return [json.loads(line) for line in await history.read(count, **wanted)]


async def test_calls_are_read_back_in_order_and_without_their_contents(tmp_path):
    history = open_history(tmp_path)
    for server, tool in [("a", "first"), ("b", "other"), ("a", 'odd "}'), ("a", "half \ud800")]:
        record(history, tool, {"key": "private"}, "private", server=server)

    entries = await read(history, server="a")
    assert [entry["tool"] for entry in entries] == ["first", 'odd "}', "half \ufffd"]
    assert set(entries[0]) == {"time", "server", "tool", "agent", "duration_ms", "outcome"}


async def test_contents_are_masked_and_a_long_one_is_cut(tmp_path):
    history = open_history(tmp_path, contents=True)
    record(history, "tool", {"key": "hunter2", "other": 1}, "x" * 20_000, secrets=["hunter2"])

    [entry] = await read(history)
    assert entry["arguments"]["other"] == 1
    assert "hunter2" not in entry["arguments"]["key"]
    assert entry["result"].endswith("x [cut]")


async def test_no_piece_of_a_secret_is_left_where_a_long_value_is_cut(tmp_path):
    history = open_history(tmp_path, contents=True)
    secret = "q" * 700
    record(history, "tool", secret * 100, secrets=[secret])
    [entry] = await read(history)
    assert "q" not in entry["arguments"]


async def test_a_flood_of_calls_pushes_out_only_the_flooders_own(tmp_path):
    history = open_history(tmp_path, max_mb=1)
    record(history, "early", agent="quiet")
    record(history, "early", token="other")
    for number in range(8000):
        record(history, f"{number:200}", token="hog")

    first, second, *flood = await read(history)
    assert (first["agent"], second["token"]) == ("quiet", "other")
    numbers = [int(entry["tool"]) for entry in flood]
    assert numbers == list(range(8000 - len(numbers), 8000))
    assert await read(history, agent="quiet") == [first]
    assert MEGABYTE / 2 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.05 * MEGABYTE
