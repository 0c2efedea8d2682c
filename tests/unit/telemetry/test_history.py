import pytest

from boxd.model.config import Config
from boxd.telemetry.history import History
from boxd.telemetry.redactor import Redactor

pytestmark = pytest.mark.anyio


def open_history(folder, **settings):
    config = Config(history=settings)
    return History(folder / "calls", lambda: config)


async def test_calls_are_read_back_in_order_and_without_their_contents(tmp_path):
    history = open_history(tmp_path)
    for server, tool in [("a", "first"), ("b", "other"), ("a", 'odd "}')]:
        history.end(server, None, Redactor(), history.begin(tool, {"key": "private"}), "ok", "private")

    entries = history.tail(10, server="a", agent=None)
    assert [entry["tool"] for entry in entries] == ["first", 'odd "}']
    assert set(entries[0]) == {"time", "server", "tool", "agent", "duration_ms", "outcome"}


async def test_contents_are_masked_and_a_long_one_is_cut(tmp_path):
    history = open_history(tmp_path, contents=True)
    call = history.begin("tool", {"key": "hunter2", "other": 1})
    history.end("a", "bot", Redactor(secrets=["hunter2"]), call, "ok", "x" * 20_000)

    [entry] = history.tail(1)
    assert entry["arguments"]["other"] == 1
    assert "hunter2" not in entry["arguments"]["key"]
    assert entry["result"].endswith("x [cut]")
