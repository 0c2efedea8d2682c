"""Edits that overlap, or whose caller leaves, while the store writes in its thread."""

import asyncio

import pytest

from boxd.api.served_requests import ServedRequest
from boxd.errors import BoxdError, ConflictError
from boxd.store.database import Database

pytestmark = pytest.mark.anyio


async def outcomes(*edits):
    """The code of each edit's error, or None."""
    results = await asyncio.gather(*edits, return_exceptions=True)
    assert not any(isinstance(each, Exception) and not isinstance(each, BoxdError) for each in results)
    return [each.code if isinstance(each, BoxdError) else None for each in results]


async def test_an_edit_that_is_cancelled_during_its_write_is_still_stored_and_acted_on(rig, monkeypatch):
    await rig.save("a", env={"KEY": "old"})
    await rig.open("a")
    write = Database.write

    async def cancel_and_write(self, *statements):
        saving.cancel()
        await write(self, *statements)

    monkeypatch.setattr(Database, "write", cancel_and_write)
    saving = asyncio.create_task(rig.save("a", env={"KEY": "new"}))
    await asyncio.sleep(1)
    assert saving.cancelled()
    assert rig.services.servers.get("a").env == {"KEY": "new"}
    assert not rig.backend.running


@pytest.mark.parametrize("revoked", ["admin", "another"])
async def test_edits_that_wait_behind_their_tokens_revocation_are_not_carried_out(rig, revoked):
    services = rig.services
    token = services.tokens.find(await services.tokens.create("admin", "admin"))
    await services.tokens.create("another", "admin")

    async def as_the_admin(edit):
        async def send(message):
            pass

        await services.served_requests.serve(ServedRequest(token), lambda *_: edit, {"type": "http"}, None, send)

    await asyncio.gather(
        services.tokens.revoke(revoked),
        as_the_admin(services.tokens.create("heir", "admin")),
        as_the_admin(rig.save("a")),
        as_the_admin(rig.save_agent("bot")),
        as_the_admin(rig.set_secret("key", "value")),
    )
    has_an_heir = any(token.name == "heir" for token in services.tokens.all())
    were_made = [has_an_heir, services.servers.saved(), services.agents.all(), services.secrets.summaries()]
    assert list(map(bool, were_made)) == [revoked == "another"] * 4


async def test_patches_that_come_together_all_take_effect(rig):
    await rig.save("a")
    await rig.save_agent("bot")
    await asyncio.gather(
        *(rig.services.servers.save("a", {"env": {name: "1"}}, patch=True) for name in "ABC"),
        *(rig.services.agents.save("bot", {"servers": {"a": {"env": {name: "1"}}}}, patch=True) for name in "DEF"),
    )
    assert rig.services.servers.require_enabled("a", "bot").spec.env == dict.fromkeys("ABCDEF", "1")


async def test_of_two_that_want_a_new_name_one_gets_it(rig):
    services = rig.services
    for create in (
        lambda: services.servers.save("a", {"command": "fake"}, only_new=True),
        lambda: services.agents.save("bot", {}, only_new=True),
        lambda: services.tokens.create("t", "use"),
    ):
        assert await outcomes(create(), create()) == [None, ConflictError.code]


async def test_no_token_outlasts_an_agent_that_is_removed_as_it_is_made(rig):
    await rig.save_agent("bot")
    tokens = rig.services.tokens
    edits = tokens.create("early", "use", "bot"), rig.services.agents.remove("bot"), tokens.create("late", "use", "bot")
    assert await outcomes(*edits) == [None, None, "not_found"]
    assert tokens.all() == []


async def test_no_agent_keeps_keys_for_a_server_that_is_removed_as_they_are_given(rig):
    await rig.save("a")
    await outcomes(rig.remove("a"), rig.save_agent("bot", a={"env": {"KEY": "1"}}))
    await rig.save("a")
    assert not any(agent.servers for agent in rig.services.agents.all().values())


async def test_a_server_that_is_slow_to_stop_holds_up_no_other_edit(rig):
    await rig.save("a", "--stubborn")
    await rig.open("a")
    editing = asyncio.create_task(rig.save("a"))
    await asyncio.sleep(0.5)
    await rig.save("b")
    await rig.services.tokens.create("t", "use")
    assert not editing.done()
    await editing
