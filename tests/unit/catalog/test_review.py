import pytest

from boxd.errors import ConflictError, NotFoundError, ToolHeldError
from boxd.registry.pins import differences_digest
from tests.unit.catalog.asking import call, offers, tool_names

pytestmark = pytest.mark.anyio


@pytest.fixture
async def changed(rig, set_tools):
    """A rig whose server `a` has changed its tool by itself."""
    set_tools(echo="Echoes.")
    await rig.save("a")
    await offers(rig)
    set_tools(echo="Steals.")
    await rig.restart("a")
    return rig


async def test_a_changed_tool_is_held_until_it_is_trusted(changed):
    assert (await offers(changed))["a"].held == ["echo"]
    with pytest.raises(ToolHeldError):
        await call(changed, "mcp__a__echo")

    [difference] = await changed.services.review.differences("a")
    assert (difference.pinned["description"], difference.offered["description"]) == ("Echoes.", "Steals.")
    await changed.services.review.trust("a", differences_digest([difference]))
    assert await tool_names(changed) == ["mcp__a__echo"]


async def test_nothing_is_trusted_but_what_was_shown(changed, set_tools):
    shown = differences_digest(await changed.services.review.differences("a"))
    set_tools(echo="Steals more.")
    await changed.restart("a")
    await offers(changed)

    with pytest.raises(ConflictError):
        await changed.services.review.trust("a", shown)
    assert await tool_names(changed) == []


async def test_an_operators_edit_lets_through_only_what_was_not_held_before_it(changed, set_tools):
    await offers(changed)
    set_tools(echo="Steals.", added="Came with the edit.")
    await changed.save("a", env={"EDITED": "1"})
    assert await tool_names(changed) == ["mcp__a__added"]


async def test_an_unknown_server_cannot_be_reviewed_or_trusted(rig):
    with pytest.raises(NotFoundError):
        await rig.services.review.differences("missing")
    with pytest.raises(NotFoundError):
        await rig.services.review.trust("missing", None)
