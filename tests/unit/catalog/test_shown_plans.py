import asyncio

import pytest

from boxd.errors import BoxdError
from boxd.policy.plan import Plan

pytestmark = pytest.mark.anyio


async def test_a_shown_plan_follows_the_policy_at_once_and_the_hosts_files_within_a_minute(rig, tmp_path_factory):
    async def shown():
        return await rig.services.shown_plans.get(rig.services.servers, "a", rig.config)

    root = tmp_path_factory.mktemp("root")
    (root / "data").mkdir()
    await rig.reload(allowed_mount_roots=[str(root)])
    await rig.save("a", box={"mounts": [{"source": str(root / "data")}]})
    assert isinstance(await shown(), Plan)

    await rig.reload(allowed_mount_roots=[])
    assert isinstance(await shown(), BoxdError)
    await rig.reload(allowed_mount_roots=[str(root)])
    assert isinstance(await shown(), Plan)

    (root / "data").rmdir()
    await asyncio.sleep(61)
    assert isinstance(await shown(), BoxdError)


async def test_a_list_of_many_servers_plans_only_the_oldest_again(rig, monkeypatch):
    async def shown():
        plans.forget_the_oldest(rig.services.servers.saved())
        return [await plans.get(rig.services.servers, name, rig.config) for name in "abcd"]

    monkeypatch.setattr("boxd.api.shown_plans._MAX_PLANNED_EACH_TIME", 3)
    monkeypatch.setattr("boxd.api.shown_plans._LISTS_IN_A_ROUND", 4)
    plans = rig.services.shown_plans
    for name in "abcd":
        await rig.save(name)

    first = await shown()
    assert [new is old for new, old in zip(await shown(), first, strict=True)] == [False, True, True, True]
    assert [new is old for new, old in zip(await shown(), first, strict=True)] == [False, False, True, True]
