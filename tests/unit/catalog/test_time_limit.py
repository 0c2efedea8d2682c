import asyncio
import json

import pytest

from boxd import clock
from boxd.catalog.server_request import Answerer, Audience
from boxd.errors import ToolTimeoutError
from boxd.protocol.messages import CANCELLED, PROGRESS, notification, request
from boxd.relay.questions import ELICIT
from tests.unit.catalog.asking import everything_of

pytestmark = pytest.mark.anyio


async def start_sleeping(rig, seconds, audience=None):
    await rig.save("a", tool_timeout_sec=5)
    params = {"arguments": {"seconds": seconds}}
    calling = asyncio.create_task(
        rig.services.calls.call_tool(everything_of(), "mcp__a__sleep", lambda _: params, audience)
    )
    await asyncio.sleep(1)
    return calling


async def report_progress_until_done(rig, calling):
    (process,) = rig.backend.running
    token = process.received[-1]["params"]["_meta"]["progressToken"]
    while not calling.done():
        process.write_line(json.dumps(notification(PROGRESS, {"progressToken": token, "progress": 1})))
        await asyncio.wait([calling], timeout=4)
    return await calling


async def test_progress_extends_a_call_whose_caller_asked_for_none_and_is_told_none(rig):
    events = asyncio.Queue()
    calling = await start_sleeping(rig, 30, Audience(events.put))
    assert "result" in (await report_progress_until_done(rig, calling)).reply
    assert events.empty()


async def test_progress_extends_a_call_to_ten_times_its_limit(rig):
    began = clock.now()
    with pytest.raises(ToolTimeoutError, match="after 50 s"):
        await report_progress_until_done(rig, await start_sleeping(rig, 1000))
    assert clock.now() - began == pytest.approx(50, abs=0.5)

    await asyncio.sleep(1)
    told = [each["params"] for each in rig.backend.running[0].received if each.get("method") == CANCELLED]
    assert [params["reason"] for params in told] == ["tool_timeout"]


@pytest.mark.parametrize(("thinking_sec", "action"), [(299, "accept"), (1000, "cancel")])
async def test_the_time_that_a_user_takes_is_not_counted_but_has_a_bound(rig, thinking_sec, action):
    async def think(params):
        assert params["_meta"] == {"boxd/server": "a"}
        await asyncio.sleep(thinking_sec)
        return {"action": "accept"}

    answerer = Answerer("chat", {}, is_modern=False, ask=think)
    calling = await start_sleeping(rig, 303, Audience(answerer=answerer))
    (process,) = rig.backend.running
    answers = []
    process.stdin.write = lambda data: answers.append(json.loads(data))
    process.write_line(json.dumps(request("q", ELICIT, {"message": "Sure?"})))

    assert "result" in (await calling).reply
    assert answers[0]["result"] == {"action": action}
