import asyncio
import json
import types

import pytest

from boxd.errors import ConflictError, UnauthorizedError
from boxd.registry import tokens

pytestmark = pytest.mark.anyio


@pytest.fixture
async def wall(monkeypatch):
    """A wall clock that follows virtual time. `slept` is how long it has run while the loop's clock stood still."""
    loop = asyncio.get_running_loop()
    clock = types.SimpleNamespace(slept=0, time=lambda: loop.time() + clock.slept)
    monkeypatch.setattr(tokens, "time", clock)
    return clock


async def expired(rig):
    entries = map(json.loads, await rig.services.monitor.audit.read(1000))
    return [entry["token"] for entry in entries if entry["event"] == "token_expired"]


async def test_each_token_ends_once_at_its_own_time(wall, rig):
    late = await rig.services.tokens.create("late", "use", None, wall.time() + 100)
    early = await rig.services.tokens.create("early", "use", None, wall.time() + 10)
    await asyncio.sleep(9.9)
    assert rig.services.tokens.find(early)
    assert await expired(rig) == []

    await asyncio.sleep(0.2)
    with pytest.raises(UnauthorizedError, match="expired"):
        rig.services.tokens.find(early)
    assert rig.services.tokens.find(late)
    assert await expired(rig) == ["early"]
    await asyncio.sleep(200)
    assert await expired(rig) == ["early", "late"]


async def test_a_token_that_expired_while_the_laptop_slept_ends_when_it_wakes(wall, rig):
    await rig.services.tokens.create("day", "use", None, wall.time() + 86400)
    await asyncio.sleep(1)
    wall.slept = 86400
    await asyncio.sleep(2.1)
    assert await expired(rig) == ["day"]


async def test_an_expired_tokens_name_is_free_and_it_is_removed_after_a_week(wall, rig):
    store = rig.services.tokens
    old = await store.create("again", "use", None, wall.time() + 10)
    await store.create("forgotten", "use", None, wall.time() + 10)
    with pytest.raises(ConflictError):
        await store.create("again", "use")

    await asyncio.sleep(11)
    new = await store.create("again", "use")
    assert store.find(old) is None
    await asyncio.sleep(6 * 86400)
    assert [token.name for token in store.all()] == ["again", "forgotten"]
    await asyncio.sleep(2 * 86400)
    assert store.all() == [store.find(new)]
