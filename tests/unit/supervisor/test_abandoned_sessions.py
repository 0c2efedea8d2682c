"""Many clients never end their HTTP sessions, which must not lock their own agent out."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from boxd.api.streamable import sessions
from boxd.errors import CapacityError
from boxd.protocol.messages import request
from boxd.registry.agents import Caller
from boxd.tasks import Tasks

pytestmark = pytest.mark.anyio

HEADERS = [(b"accept", b"*/*"), (b"content-type", b"application/json")]


@pytest.mark.parametrize("own_limit", [None, 3])
async def test_an_agents_longest_idle_session_gives_way_to_its_new_one_unless_it_listens(rig, monkeypatch, own_limit):
    await rig.reload(limits={"max_http_sessions": 100 if own_limit else 3})
    await rig.services.agents.save("bot", {"limits": {"max_connections": own_limit}})
    monkeypatch.setattr(sessions, "services_of", lambda _: rig.services)
    tasks = Tasks()
    table = sessions.HttpSessions(lambda: rig.config, tasks)

    async def never(*_):
        await asyncio.Event().wait()

    async def open_one():
        post = Request({"type": "http", "method": "POST", "headers": HEADERS})
        body = json.dumps(request(1, "initialize", {})).encode()
        session = table.open(post, body, Caller(agent="bot"), "target", never, None)
        await asyncio.sleep(1)
        return session

    listening, oldest, newer = [await open_one() for _ in range(3)]
    get = SimpleNamespace(method="GET", headers={"accept": "*/*"})
    tasks.spawn(listening.handle(get, b"", {}, never, lambda _: asyncio.sleep(0)))
    with pytest.raises(CapacityError):
        await open_one()

    await asyncio.sleep(60)
    await open_one()
    assert [each.transport.closed.is_set() for each in (listening, oldest, newer)] == [False, True, False]
    await tasks.close()
