"""While one result's files are examined, the daemon serves everyone else."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from starlette.datastructures import Headers

from boxd.api import tools
from boxd.catalog.formats import media
from boxd.registry.agents import Caller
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
    async def call_tool(*arguments, **options):
        return "server", {"result": {"content": [block(pdf(), "application/pdf")]}}

    async def read_call_body(request, **options):
        return {"type": "tool_use", "id": "1", "name": "mcp__s__t", "input": {}}

    (tmp_path / "counter.py").write_text(COUNTER)
    monkeypatch.setattr(media, "_PAGE_COUNTER", tmp_path / "counter.py")
    monkeypatch.setattr(tools, "read_call_body", read_call_body)
    call_rates = SimpleNamespace(count=lambda *_: None)
    daemon = SimpleNamespace(calls=SimpleNamespace(call_tool=call_tool), call_rates=call_rates)
    request = SimpleNamespace(receive=asyncio.Event().wait, headers=Headers())
    selection = SimpleNamespace(caller=Caller())

    answering = asyncio.create_task(tools.run_tool(daemon, request, selection, "anthropic"))
    while not ((tmp_path / "began").exists() or answering.done()):
        await asyncio.sleep(0.01)
    (tmp_path / "may end").touch()
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    await (await answering)({"type": "http"}, request.receive, send)
    assert [each["type"] for each in json.loads(b"".join(sent))["content"]] == ["document"]
