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
