"""While one result's files are examined, the daemon serves everyone else."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from boxd.api import tools
from boxd.catalog.formats import media
from tests.support.media import block, pdf

# It stands for the reader of a PDF that takes long: it finishes only once the test has answered it.
COUNTER = """
import pathlib, time
here = pathlib.Path(__file__).parent
(here / "began").touch()
while not (here / "may end").exists():
    time.sleep(0.01)
print(1)
"""


@pytest.mark.anyio
async def test_the_event_loop_runs_while_a_pdf_is_read(monkeypatch, tmp_path):
    async def call_tool(*arguments):
        return "server", {"result": {"content": [block(pdf(), "application/pdf")]}}

    (tmp_path / "counter.py").write_text(COUNTER)
    monkeypatch.setattr(media, "_PAGE_COUNTER", tmp_path / "counter.py")
    daemon = SimpleNamespace(calls=SimpleNamespace(call_tool=call_tool))
    request = SimpleNamespace(receive=asyncio.Event().wait)
    call = json.dumps({"type": "tool_use", "id": "1", "name": "mcp__s__t", "input": {}}).encode()

    answering = asyncio.create_task(tools.run_tool(daemon, request, None, call, "anthropic"))
    while not ((tmp_path / "began").exists() or answering.done()):
        await asyncio.sleep(0.01)
    (tmp_path / "may end").touch()
    assert [each["type"] for each in json.loads((await answering).body)["content"]] == ["document"]
